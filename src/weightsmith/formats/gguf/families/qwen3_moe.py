"""Qwen3's mixtures, with experts in place of every MLP."""

from collections.abc import Iterator
from functools import cached_property

from weightsmith.formats.gguf.experts import Experts
from weightsmith.formats.gguf.families.qwen2 import Qwen2
from weightsmith.formats.gguf.families.qwen3 import Qwen3
from weightsmith.formats.gguf.parts import Part, either


class Qwen3Moe(Qwen3):
    architecture = "qwen3moe"
    defaults = Qwen2.defaults | {
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
    }
    fixed = Qwen3.fixed | {
        "norm_topk_prob": (True,),
        "decoder_sparse_step": (1,),
        "mlp_only_layers": ([], None),
    }

    @cached_property
    def experts(self) -> Experts:
        count = "num_local_experts" if self.config.get("num_local_experts") else "num_experts"
        return Experts.of(self.config, count, "moe_intermediate_size")

    def mlp(self, *, bias: bool = False) -> Iterator[Part]:
        yield from routed(self.experts)


def routed(experts: Experts) -> Iterator[Part]:
    yield experts.router("mlp.gate")
    separate = experts.one_by_one("mlp.experts", "gate_proj", "up_proj", "down_proj")
    yield from either(experts.stacked_in("mlp.experts"), separate)
