"""Which of a graph's weights can be lowered, and why the others cannot."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from weightsmith.core.dtypes import is_float
from weightsmith.onnx.graph.files import SMALL_TENSOR
from weightsmith.onnx.graph.index import GraphIndex, array_of
from weightsmith.onnx.graph.layers import Layer, Product, find_layers
from weightsmith.onnx.graph.nodes import attribute, dtype_of, input_at, nested_nodes, operator_of
from weightsmith.quant.statistics import Layout

_HAND_ON = frozenset(
    ("Cast", "Concat", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
)
_RECURRENT = ("GRU", "LSTM", "RNN")
# The positions at which each operator takes a weight.
_WEIGHTS_AT: Mapping[str, Sequence[int]] = {
    **dict.fromkeys(("Conv", "ConvTranspose"), (1,)),
    **dict.fromkeys(("Einsum", "Gemm", "MatMul"), (0, 1)),
    **dict.fromkeys(_RECURRENT, (1, 2)),
    "Gather": (0,),
}


def lowerable_layers(index: GraphIndex) -> list[Layer]:
    """Return the layers whose weights are finite float32.

    If every use of a weight has an integer kernel, it has those as its products and lookups. If not, as in an
    LSTM or a subgraph, it has only `others`: it is stored in integers once, and widened for all its readers.
    """
    plain = (replace(each, products=list(filter(_is_plain, each.products))) for each in find_layers(index))
    layers = [layer for layer in plain if layer.nodes and _is_sound(layer)]
    served = {(layer.weight, node.output[0]) for layer in layers for node in layer.nodes}
    readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
    for node in nested_nodes(index.graph.node):
        for name in dict.fromkeys(node.input):
            readers[name].append(node)
    loose: dict[str, Layer] = {}
    for name, tensor in _matrices(index).items():
        uses = list(_final_uses(name, readers))
        weighing = [(node, value) for node, value in uses if _takes_as_weight(node, value)]
        is_unserved = any((name, node.output[0]) not in served for node, _ in uses)
        if weighing and is_unserved and name not in index.outputs:
            layer = Layer(
                name, tensor, _layout(name, tensor, *weighing[0]), others=[node for node, _ in weighing]
            )
            loose |= {name: layer} if _is_sound(layer) else {}
    return [layer for layer in layers if layer.weight not in loose] + list(loose.values())


def passed_over(index: GraphIndex, layers: list[Layer]) -> dict[str, tuple[int, str]]:
    """Return the size of each large float matrix that is in none of the layers, and why it is not."""
    taken = {layer.weight for layer in layers}
    found = {}
    for name, tensor in _matrices(index).items():
        dtype, size, readers = dtype_of(tensor), math.prod(tensor.dims), index.readers[name]
        if name in taken or not readers:
            continue
        if dtype != np.float32:
            found[name] = size, f"it is {dtype}, and not float32"
        elif not np.isfinite(array_of(name, tensor)).all():
            found[name] = size, "it holds NaN or infinity"
        else:
            found[name] = size, f"there is no integer kernel for the way that {readers[0].op_type} reads it"
    return found


def _matrices(index: GraphIndex) -> dict[str, onnx.TensorProto]:
    return {
        name: tensor
        for name, tensor in index.tensors.items()
        if len(tensor.dims) > 1 and math.prod(tensor.dims) >= SMALL_TENSOR and is_float(dtype_of(tensor))
    }


def _final_uses(
    name: str, readers: Mapping[str, list[onnx.NodeProto]]
) -> Iterator[tuple[onnx.NodeProto, str]]:
    """Yield each node that does more with a value than hand it on, and the name by which it has it."""
    pending, seen = [name], {name}
    while pending:
        for node in readers.get(value := pending.pop(), ()):
            if operator_of(node) in _HAND_ON and any(each in readers for each in node.output):
                pending += sorted(set(node.output) - seen)
                seen.update(node.output)
            else:
                yield node, value


def _takes_as_weight(node: onnx.NodeProto, value: str) -> bool:
    return value in (input_at(node, position) for position in _WEIGHTS_AT.get(operator_of(node), ()))


def _layout(name: str, tensor: onnx.TensorProto, node: onnx.NodeProto, value: str) -> Layout:
    """Return a layout with a scale for each output, or for each row of a weight that is rearranged."""
    shape, operator = tuple(tensor.dims), node.op_type if value == name else ""
    if operator in _RECURRENT and len(shape) == 3:
        return Layout(shape, shape[0], stacked=True)
    is_right = operator in ("Gemm", "MatMul") and len(shape) == 2 and node.input[1] == name
    return Layout(
        shape, transposed=operator == "ConvTranspose" or (is_right and not attribute(node, "transB", 0))
    )


def _is_plain(product: Product) -> bool:
    """Say whether it is `input @ weight + bias`, with a constant bias or none."""
    node = product.node
    if product.input != node.input[0] or product.operand.by_columns or attribute(node, "alpha", 1.0) != 1:
        return False
    return not input_at(node, 2) or (product.bias is not None and bool(np.isfinite(product.bias).all()))


def _is_sound(layer: Layer) -> bool:
    types = {layer.tensor.data_type}.union(*(product.types for product in layer.products))
    return types == {onnx.TensorProto.FLOAT} and bool(np.isfinite(layer.matrices()).all())
