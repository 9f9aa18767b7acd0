"""Rounding the inputs of some layers to FP8, as a runtime with dynamic activations does."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_FP8 = torch.float8_e4m3fn


class Fp8Inputs(TorchFunctionMode):
    """While it is active, each token's vector is rounded under a scale of its own before these weights."""

    def __init__(self, sources: Collection[str]) -> None:
        super().__init__()
        self._sources = set(sources)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.linear and self._is_rounded(args[1]):
            scales = args[0].abs().amax(-1, keepdim=True).clamp(min=1e-12) / torch.finfo(_FP8).max
            args = ((args[0] / scales).to(_FP8).to(scales.dtype) * scales, *args[1:])
        output = func(*args, **(kwargs or {}))
        if func is torch.Tensor.__getitem__ and self._is_rounded(args[0]):  # one expert of a stack
            output.sources = args[0].sources
        return output

    def _is_rounded(self, weight: torch.Tensor) -> bool:
        return not self._sources.isdisjoint(getattr(weight, "sources", ()))
