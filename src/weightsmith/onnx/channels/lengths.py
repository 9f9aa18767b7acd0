"""Following shapes that a graph computes, as exporters write `x.view(x.size(0), -1)`.

Such a shape may hold the number of channels, which is about to change. That is harmless where it goes on to
describe the same channels. Any other use of it pins them.
"""

from collections.abc import Iterable
from dataclasses import replace

from onnx import NodeProto, TensorProto

from weightsmith.core.limits import MAX_DIMENSIONS
from weightsmith.onnx.channels.coupling import Coupling, Length, Literal
from weightsmith.onnx.graph.nodes import attribute, input_at, name_of, operator_of
from weightsmith.onnx.graph.shapes import fixed_lengths


def lengths_of(coupling: Coupling, node: NodeProto, position: int) -> list[Length] | None:
    """Return the entries of an input, if it could be a shape."""
    name, static = input_at(node, position), coupling.static
    if name in coupling.lengths:
        lengths = coupling.lengths[name]
        return lengths if static.reads(name) == 1 else [replace(each, literal=None) for each in lengths]
    shape = fixed_lengths(static.shapes.get(name))
    if name in coupling.channels or shape is None or len(shape) > 1 or sum(shape) > MAX_DIMENSIONS:
        return None
    if (value := static.value(name)) is None or value.dtype.kind != "i":
        return [Length()] * (shape[0] if shape else 1)
    is_written = static.constant(name) is not None
    return [
        Length(int(each), Literal(node, position, index) if is_written else None)
        for index, each in enumerate(value.reshape(-1))
    ]


def pin_lengths(coupling: Coupling, node: NodeProto, names: Iterable[str]) -> None:
    """Pin the channels that any of these values count."""
    for name in names:
        for length in coupling.lengths.get(name, ()):
            if length.ids is not None:
                coupling.pin(length.ids, f"{node.op_type} {name_of(node)!r} computes with its width")


def output_lengths(coupling: Coupling, node: NodeProto) -> list[Length] | None:
    """Return the entries of the node's output if it only reads or rearranges a shape, or else None."""
    operator = operator_of(node)
    if operator == "Shape" and (channels := coupling.channels.get(node.input[0])):
        whole = [Length(ids=channels.ids if axis == channels.axis else None) for axis in range(channels.rank)]
        return whole[attribute(node, "start", 0) : attribute(node, "end")]
    if operator == "Concat":
        parts = [lengths_of(coupling, node, position) for position in range(len(node.input))]
        return None if None in parts else [length for part in parts for length in part or ()]
    if input_at(node, 0) not in coupling.lengths or any(name in coupling.lengths for name in node.input[1:]):
        return None
    lengths = lengths_of(coupling, node, 0) or []
    is_flat = len(coupling.static.shapes.get(node.output[0], (None, None))) <= 1
    if operator in ("Identity", "Squeeze", "Unsqueeze") and is_flat:
        return lengths
    if operator == "Cast" and attribute(node, "to") in (TensorProto.INT32, TensorProto.INT64):
        return lengths
    picked = _picked(coupling, node, len(lengths)) if operator in ("Gather", "Slice") and is_flat else None
    if picked is not None:
        return [replace(lengths[index], literal=None) for index in picked]  # one may be picked twice
    return None


def _picked(coupling: Coupling, node: NodeProto, count: int) -> list[int] | None:
    """Return the places that a Gather or a Slice takes from a shape of `count` entries."""
    values = [coupling.static.value(name) for name in node.input[1:] if name]
    given = [value.reshape(-1).tolist() for value in values if value is not None]
    if len(given) < len(values) or not given:
        return None
    if node.op_type == "Gather":
        return list(given[0])
    step = given[-1][0] if input_at(node, 4) else 1
    return list(range(count)[given[0][0] : given[1][0] : step])
