"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from gguf import MODEL_TENSOR as T
from gguf import GGUFWriter

from weightsmith.core.joined import split
from weightsmith.core.limits import MAX_TENSORS, check_limit
from weightsmith.formats.gguf.families.mistral import Mistral
from weightsmith.formats.gguf.parts import Converted, Part


class Mixtral(Mistral):
    defaults = Mistral.defaults | {
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }

    def mlp(self, *, bias: bool = False) -> Iterator[Part]:
        """Yield the router and the experts, which transformers 5 may save as stacks, or else one by one."""
        experts, inner, width = self.config.count("num_local_experts"), self.inner, self.width
        router = Part("block_sparse_moe.gate.weight", T.FFN_GATE_INP, (experts, width))
        yield replace(router, source="mlp.gate.weight", otherwise=router)
        separate = "block_sparse_moe.experts.{}."
        for half, (name, target) in enumerate((("w1", T.FFN_GATE_EXP), ("w3", T.FFN_UP_EXP))):
            each = Part(f"{separate}{name}.weight", target, (inner, width), experts=experts)
            shape = (experts, 2 * inner, width)
            yield Part("mlp.experts.gate_up_proj", target, shape, partial(_half, half), otherwise=each)
        each = Part(f"{separate}w2.weight", T.FFN_DOWN_EXP, (width, inner), experts=experts)
        yield Part("mlp.experts.down_proj", T.FFN_DOWN_EXP, (experts, width, inner), otherwise=each)

    def add_metadata(self, writer: GGUFWriter) -> None:
        super().add_metadata(writer)
        experts = self.config.count("num_local_experts")
        check_limit(self.blocks * experts, MAX_TENSORS, "count of layers", self.config.label)
        self.config.require("num_experts_per_tok", range(1, experts + 1))
        writer.add_expert_count(experts)
        writer.add_expert_used_count(self.config.count("num_experts_per_tok"))


def _half(half: int, stack: Converted) -> Converted:
    """Return the first or the second half of each expert's rows."""
    height = stack.tensor.shape[1] // 2
    tensor = split(stack.tensor, [height, height], 1)[half]
    return replace(stack, tensor=tensor, rows=half * height + np.arange(height))
