"""Giving the values of subgraphs unique names, and moving their weights to the main graph."""

import math
from collections import ChainMap
from collections.abc import Mapping

import onnx

from weightsmith.onnx.graph.files import SMALL_TENSOR
from weightsmith.onnx.graph.index import GraphIndex
from weightsmith.onnx.graph.nodes import constant_tensors, nested_graphs, remove_where, subgraphs


def make_names_unique(model: onnx.ModelProto) -> None:
    """Rename values in subgraphs, in place, until a name means one value. They get `#2` and so on."""
    taken, seen = GraphIndex(model.graph).names(), set[str]()

    def unique(name: str) -> str:
        new, count = name, 1
        while new in seen or (new != name and new in taken):
            new = f"{name}#{(count := count + 1)}"
        seen.add(new)
        return new

    def visit(graph: onnx.GraphProto, outer: Mapping[str, str]) -> None:
        defined = [each.name for each in (*graph.input, *graph.initializer)]
        defined += [name for node in graph.node for name in node.output if name]
        names = ChainMap({name: unique(name) for name in dict.fromkeys(defined)}, dict(outer))
        for each in (*graph.input, *graph.initializer, *graph.value_info, *graph.output):
            each.name = names.get(each.name, each.name)
        for node in graph.node:
            for listed in (node.input, node.output):
                listed[:] = [names.get(name, name) for name in listed]
            for body in subgraphs(node):
                visit(body, names)

    if len(nested_graphs(model.graph)) > 1:
        visit(model.graph, {})


def hoist_weights(model: onnx.ModelProto) -> None:
    """Move the large constants of subgraphs to the main graph, in place. Names must be unique."""
    for graph in nested_graphs(model.graph)[1:]:
        _hoist(graph, model.graph)


def _hoist(graph: onnx.GraphProto, main: onnx.GraphProto) -> None:
    bound = {each.name for each in (*graph.input, *graph.output)}
    tensors = constant_tensors(graph)
    moved = {name for name, each in tensors.items() if math.prod(each.dims) >= SMALL_TENSOR} - bound
    for name in filter(moved.__contains__, tensors):
        main.initializer.add().CopyFrom(tensors[name])
        main.initializer[-1].name = name
    remove_where(graph.node, lambda node: not moved.isdisjoint(node.output))
    remove_where(graph.initializer, lambda each: each.name in moved)
    remove_where(graph.value_info, lambda each: each.name in moved)
