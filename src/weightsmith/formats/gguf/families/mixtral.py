"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from collections.abc import Iterator
from functools import cached_property

from weightsmith.formats.gguf.experts import Experts
from weightsmith.formats.gguf.families.mistral import Mistral
from weightsmith.formats.gguf.parts import Part, either


class Mixtral(Mistral):
    defaults = Mistral.defaults | {
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }

    @cached_property
    def experts(self) -> Experts:
        return Experts.of(self.config, "num_local_experts", "intermediate_size")

    def mlp(self, *, bias: bool = False) -> Iterator[Part]:
        experts, old = self.experts, "block_sparse_moe"
        yield from either(
            [experts.router("mlp.gate"), *experts.stacked_in("mlp.experts")],
            [experts.router(f"{old}.gate"), *experts.one_by_one(f"{old}.experts", "w1", "w3", "w2")],
        )
