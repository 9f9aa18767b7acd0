"""Folding into a convolution the nodes after it that only scale and shift its channels.

onnxruntime does this for float weights as it loads them, but cannot once they are integers.
"""

from collections import ChainMap
from collections.abc import Mapping
from typing import cast

import numpy as np
import onnx

from weightsmith.core.dtypes import Array
from weightsmith.onnx.graph.draft import Draft
from weightsmith.onnx.graph.index import GraphIndex
from weightsmith.onnx.graph.nodes import attribute, copy_of, input_at, name_of, operator_of
from weightsmith.onnx.precision.request import Request
from weightsmith.quant.statistics import LayerStatistics


def fold_into_convolutions(
    model: onnx.ModelProto, request: Request
) -> tuple[onnx.ModelProto, Mapping[str, LayerStatistics]]:
    """Fold factors and offsets into weights that are not to stay exact, and update the statistics."""
    index = GraphIndex(model.graph)
    folds = {
        node.output[0]: chain
        for node in model.graph.node
        if operator_of(node) in ("Conv", "ConvTranspose") and (chain := _chain_after(node, index, request))
    }
    if not folds:
        return model, request.statistics
    draft, renewed = Draft(model), dict[str, LayerStatistics]()
    folded = {link.output[0] for chain in folds.values() for link, _, _ in chain}
    for node in model.graph.node:
        name = next(iter(node.output), "")
        if name not in folds:
            if name not in folded:
                draft.keep(node)
            continue
        weight = _stored(index, node.input[1])
        bias = _stored(index, node.input[2]) if input_at(node, 2) else np.zeros(1)
        gain = np.ones(_width(node, weight.shape))
        for _, factor, offset in folds[name]:
            gain, bias = gain * factor, bias * factor + offset
        if node.op_type == "Conv":
            scaled = weight.reshape(len(gain), -1) * gain[:, None]
        else:
            by_group = gain.reshape(-1, 1, weight.shape[1], 1)
            scaled = (
                weight.reshape(len(by_group), len(weight) // len(by_group), weight.shape[1], -1) * by_group
            )
        arrays = scaled.reshape(weight.shape), np.broadcast_to(bias, gain.shape)
        constants = [draft.constant(node.input[1], each.astype(weight.dtype)) for each in arrays]
        named = copy_of(node)
        named.name = name_of(node)
        draft.keep(named, [node.input[0], *constants], folds[name][-1][0].output[0])
        if known := request.statistics.get(index.origin(node.input[1])):
            renewed[constants[0]] = known.with_outputs_scaled(gain)
    return draft.finish(), ChainMap(renewed, cast(dict[str, LayerStatistics], request.statistics))


def _chain_after(
    node: onnx.NodeProto, index: GraphIndex, request: Request
) -> list[tuple[onnx.NodeProto, Array, Array]]:
    """Return the nodes that can be folded, in order, each with its factor and offset, by channel or not."""
    weight = index.stored(node.input[1])
    has_computed_bias = input_at(node, 2) and not index.stored(node.input[2])
    if weight is None or has_computed_bias or index.origin(node.input[1]) in request.exact:
        return []
    if index.uses(index.origin(node.input[1])) > 1:  # a copy for each reader would make the model larger
        return []
    chain, value, width = [], node.output[0], _width(node, tuple(weight.dims))
    while link := index.only_reader(value, "BatchNormalization", "Mul", "Add"):
        names = [name for name in link.input if name != value]
        if len(link.output) > 1 or name_of(link) in request.exact_nodes or not all(map(index.stored, names)):
            break
        arrays = [_stored(index, name).astype(np.float64) for name in names]
        if link.op_type == "BatchNormalization":
            gain, offset, mean, variance = arrays
            factor = gain / np.sqrt(variance + attribute(link, "epsilon", 1e-5))
            chain.append((link, factor, offset - mean * factor))
        else:
            (operand,), rank = arrays, len(weight.dims)
            shape = (1,) * (rank - operand.ndim) + operand.shape
            if shape not in ((1,) * rank, (1, width) + (1,) * (rank - 2)):
                break
            flat = operand.reshape(-1)
            chain.append((link, flat, np.zeros(1)) if link.op_type == "Mul" else (link, np.ones(1), flat))
        value = link.output[0]
    return chain


def _width(node: onnx.NodeProto, shape: tuple[int, ...]) -> int:
    return shape[0] if node.op_type == "Conv" else int(shape[1] * attribute(node, "group", 1))


def _stored(index: GraphIndex, name: str) -> Array:
    array = index.array(name)
    assert array is not None
    return array
