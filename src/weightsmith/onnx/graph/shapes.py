"""The shapes and types of a graph's values, worked out afresh and without its weights."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from weightsmith.core.dtypes import Array
from weightsmith.onnx.graph.files import SMALL_TENSOR
from weightsmith.onnx.graph.nodes import (
    STANDARD_DOMAINS,
    attribute,
    constant_tensors,
    nested_graphs,
    operator_of,
    opset_of,
)

Shape: TypeAlias = tuple[int | None, ...]  # None for an axis of unknown length

_INFERENCE_ERRORS = (shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError)

# What exporters compute shapes with. ONNX's own inference follows values through only some of these.
_SHAPE_ARITHMETIC = frozenset(
    "Add Cast Concat Constant ConstantOfShape Div Equal Expand Floor Gather Identity Mod Mul Neg Range "  # noqa: SIM905
    "ReduceProd Reshape Slice Squeeze Sub Transpose Unsqueeze Where".split()
)


@dataclass(frozen=True)
class Inferred:
    shapes: dict[str, Shape]  # of the values whose rank is known
    values: dict[str, onnx.TensorProto]  # small ones that follow from constants and shapes alone


def shape_of(kind: onnx.TypeProto) -> Shape | None:
    """Return a declared shape, or None if the rank is unknown. Some exporters write a free axis as -1."""
    if not kind.tensor_type.HasField("shape"):
        return None
    axes = kind.tensor_type.shape.dim
    return tuple(
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else None for axis in axes
    )


def fixed_lengths(shape: Sequence[int | None] | None) -> list[int] | None:
    """Return the shape's lengths, or None if any is unknown."""
    known = [length for length in shape or () if length is not None]
    return known if shape is not None and len(known) == len(shape) else None


def input_shapes(model: onnx.ModelProto) -> dict[str, Shape | None]:
    """Return the declared shapes of the inputs to feed. Old models list their weights as inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return {each.name: shape_of(each.type) for each in model.graph.input if each.name not in weights}


def with_batch(shapes: Mapping[str, Shape | None], size: int) -> dict[str, Shape]:
    """Return the shapes whose first axis is free, with that axis set to `size`."""
    return {name: (size, *shape[1:]) for name, shape in shapes.items() if shape and shape[0] is None}


def without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a light copy for analysis, in which each large constant of the main graph is an input."""
    tensors = constant_tensors(model.graph)
    large = {name for name, tensor in tensors.items() if math.prod(tensor.dims) > SMALL_TENSOR}
    light = onnx.ModelProto(
        ir_version=max(model.ir_version, 4),  # before 4, every initializer had to be an input too
        opset_import=model.opset_import,
        functions=model.functions,
    )
    graph = light.graph
    graph.node.extend(node for node in model.graph.node if large.isdisjoint(node.output))
    graph.initializer.extend(tensor for tensor in model.graph.initializer if tensor.name not in large)
    graph.input.extend(each for each in model.graph.input if each.name not in tensors)
    graph.input.extend(
        helper.make_tensor_value_info(name, tensors[name].data_type, tensors[name].dims)
        for name in sorted(large)
    )
    # Recorded shapes may be stale, so they are believed only where there is nothing else to go by.
    custom = {name for node in graph.node if node.domain not in STANDARD_DOMAINS for name in node.output}
    graph.value_info.extend(
        each for each in (*model.graph.value_info, *model.graph.output) if each.name in custom
    )
    return light


def infer(light: onnx.ModelProto, inputs: Mapping[str, Shape]) -> Inferred:
    """Infer the shapes and small values in the main graph of a model from `without_weights`.

    `inputs` replace the shapes that the model declares, in `light` too.
    """
    for each in light.graph.input:
        if shape := inputs.get(each.name, shape_of(each.type)):
            each.type.CopyFrom(helper.make_tensor_type_proto(each.type.tensor_type.elem_type, shape))
    graph = light.graph
    with suppress(*_INFERENCE_ERRORS):
        graph = shape_inference.infer_shapes(light, data_prop=True).graph
    types = {each.name: each.type for each in (*graph.input, *graph.value_info)}
    values = constant_tensors(graph)
    types |= {name: helper.make_tensor_type_proto(each.data_type, each.dims) for name, each in values.items()}
    opset = opset_of(light) or 1
    for node in graph.node:
        if all(name in types for name in node.input if name):
            _refine(node, opset, types, values)
    shapes = {name: shape for name, kind in types.items() if (shape := shape_of(kind)) is not None}
    return Inferred(shapes, values)


def element_types(model: onnx.ModelProto) -> dict[str, int]:
    """Return the type of each tensor at any depth, as far as it can be inferred. Names must be unique."""
    light = without_weights(model)
    with suppress(*_INFERENCE_ERRORS):
        light = shape_inference.infer_shapes(light)
    types: dict[str, int] = {}
    for graph in (model.graph, *nested_graphs(light.graph)):
        described = (*graph.value_info, *graph.input, *graph.output)
        types |= {each.name: kind for each in described if (kind := each.type.tensor_type.elem_type)}
        types |= {name: tensor.data_type for name, tensor in constant_tensors(graph).items()}
    return types


def _refine(
    node: onnx.NodeProto, opset: int, types: dict[str, onnx.TypeProto], values: dict[str, onnx.TensorProto]
) -> None:
    """Infer one node again, now with the values that shape arithmetic has given so far."""
    if any(name not in types or fixed_lengths(shape_of(types[name])) is None for name in node.output):
        for name, kind in _output_types(node, opset, types, values).items():
            if name not in types or _known_axes(kind) > _known_axes(types[name]):
                types[name] = kind
    if len(node.output) == 1 and (name := node.output[0]) in types and name not in values:
        lengths = fixed_lengths(shape_of(types[name]))
        is_small = lengths is not None and math.prod(lengths) <= SMALL_TENSOR
        if is_small and (value := _evaluate(node, opset, types, values)) is not None:
            values[name] = numpy_helper.from_array(value, name)


def _known_axes(kind: onnx.TypeProto) -> int:
    shape = shape_of(kind)
    return -1 if shape is None else sum(length is not None for length in shape)


def _output_types(
    node: onnx.NodeProto, opset: int, types: dict[str, onnx.TypeProto], values: dict[str, onnx.TensorProto]
) -> dict[str, onnx.TypeProto]:
    if operator_of(node) == "com.microsoft::MatMulNBits" and (shape := shape_of(types[node.input[0]])):
        element = types[node.input[0]].tensor_type.elem_type
        return {node.output[0]: helper.make_tensor_type_proto(element, [*shape[:-1], attribute(node, "N")])}
    if node.domain in STANDARD_DOMAINS:
        with suppress(*_INFERENCE_ERRORS, ValueError):
            return shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, opset),
                node,
                {name: types[name] for name in node.input if name},
                {name: values[name] for name in node.input if name in values},
                opset_imports=[helper.make_opsetid("", opset)],
            )
    return {}


def _evaluate(
    node: onnx.NodeProto, opset: int, types: dict[str, onnx.TypeProto], values: dict[str, onnx.TensorProto]
) -> Array | None:
    if operator_of(node) == "Shape" and (shape := shape_of(types[node.input[0]])) is not None:
        lengths = fixed_lengths(shape[attribute(node, "start", 0) : attribute(node, "end")])
        return None if lengths is None else np.array(lengths, np.int64)
    if operator_of(node) not in _SHAPE_ARITHMETIC or not all(name in values for name in node.input if name):
        return None
    from onnx.reference import ReferenceEvaluator  # slow to import, and many graphs never need it

    # The evaluator raises whatever NumPy does. A value that it cannot give just stays unknown.
    with suppress(Exception), np.errstate(all="ignore"):
        feeds = {name: numpy_helper.to_array(values[name]) for name in node.input if name}
        graph = helper.make_graph(
            [node],
            "one node",
            [helper.make_empty_tensor_value_info(name) for name in feeds],
            [helper.make_empty_tensor_value_info(node.output[0])],
        )
        [value] = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)
        return np.asarray(value)
    return None
