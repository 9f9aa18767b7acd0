"""Llama, whose layers most other families share."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from gguf import MODEL_TENSOR as T
from gguf import GGUFWriter

from weightsmith.core.dtypes import Array
from weightsmith.formats.gguf.config import Config
from weightsmith.formats.gguf.family import Family
from weightsmith.formats.gguf.parts import Converted, Part, Transform, layer, permute_rows
from weightsmith.formats.gguf.rope import add_rope, rope_of


class Llama(Family):
    architecture = "llama"
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
    }
    fixed: ClassVar[dict[str, Any]] = {"hidden_act": ("silu", "swish")}
    buffers: tuple[str, ...] = ("rotary_emb.inv_freq",)
    rope_types: tuple[str, ...] = ("default", "dynamic", "linear", "yarn", "llama3")
    rotates_part = False  # whether llama.cpp can rotate only a part of each head
    norm_change: Transform | None = None

    def block(self, number: int) -> Iterator[Part]:
        bias = bool(self.config.get("attention_bias"))
        yield self.norm("input_layernorm", T.ATTN_NORM)
        yield from self.attention(self.interleave, bias=bias, output_bias=bias)
        yield self.norm("post_attention_layernorm", T.FFN_NORM)
        yield from self.mlp(bias=bool(self.config.get("mlp_bias")))

    def outside_blocks(self) -> Iterator[Part]:
        yield self.norm("norm", T.OUTPUT_NORM)

    def norm(self, module: str, target: T, size: int | None = None) -> Part:
        return Part(f"{module}.weight", target, (size or self.width,), self.norm_change)

    def head_norms(self, size: int) -> list[Part]:
        return [
            self.norm("self_attn.q_norm", T.ATTN_Q_NORM, size),
            self.norm("self_attn.k_norm", T.ATTN_K_NORM, size),
        ]

    def require_square_attention(self) -> None:
        if self.heads * self.head_size != self.width:
            raise self.config.refusal("head_dim", "hidden_size over num_attention_heads")

    def attention(
        self, rope_order: Transform | None = None, *, bias: bool = False, output_bias: bool = False
    ) -> Iterator[Part]:
        queries, keys, width = self.heads * self.head_size, self.key_value_heads * self.head_size, self.width
        yield from layer("self_attn.q_proj", T.ATTN_Q, queries, width, bias=bias, transform=rope_order)
        yield from layer("self_attn.k_proj", T.ATTN_K, keys, width, bias=bias, transform=rope_order)
        yield from layer("self_attn.v_proj", T.ATTN_V, keys, width, bias=bias)
        yield from layer("self_attn.o_proj", T.ATTN_OUT, width, queries, bias=output_bias)

    def mlp(self, *, bias: bool = False) -> Iterator[Part]:
        yield from layer("mlp.gate_proj", T.FFN_GATE, self.inner, self.width, bias=bias)
        yield from layer("mlp.up_proj", T.FFN_UP, self.inner, self.width, bias=bias)
        yield from layer("mlp.down_proj", T.FFN_DOWN, self.width, self.inner, bias=bias)

    def interleave(self, converted: Converted) -> Converted:
        """Alternate each head's halves: transformers rotates those, and llama.cpp neighbouring outputs."""
        halves = np.arange(converted.tensor.shape[0]).reshape(-1, 2, self.head_size // 2)
        return permute_rows(converted, halves.swapaxes(1, 2).reshape(-1))

    def add_metadata(self, writer: GGUFWriter) -> None:
        super().add_metadata(writer)
        writer.add_layer_norm_rms_eps(self.config.number("rms_norm_eps"))

    def rope_parameters(self) -> Config:
        return self.config.section("rope_parameters")

    def rope(self) -> Config:
        return rope_of(self.config, self.rope_parameters(), self.rope_types, self.rotates_part)

    def add_rope(self, writer: GGUFWriter) -> dict[T, Array]:
        return add_rope(writer, self, self.rope())
