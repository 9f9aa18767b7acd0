"""What each operator uses its inputs as."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from weightsmith.core.tensor import Role
from weightsmith.formats.onnx.graphs import Node


@dataclass(frozen=True, slots=True)
class Use:
    """An operator's use of an input. `axis` is the one summed over, if known, and may count from the end."""

    role: Role
    operator: str | None = None
    axis: int | None = None


WEIGHT_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN", "Gather")

_BIAS, _NORM, _TABLE = Use(Role.BIAS), Use(Role.NORMALIZATION), Use(Role.EMBEDDING, "Gather")
# onnxruntime's fused operators count as the standard ones that they stand for.
_DOMAINS = ("", "com.microsoft")
_FUSED = {"FusedConv": "Conv", "FusedGemm": "Gemm", "FusedMatMul": "MatMul"}
_QUANTIZED = re.compile("[Qq]uantize|Integer|NBits|Bnb4|^Q[A-Z]")
_INPUTS: dict[str, dict[int, Use]] = {
    "Conv": {1: Use(Role.WEIGHT, "Conv", 1), 2: _BIAS},
    "ConvTranspose": {1: Use(Role.WEIGHT, "ConvTranspose", 0), 2: _BIAS},
    "DeformConv": {1: Use(Role.WEIGHT, "Conv", 1), 3: _BIAS},
    "EmbedLayerNormalization": {2: _TABLE, 3: _TABLE, 4: _TABLE, 5: _NORM, 6: _NORM},
    "Gather": {0: _TABLE},
    "Add": {0: _BIAS, 1: _BIAS},
    **{
        name: {1: Use(Role.WEIGHT, name, 2), 2: Use(Role.WEIGHT, name, 2), 3: _BIAS}
        for name in ("LSTM", "GRU", "RNN")
    },
}


def uses_of(node: Node) -> Iterator[tuple[int, Use]]:
    """Yield each input position that the operator gives a role, with its use. The node may lack some."""
    domain, operator, _ = node.signature
    if domain not in _DOMAINS:
        return
    operator = _FUSED.get(operator, operator)
    if _QUANTIZED.search(operator):
        yield from ((index, Use(Role.QUANTIZED)) for index in range(len(node.inputs)))
    elif operator in ("Gemm", "MatMul"):
        yield 0, Use(Role.WEIGHT, operator, _summed_axis(node, "transA", plain=-1, transposed=-2))
        yield 1, Use(Role.WEIGHT, operator, _summed_axis(node, "transB", plain=-2, transposed=-1))
        yield 2, _BIAS
    elif operator == "Attention" and domain:  # the standard operator of that name has no weights
        yield from ((1, Use(Role.WEIGHT, "MatMul", 0)), (2, _BIAS))
    elif operator in _INPUTS:
        yield from _INPUTS[operator].items()
    elif operator.endswith(("Normalization", "Norm")):
        yield from ((index, _NORM) for index in range(1, len(node.inputs)))


def _summed_axis(node: Node, flag: str, *, plain: int, transposed: int) -> int | None:
    attribute = node.attributes.get(flag)
    if attribute is None:
        return plain
    if attribute.reference:
        return None
    return transposed if any(attribute.integers) else plain
