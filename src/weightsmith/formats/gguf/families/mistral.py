"""Mistral: Llama with a sliding window, and no biases."""

from collections.abc import Iterator

from gguf import MODEL_TENSOR as T

from weightsmith.core.notes import note
from weightsmith.formats.gguf.families.llama import Llama
from weightsmith.formats.gguf.parts import Part


class Mistral(Llama):
    defaults = Llama.defaults | {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def block(self, number: int) -> Iterator[Part]:
        yield self.norm("input_layernorm", T.ATTN_NORM)
        yield from self.attention(self.interleave)
        yield self.norm("post_attention_layernorm", T.FFN_NORM)
        yield from self.mlp()

    def window(self) -> int:
        return self.config.count("sliding_window", self.context)

    def context_length(self) -> int:
        """Return at most one window, since llama.cpp does not slide it."""
        if (window := self.window()) < self.context:
            note(
                f"llama.cpp ignores this model's sliding_window, so the file's context is {window:,} tokens "
                f"and not {self.context:,}. Up to there the outputs are the same."
            )
        return min(window, self.context)
