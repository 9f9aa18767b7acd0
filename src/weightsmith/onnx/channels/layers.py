"""How channels pass through operators that compute: layers, normalisation, pooling and arithmetic."""

from dataclasses import replace

import numpy as np
from onnx import NodeProto

from weightsmith.core.dtypes import Array
from weightsmith.onnx.channels.coupling import AxisUse, Channels, Coupling, Literal, NotFollowedError, Outputs
from weightsmith.onnx.graph.nodes import attribute, input_at


def convolution(coupling: Coupling, node: NodeProto) -> Outputs:
    """Follow Conv, whose weight is [out, in / groups, ...], or ConvTranspose: [in, out / groups, ...]."""
    shape = _weight_shape(coupling, node)
    groups = attribute(node, "group", 1)
    if len(shape) < 3 or groups < 1 or shape[0] % groups:
        raise NotFollowedError("has a weight that does not match its groups")
    transposed = node.op_type == "ConvTranspose"
    reads, makes = (shape[0] // groups, shape[1]) if transposed else (shape[1], shape[0] // groups)
    inputs = _read_ids(coupling, node, 1, groups * reads)

    if groups > 1 and reads == 1:  # depthwise: a channel takes its filters with it
        outputs = np.repeat(inputs, makes)
        coupling.cut(node, 1, 0, inputs if transposed else outputs, AxisUse.MAKES)
        coupling.counts.append((Literal(node, "group", 0), inputs))
    else:
        # The groups must stay equally wide, so each loses the same places.
        if groups > 1:
            coupling.tie(inputs, np.tile(inputs[:reads], groups))
        outputs = np.tile(coupling.new_ids(makes), groups)
        coupling.cut(node, 1, int(not transposed), inputs if transposed else inputs[:reads], AxisUse.READS)
        coupling.cut(node, 1, int(transposed), outputs[:makes] if transposed else outputs, AxisUse.MAKES)
    if input_at(node, 2):
        coupling.cut(node, 2, 0, outputs, AxisUse.FOLLOWS)
    return [Channels(outputs, 1, len(shape))]


def matrix_product(coupling: Coupling, node: NodeProto) -> Outputs:
    """Follow Gemm, or MatMul with a matrix on the right."""
    shape = _weight_shape(coupling, node)
    rank = 2 if node.op_type == "Gemm" else _rank(coupling, node.input[0])
    if len(shape) != 2 or not rank:
        raise NotFollowedError("has a weight that is no matrix, or an input of unknown rank")
    reading = attribute(node, "transB", 0)
    inputs = _read_ids(coupling, node, 0 if attribute(node, "transA") else rank - 1, shape[reading])
    outputs = Channels(coupling.new_ids(shape[1 - reading]), rank - 1, rank)
    coupling.cut(node, 1, reading, inputs, AxisUse.READS)
    coupling.cut(node, 1, 1 - reading, outputs.ids, AxisUse.MAKES)
    if input_at(node, 2):
        _broadcast(coupling, node, 2, outputs)
    return [outputs]


def normalisation(coupling: Coupling, node: NodeProto) -> Outputs:
    """Follow BatchNormalization or InstanceNormalization, which treat each channel alone."""
    outputs = pooling(coupling, node)
    for position in range(1, len(node.input)):
        use = AxisUse.SCALES if position == 1 else AxisUse.FOLLOWS
        coupling.cut(node, position, 0, coupling.first_input(node).ids, use)
    return outputs


def pooling(coupling: Coupling, node: NodeProto) -> Outputs:
    channels = coupling.first_input(node)
    if channels.axis != 1:
        raise NotFollowedError("has its channels on another axis")
    return [channels]


def activation(coupling: Coupling, node: NodeProto) -> Outputs:
    """Follow a function of each element of the first input. Any other inputs are scalars."""
    return [coupling.first_input(node)]


def arithmetic(coupling: Coupling, node: NodeProto) -> Outputs:
    """Follow a function of several inputs, element by element, with NumPy's broadcasting."""
    carried = [coupling.channels[name] for name in node.input if name in coupling.channels]
    widest = max(carried, key=lambda channels: len(channels.ids))
    ranks = [_broadcast(coupling, node, position, widest) for position in range(len(node.input))]
    return [replace(widest, axis=widest.axis + max(ranks) - widest.rank, rank=max(ranks))]


def reduction(coupling: Coupling, node: NodeProto) -> Outputs:
    channels = coupling.first_input(node)
    axes = {axis % channels.rank for axis in coupling.parameter(node, "axes", 1) or ()}
    if not axes or channels.axis in axes:
        raise NotFollowedError("reduces across channels")
    if attribute(node, "keepdims", 1):
        return [channels]
    before = sum(axis < channels.axis for axis in axes)
    return [Channels(channels.ids, channels.axis - before, channels.rank - len(axes))]


def _weight_shape(coupling: Coupling, node: NodeProto) -> list[int]:
    if (weight := coupling.static.stored(input_at(node, 1))) is None:
        raise NotFollowedError(f"takes {input_at(node, 1)!r}, which is computed or quantised")
    if 0 in weight.dims:
        raise NotFollowedError("has an empty weight")
    return list(weight.dims)


def _rank(coupling: Coupling, name: str) -> int | None:
    if name in coupling.channels:
        return coupling.channels[name].rank
    return len(coupling.static.shapes[name]) if name in coupling.static.shapes else None


def _read_ids(coupling: Coupling, node: NodeProto, axis: int, width: int) -> Array:
    """Return the ids along the axis of a layer's input that the layer sums over."""
    channels = coupling.channels.get(node.input[0])
    if channels and channels.axis == axis and len(channels.ids) == width:
        return channels.ids
    if channels:
        coupling.pin(channels.ids, f"a {node.op_type} reads {node.input[0]!r} along another axis")
    return coupling.fixed_ids(node.input[0], width)


def _broadcast(coupling: Coupling, node: NodeProto, position: int, channels: Channels) -> int:
    """Couple one operand to the channels that it is broadcast against, and return its rank."""
    name = node.input[position]
    if (rank := _rank(coupling, name)) is None:
        raise NotFollowedError(f"takes {name!r}, whose shape is unknown")
    axis = channels.axis - channels.rank + rank  # broadcasting lines shapes up from the end
    own = coupling.channels.get(name)
    if own and own.axis == axis:
        if len(own.ids) > 1:  # a single channel, such as a spatial gate, is spread over any width
            coupling.tie(channels.ids, own.ids)
    elif own and len(own.ids) > 1:
        raise NotFollowedError("joins channels that lie on different axes")
    elif axis >= 0 and coupling.static.shapes.get(name, (None,) * rank)[axis] != 1:
        if len(channels.ids) == 1:
            raise NotFollowedError("spreads one channel over many")
        if coupling.static.constant(name) is None:
            coupling.tie(channels.ids, coupling.fixed_ids(name, len(channels.ids)))
        else:
            coupling.cut(node, position, axis, channels.ids, AxisUse.FOLLOWS)
    return rank
