"""Phi-3 and Phi-4, whose projections of one input are joined, as llama.cpp takes them too."""

from collections.abc import Iterator

from gguf import MODEL_TENSOR as T

from weightsmith.formats.gguf.families.llama import Llama
from weightsmith.formats.gguf.families.mistral import Mistral
from weightsmith.formats.gguf.parts import Part, layer


class Phi3(Mistral):
    architecture = "phi3"
    defaults = Llama.defaults | {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    rope_types = ("default", "longrope", "su")
    rotates_part = True

    def block(self, number: int) -> Iterator[Part]:
        self.require_square_attention()
        width, joined = self.width, (self.heads + 2 * self.key_value_heads) * self.head_size
        yield self.norm("input_layernorm", T.ATTN_NORM)
        yield from layer("self_attn.qkv_proj", T.ATTN_QKV, joined, width)
        yield from layer("self_attn.o_proj", T.ATTN_OUT, width, width)
        yield self.norm("post_attention_layernorm", T.FFN_NORM)
        yield from layer("mlp.gate_up_proj", T.FFN_UP, 2 * self.inner, width)
        yield from layer("mlp.down_proj", T.FFN_DOWN, width, self.inner)
