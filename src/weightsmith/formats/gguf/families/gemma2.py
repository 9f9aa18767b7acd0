"""Gemma 2, with norms on both sides of each layer, alternating windows, and soft caps on its logits."""

from collections.abc import Iterator

from gguf import MODEL_TENSOR as T
from gguf import GGUFWriter

from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.formats.gguf.families.llama import Llama
from weightsmith.formats.gguf.family import FULL, TANH_GELU
from weightsmith.formats.gguf.parts import Part, plus_one

SLIDING = "sliding_attention"
FIXED = {
    "hidden_activation": TANH_GELU,
    "attention_bias": (False,),
    "use_bidirectional_attention": (False, None),
}


class Gemma2(Llama):
    architecture = "gemma2"
    defaults = Llama.defaults | {
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    fixed = FIXED | {"sliding_window_pattern": (None, 2)}
    has_head = False
    norm_change = staticmethod(plus_one)
    rope_types = ("default", "dynamic", "linear")
    window_period = 2  # one layer in so many attends to everything, and the others to a window
    depth_of_27b = 46  # at which llama.cpp scales attention by the width per head, not the head size

    def block(self, number: int) -> Iterator[Part]:
        yield self.norm("input_layernorm", T.ATTN_NORM)
        yield from self.attention()
        yield self.norm("post_attention_layernorm", T.ATTN_POST_NORM)
        yield self.norm("pre_feedforward_layernorm", T.FFN_PRE_NORM)
        yield from self.mlp()
        yield self.norm("post_feedforward_layernorm", T.FFN_POST_NORM)

    def add_metadata(self, writer: GGUFWriter) -> None:
        super().add_metadata(writer)
        self._add_windows(writer)
        scalar = self.width // self.heads if self.blocks == self.depth_of_27b else self.head_size
        self.config.require("query_pre_attn_scalar", [scalar])
        self.add_soft_caps(writer)

    def add_soft_caps(self, writer: GGUFWriter) -> None:
        """Write both caps, since llama.cpp always applies them."""
        writer.add_attn_logit_softcapping(self.config.number("attn_logit_softcapping"))
        writer.add_final_logit_softcapping(self.config.number("final_logit_softcapping"))

    def _add_windows(self, writer: GGUFWriter) -> None:
        """Write the layers as equal runs, each of which ends with one that attends to everything."""
        config, period = self.config, self.period(SLIDING, "sliding_window_pattern", self.window_period)
        if not 1 < period <= self.blocks:
            raise InputError(
                f"{config.label}: llama.cpp needs both {SLIDING} and {FULL} layers in a Gemma model."
            )
        writer.add_sliding_window(config.count("sliding_window"))
        if period != self.window_period:
            writer.add_sliding_window_pattern(period)
            note(
                f"One layer in {period} has full attention. Older builds of llama.cpp do not read that, "
                f"and take it to be one in {self.window_period}."
            )
