"""Which nodes have to stay in float32, and why."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import onnx
from onnx import TensorProto

from weightsmith.onnx.float16.ranges import ValueRange
from weightsmith.onnx.graph.files import SMALL_TENSOR
from weightsmith.onnx.graph.index import array_of
from weightsmith.onnx.graph.nodes import (
    STANDARD_DOMAINS,
    attribute,
    constant_tensors,
    nested_graphs,
    nested_nodes,
    operator_of,
    opset_of,
    subgraphs,
)

LARGEST = float(np.finfo(np.float16).max)
_LEAST_NORMAL = float(np.finfo(np.float16).smallest_normal)
_HEADROOM = 4  # other inputs may go this much further than the samples did
_MOST_CANCELLATION = 32  # a sum this much smaller than its terms has lost half of float16's 11 bits

_TOO_LARGE = "it meets a constant that is too large for float16"
_TOO_SMALL = "it meets a constant that is too small for float16"
_POWER = "a power, or a sum of powers, can overflow"

_HAVE_BIAS = ("Conv", "ConvTranspose", "Gemm", "LayerNormalization")
_SINGULAR_AT_ZERO = {"Div", "Log", "Pow", "Reciprocal", "Sqrt"}
_ARRANGE = frozenset(
    "Cast Concat Expand Flatten Gather Identity Neg Pad Reshape Slice Split Squeeze Tile Transpose Trilu "  # noqa: SIM905
    "Unsqueeze ScatterND Where".split()
)
# A result may be as far out of range as an operand.
_KEEP_THE_RANGE = _ARRANGE | {"Add", "Sub", "Mul", "Sum", "ReduceMean", "ReduceSum"}
_ARITHMETIC = _KEEP_THE_RANGE | frozenset(
    "Abs Ceil Clip CumSum Div Floor Log MatMul Max Min Pow Range Reciprocal Round Sqrt".split()  # noqa: SIM905
)
# An attribute fixes these nodes' types.
_TYPED_BY_ATTRIBUTE = frozenset(
    "Bernoulli BitCast EyeLike Multinomial RandomNormal RandomNormalLike "  # noqa: SIM905
    "RandomUniform RandomUniformLike".split()
)


class Survey:
    """A graph's float32 values, and the nodes that touch them, at any depth. Names must be unique.

    A node is known by its first output that has a name.
    """

    def __init__(self, model: onnx.ModelProto, types: Mapping[str, int]) -> None:
        self.model, self.types = model, types
        self.floats = {name for name, kind in types.items() if kind == TensorProto.FLOAT}
        graphs = nested_graphs(model.graph)
        self.tensors = {
            n: t for graph in graphs for n, t in constant_tensors(graph).items() if n in self.floats
        }
        self.nodes = {
            key_of(node): node
            for node in nested_nodes(model.graph.node)
            if not self.floats.isdisjoint((*node.input, *node.output)) and key_of(node) not in self.tensors
        }
        self.readers: dict[str, list[str]] = defaultdict(list)
        for key, node in self.nodes.items():
            for name in node.input:
                self.readers[name].append(key)
        self.makers = {name: key for key, node in self.nodes.items() for name in node.output}

    def is_weight(self, name: str) -> bool:
        return name in self.tensors and math.prod(self.tensors[name].dims) >= SMALL_TENSOR

    @cached_property
    def unfit_tensors(self) -> dict[str, str]:
        """The constants that float16 cannot hold, with what is wrong."""
        found = {name: why for name, tensor in self.tensors.items() if (why := _misfit(name, tensor))}
        return {name: why for name, why in found.items() if why == _TOO_LARGE or not self._only_offsets(name)}

    def _only_offsets(self, name: str) -> bool:
        """Say whether a tiny constant is a bias, which is not missed, and not a divisor's epsilon."""
        for node in (self.nodes[key] for key in self.readers[name]):
            later = {self.nodes[key].op_type for key in self.readers[node.output[0]]}
            is_added = node.op_type in ("Add", "Sub") or (
                node.op_type in _HAVE_BIAS and name not in node.input[:2]
            )
            if not is_added or later & _SINGULAR_AT_ZERO:
                return False
        return True

    def takes_float16(self, node: onnx.NodeProto) -> list[bool] | None:
        """Say for each input whether it changes with the node, or give None if that has no float16 kernel."""
        known = all(name in self.types for name in (*node.input, *node.output) if name)
        if (
            not known
            or node.domain not in STANDARD_DOMAINS
            or node.op_type in _TYPED_BY_ATTRIBUTE
            or any(subgraphs(node))
        ):
            return None
        if node.op_type == "Constant" or not onnx.defs.has(node.op_type):
            return None
        schema = onnx.defs.get_schema(node.op_type, opset_of(self.model) or 1)

        def allowed(formals: Sequence[onnx.defs.OpSchema.FormalParameter], names: list[str]) -> list[bool]:
            listed = (formals[min(position, len(formals) - 1)] for position in range(len(names)))
            return ["tensor(float16)" in each.types and each.name != "roi" for each in listed]

        inputs, outputs = allowed(schema.inputs, list(node.input)), allowed(schema.outputs, list(node.output))
        if any(name in self.floats and not fits for name, fits in zip(node.output, outputs, strict=True)):
            return None
        changes = [fits and name in self.floats for name, fits in zip(node.input, inputs, strict=True)]
        return changes if any(changes) or not self.floats.isdisjoint(node.output) else None


def key_of(node: onnx.NodeProto) -> str:
    return next(filter(None, node.output), "")


def float32_nodes(survey: Survey, extents: Mapping[str, ValueRange]) -> dict[str, str]:
    """Say why each node must stay in float32. `extents` are empty if nothing was measured."""
    reasons = {
        key: "it has no float16 kernel"
        for key, node in survey.nodes.items()
        if survey.takes_float16(node) is None
    }
    for name, why in [*_measured(survey, extents), *_expected(survey), *_counting(survey)]:
        for key in (survey.makers.get(name), *survey.readers[name]):
            reasons.setdefault(key or "", why)
    return {key: reasons[key] for key in survey.nodes if key in reasons}


def _measured(survey: Survey, extents: Mapping[str, ValueRange]) -> Iterator[tuple[str, str]]:
    for name, extent in extents.items():
        if extent.most > LARGEST / _HEADROOM:
            yield name, "its values come near float16's largest, or pass it"
        elif extent.most < 16 * _LEAST_NORMAL:
            yield name, "its values are too small for float16"
        elif (node := survey.nodes.get(survey.makers.get(name, ""))) and node.op_type in ("Add", "Sub"):
            terms = [each for each in node.input if each in extents]
            if any(extents[each].least > _MOST_CANCELLATION * extent.most for each in terms):
                yield from ((each, "a difference of nearly equal values follows") for each in terms)


def _expected(survey: Survey) -> Iterator[tuple[str, str]]:
    """Return the values that are out of range by nature: masks, and a normalisation's squares and sums."""
    yield from survey.unfit_tensors.items()
    too_large = {name: why for name, why in survey.unfit_tensors.items() if why == _TOO_LARGE}
    for node in survey.nodes.values():
        operator = operator_of(node)
        why = (
            next((too_large[name] for name in node.input if name in too_large), None)
            if operator in _KEEP_THE_RANGE
            else None
        )
        is_square = operator == "Mul" and len(set(node.input)) == 1
        if operator in ("Pow", "Exp", "ReduceSumSquare") or is_square:
            why = _POWER
        elif operator == "ConstantOfShape" and (value := attribute(node, "value")):
            why = _misfit(node.output[0], value)
        elif not why and _TOO_SMALL in map(survey.unfit_tensors.get, node.input):
            yield from ((name, _TOO_SMALL) for name in node.output)
        for name in survey.floats.intersection(node.output):
            if why:
                yield name, why
            # A power that scales an activation, as in GELU, gives an ordinary value again.
            if why and (why != _POWER or operator != "Mul" or is_square):
                too_large[name] = why


def _counting(survey: Survey) -> Iterator[tuple[str, str]]:
    """Find lengths and positions, which float16 holds exactly only up to 2,048, and what comes of them."""
    counts, fixed = set[str](), set(survey.tensors)
    for node in survey.nodes.values():
        operator, floats = operator_of(node), [name for name in node.input if name in survey.floats]
        if operator == "Range" or (
            operator == "Cast" and survey.types.get(node.input[0]) in (TensorProto.INT64, TensorProto.INT32)
        ):
            counts.update(node.output)
        elif operator in _ARITHMETIC and floats and not any(map(survey.is_weight, floats)):
            if fixed.issuperset(floats):
                fixed.update(node.output)
            elif all(name in counts or name in fixed for name in floats):
                counts.update(node.output)
        if operator in ("Resize", "Upsample"):
            counts.update(name for name in node.input[1:] if name not in survey.tensors)
    # Only the makers matter: a count that scales an activation may be rounded like any other factor.
    for name in sorted(counts & survey.floats):
        readers = [survey.nodes[key] for key in survey.readers[name]]
        if any(
            each.op_type not in ("Add", "Div", "Mul", "Sub") or key_of(each) in counts for each in readers
        ):
            yield name, "it computes with lengths or positions"


def _misfit(name: str, tensor: onnx.TensorProto) -> str | None:
    values = array_of(name, tensor)
    if not values.size or values.dtype != np.float32:
        return None
    peak = max(float(values.max()), -float(values.min()))
    if not peak <= LARGEST:
        return _TOO_LARGE
    return _TOO_SMALL if 0 < peak < _LEAST_NORMAL else None
