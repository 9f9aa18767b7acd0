"""Qwen3: Qwen2 with norms on each head's queries and keys, and no biases."""

from collections.abc import Iterator

from gguf import MODEL_TENSOR as T

from weightsmith.formats.gguf.families.qwen2 import Qwen2
from weightsmith.formats.gguf.parts import Part


class Qwen3(Qwen2):
    architecture = "qwen3"
    defaults = Qwen2.defaults | {"head_dim": 128}
    fixed = Qwen2.fixed | {"attention_bias": (False,)}

    def block(self, number: int) -> Iterator[Part]:
        yield self.norm("input_layernorm", T.ATTN_NORM)
        yield from self.attention()
        yield from self.head_norms(self.head_size)
        yield self.norm("post_attention_layernorm", T.FFN_NORM)
        yield from self.mlp()
