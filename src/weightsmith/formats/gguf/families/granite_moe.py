"""Granite's mixtures, and Granite 4 without Mamba layers, whose MLP is a shared expert that may be alone."""

from collections.abc import Iterator
from functools import cached_property

from gguf import MODEL_TENSOR as T
from gguf import GGUFWriter

from weightsmith.core.errors import InputError
from weightsmith.formats.gguf.experts import Experts
from weightsmith.formats.gguf.families.granite import Granite
from weightsmith.formats.gguf.family import FULL, THROUGH_LLAMA_CPP
from weightsmith.formats.gguf.parts import Part, either, halves, layer

_SHARED = "shared_intermediate_size"


class GraniteMoe(Granite):
    defaults = Granite.defaults | {"num_local_experts": 8, "num_experts_per_tok": 2}

    def settle(self) -> None:
        if self.experts:
            self.architecture = "granitemoe"
        else:
            self.inner = self.config.count(_SHARED)

    @cached_property
    def experts(self) -> Experts | None:
        has_any = self.config.get("num_local_experts")
        return Experts.of(self.config, "num_local_experts", "intermediate_size") if has_any else None

    def mlp(self, *, bias: bool = False) -> Iterator[Part]:
        if not (experts := self.experts):
            yield from self._shared(T.FFN_GATE, T.FFN_UP, T.FFN_DOWN)
            return
        moe = "block_sparse_moe"
        older = experts.stacked(f"{moe}.input_linear.weight", f"{moe}.output_linear.weight")
        yield from either(
            [experts.router(f"{moe}.router"), *experts.stacked_in(f"{moe}.experts")],
            [experts.router(f"{moe}.router.layer"), *older],
        )
        if self.config.get(_SHARED):
            yield from self._shared(T.FFN_GATE_SHEXP, T.FFN_UP_SHEXP, T.FFN_DOWN_SHEXP)

    def _shared(self, gate: T, up: T, down: T) -> Iterator[Part]:
        inner = self.config.count(_SHARED)
        yield from halves("shared_mlp.input_linear.weight", (gate, up), 2 * inner, self.width)
        yield from layer("shared_mlp.output_linear", down, self.width, inner)

    def add_metadata(self, writer: GGUFWriter) -> None:
        super().add_metadata(writer)
        if self.experts and self.config.get(_SHARED):
            writer.add_expert_shared_feed_forward_length(self.config.count(_SHARED))


class GraniteMoeHybrid(GraniteMoe):
    defaults = GraniteMoe.defaults | {_SHARED: 1024}

    def add_metadata(self, writer: GGUFWriter) -> None:
        kinds = self.config.get("layer_types") or self.config.get("layers_block_type")
        if kinds not in (["attention"] * self.blocks, [FULL] * self.blocks):
            raise InputError(f"{self.config.label}: layer_types has Mamba layers. {THROUGH_LLAMA_CPP}")
        if self.experts:  # later builds always give a mixture a rope
            self.config.require("position_embedding_type", ["rope"])
        super().add_metadata(writer)
        # This is what turns the rope off.
        writer.add_rope_scaling_finetuned(self.config.get("position_embedding_type") == "rope")
