"""Accessors for a ModelProto: its nodes and tensors at any depth, and their attributes."""

from collections.abc import Callable, Iterable, Iterator, MutableSequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import onnx

from weightsmith.core.dtypes import DType

STANDARD_DOMAINS = ("", "ai.onnx")

T = TypeVar("T")
Message = TypeVar("Message", onnx.ModelProto, onnx.NodeProto)


def operator_of(node: onnx.NodeProto) -> str:
    """Return a standard operator's name, or `domain::name`, so that a custom one never passes for it."""
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}::{node.op_type}"


def name_of(node: onnx.NodeProto) -> str:
    """Return a node's name for reports, or its first output's, as many exporters name only those."""
    return node.name or next(iter(node.output), node.op_type)


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    found = (onnx.helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    return next(found, default)


def input_at(node: onnx.NodeProto, position: int) -> str:
    """Return the name of an input, which is empty if an optional one is not given."""
    return node.input[position] if position < len(node.input) else ""


def copy_of(message: Message) -> Message:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def remove_where(items: MutableSequence[T], is_unwanted: Callable[[T], bool]) -> None:
    """Delete from a repeated field in place, which copies none of the messages that stay."""
    for position in reversed(range(len(items))):
        if is_unwanted(items[position]):
            del items[position]


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for each in node.attribute:
        if each.HasField("g"):
            yield each.g
        yield from each.graphs


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield the nodes, and those in their subgraphs at any depth."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested_nodes(graph.node)


def nested_graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """Return the graph, and its subgraphs at any depth."""
    return [graph, *(inner for node in nested_nodes(graph.node) for inner in subgraphs(node))]


def names_read(node: onnx.NodeProto) -> list[str]:
    """Return the node's inputs, and every name that its subgraphs read, which may be an outer one."""
    names = list(node.input)
    for graph in subgraphs(node):
        names += [output.name for output in graph.output]
        for inner in graph.node:
            names += names_read(inner)
    return [name for name in names if name]


def stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield every tensor in initializers and attributes, through subgraphs and functions."""
    nodes = list(nested_nodes([*model.graph.node, *(node for each in model.functions for node in each.node)]))
    sparse: list[onnx.SparseTensorProto] = []
    for graph in (model.graph, *(graph for node in nodes for graph in subgraphs(node))):
        yield from graph.initializer
        sparse += graph.sparse_initializer
    for each in (each for node in nodes for each in node.attribute):
        yield from [each.t] if each.HasField("t") else each.tensors
        sparse += [each.sparse_tensor] if each.HasField("sparse_tensor") else each.sparse_tensors
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def constant_tensors(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Return the graph's own initializers and Constant tensors, by the names that nodes know them by."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if operator_of(node) == "Constant" and node.output and (value := attribute(node, "value")):
            tensors[node.output[0]] = value
    return tensors


@contextmanager
def exposing(model: onnx.ModelProto, names: Iterable[str]) -> Iterator[None]:
    """Add values to the model's outputs meanwhile. It is done in place, as a copy would double the memory."""
    outputs, count = model.graph.output, len(model.graph.output)
    known = {each.name for each in (*outputs, *model.graph.input)}
    outputs.extend(onnx.ValueInfoProto(name=name) for name in sorted(set(names) - known))
    try:
        yield
    finally:
        del outputs[count:]


def opset_of(model: onnx.ModelProto) -> int | None:
    """Return the version of the standard operators, if the model uses any."""
    return max((each.version for each in model.opset_import if each.domain in STANDARD_DOMAINS), default=None)


def dtype_of(tensor: onnx.TensorProto) -> DType:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
