"""Qwen2 and 2.5, with biases on queries, keys and values, and a sliding window that is usually off."""

from collections.abc import Iterator

from gguf import MODEL_TENSOR as T

from weightsmith.formats.gguf.families.llama import Llama
from weightsmith.formats.gguf.families.mistral import Mistral
from weightsmith.formats.gguf.parts import Part


class Qwen2(Mistral):
    architecture = "qwen2"
    defaults = Llama.defaults | {"max_position_embeddings": 32768, "sliding_window": 4096}
    rope_types = ("default", "dynamic", "linear", "yarn")

    def block(self, number: int) -> Iterator[Part]:
        self.require_square_attention()
        yield self.norm("input_layernorm", T.ATTN_NORM)
        yield from self.attention(bias=True)
        yield self.norm("post_attention_layernorm", T.FFN_NORM)
        yield from self.mlp()

    def window(self) -> int:
        return super().window() if self.config.get("use_sliding_window") else self.context
