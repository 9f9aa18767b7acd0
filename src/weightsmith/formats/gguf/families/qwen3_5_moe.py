"""Qwen3.5's mixtures: routed experts, beside a shared one that has a gate of its own."""

from collections.abc import Iterator
from functools import cached_property

from gguf import MODEL_TENSOR as T
from gguf import GGUFWriter

from weightsmith.formats.gguf.experts import Experts
from weightsmith.formats.gguf.families.qwen3_5 import Qwen35
from weightsmith.formats.gguf.families.qwen3_moe import routed
from weightsmith.formats.gguf.parts import Part, layer, squeezed

_SHARED = "shared_expert_intermediate_size"


class Qwen35Moe(Qwen35):
    architecture = "qwen35moe"
    defaults = Qwen35.defaults | {
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        _SHARED: 512,
    }

    @cached_property
    def experts(self) -> Experts:
        return Experts.of(self.config, "num_experts", "moe_intermediate_size")

    def mlp(self, *, bias: bool = False) -> Iterator[Part]:
        inner, width = self.config.count(_SHARED), self.width
        yield from routed(self.experts)
        yield from layer("mlp.shared_expert_gate", T.FFN_GATE_INP_SHEXP, 1, width, transform=squeezed)
        yield from layer("mlp.shared_expert.gate_proj", T.FFN_GATE_SHEXP, inner, width)
        yield from layer("mlp.shared_expert.up_proj", T.FFN_UP_SHEXP, inner, width)
        yield from layer("mlp.shared_expert.down_proj", T.FFN_DOWN_SHEXP, width, inner)

    def add_metadata(self, writer: GGUFWriter) -> None:
        super().add_metadata(writer)
        writer.add_expert_shared_feed_forward_length(self.config.count(_SHARED))
