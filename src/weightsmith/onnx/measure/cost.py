"""The multiply-accumulates of a model's convolutions and matrix products."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

import onnx
from onnx import inliner

from weightsmith.core.notes import note
from weightsmith.core.units import plural
from weightsmith.onnx.graph.fixing import shapes_given
from weightsmith.onnx.graph.nodes import attribute, input_at, name_of, nested_nodes, operator_of, subgraphs
from weightsmith.onnx.graph.shapes import (
    Shape,
    fixed_lengths,
    infer,
    with_batch,
    without_weights,
)
from weightsmith.shrink.summary import LayerCost

# For each operator that is counted: the plain one that it is a form of, and the position of its weight.
_FORMS = {
    "Conv": ("Conv", 1),
    "ConvInteger": ("Conv", 1),
    "QLinearConv": ("Conv", 3),
    "com.microsoft::FusedConv": ("Conv", 1),
    "ConvTranspose": ("ConvTranspose", 1),
    "Gemm": ("Gemm", 1),
    "com.microsoft::FusedGemm": ("Gemm", 1),
    "com.microsoft::QGemm": ("Gemm", 3),
    "MatMul": ("MatMul", 1),
    "MatMulInteger": ("MatMul", 1),
    "QLinearMatMul": ("MatMul", 3),
    "com.microsoft::DynamicQuantizeMatMul": ("MatMul", 1),
    "com.microsoft::MatMulIntegerToFloat": ("MatMul", 1),
    "com.microsoft::MatMulNBits": ("MatMul", 1),
}
_NOT_COUNTED = frozenset({"Attention", "DeformConv", "Einsum", "GRU", "LSTM", "MultiHeadAttention", "RNN"})


def layer_costs(model: onnx.ModelProto, shapes: Mapping[str, Sequence[int]]) -> list[LayerCost]:
    """Return each layer's cost in one run. The weights' values are not needed.

    `shapes` gives inputs' shapes. Otherwise a free first axis is taken as 1, and others stay unknown.
    """
    inputs = shapes_given(model, shapes)
    if batched := with_batch(inputs, 1):
        note("Multiply-accumulates are for a batch of one.")
        inputs |= batched
    light = without_weights(model)
    if light.functions:
        with suppress(RuntimeError, onnx.checker.ValidationError):  # then they are reported as not counted
            light = inliner.inline_local_functions(light)
    known = infer(light, {name: shape for name, shape in inputs.items() if shape is not None}).shapes

    layers = [_layer(node, known) for node in light.graph.node if operator_of(node) in _FORMS]
    if unknown := sum(layer.macs is None for layer in layers):
        free = [repr(name) for name, shape in inputs.items() if fixed_lengths(shape) is None]
        cause = f"the size of {', '.join(free)}" if free else "shapes that are known only while it runs"
        remedy = " Give that with --shape, as in NAME=1x3x224x224." if free else ""
        note(f"The cost of {plural(unknown, 'layer')} depends on {cause}, so there is no total.{remedy}")

    nested = [inner for node in light.graph.node for graph in subgraphs(node) for inner in graph.node]
    nested += [node for function in light.functions for node in function.node]
    if inner := [_layer(node, {}) for node in nested_nodes(nested) if operator_of(node) in _FORMS]:
        note(f"Not counted: {plural(len(inner), 'layer')} in branches, loops or functions.")
    if others := _NOT_COUNTED & {node.op_type for node in nested_nodes(light.graph.node)}:
        note(f"Not counted: the work inside {', '.join(sorted(others))}.")
    return layers + inner


def _layer(node: onnx.NodeProto, shapes: Mapping[str, Shape]) -> LayerCost:
    output = shapes.get(node.output[0]) if node.output else None
    factors = fixed_lengths(_factors(node, output, shapes))
    return LayerCost(
        name=name_of(node),
        operator=node.op_type,
        output_shape=None if output is None else list(output),
        macs=None if factors is None else math.prod(factors),
    )


def _factors(node: onnx.NodeProto, output: Shape | None, shapes: Mapping[str, Shape]) -> Shape | None:
    """Return the lengths whose product is the node's count."""
    form, position = _FORMS[operator_of(node)]
    data, weight = shapes.get(input_at(node, 0)), shapes.get(input_at(node, position))
    if form == "ConvTranspose":  # each input value is spread through a filter
        return (*data, *weight[1:]) if data and weight else None
    if form == "Conv":
        return (*output, *weight[1:]) if output and weight else None
    if form == "Gemm":
        return (*data, weight[0 if attribute(node, "transB") else -1]) if data and weight else None
    return (*output, data[-1]) if output is not None and data else None
