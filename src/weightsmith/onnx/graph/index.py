"""The producer and the consumers of each value of a graph."""

from collections import defaultdict

import numpy as np
import onnx
from onnx import numpy_helper

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.onnx.graph.nodes import constant_tensors, names_read, nested_graphs, operator_of


class GraphIndex:
    """An index that is valid until the graph is edited. A node reads whatever its subgraphs read."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.outputs = {each.name for each in graph.output}
        self.tensors = constant_tensors(graph)
        self.makers = {name: node for node in graph.node for name in node.output if name}
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in names_read(node):
                self.readers[name].append(node)

    def names(self) -> set[str]:
        """Return the names of all nodes and values, at any depth."""
        graphs = nested_graphs(self.graph)
        names = {name for graph in graphs for node in graph.node for name in (node.name, *node.output)}
        return names | {each.name for graph in graphs for each in (*graph.input, *graph.initializer)}

    def origin(self, name: str, *through: str) -> str:
        """Return the value that `name` stands for, behind Identity nodes and any operators in `through`.

        Exporters store equal tensors once, and hand them on by Identity.
        """
        seen = set()  # a damaged graph may loop
        operators = ("Identity", *through)
        while name not in seen and (node := self.makers.get(name)) and operator_of(node) in operators:
            seen.add(name)
            name = node.input[0]
        return name

    def stored(self, name: str) -> onnx.TensorProto | None:
        return self.tensors.get(self.origin(name))

    def array(self, name: str) -> Array | None:
        return None if (tensor := self.stored(name)) is None else array_of(name, tensor)

    def reads(self, name: str) -> int:
        """Count how often the value is read by a node or a subgraph, or given as an output."""
        return len(self.readers[name]) + (name in self.outputs)

    def uses(self, name: str) -> int:
        """Count the value's reads, looking through Identity nodes and not counting them."""
        aliases = (node.output[0] for node in self.readers[name] if operator_of(node) == "Identity")
        return self.reads(name) + sum(self.uses(alias) - 1 for alias in aliases)

    def only_reader(self, name: str, *operators: str) -> onnx.NodeProto | None:
        """Return the node that reads the value, if it is one of `operators` and nothing else sees it."""
        readers = self.readers[name] if self.reads(name) == 1 else []
        return readers[0] if readers and operator_of(readers[0]) in operators else None


def array_of(name: str, tensor: onnx.TensorProto) -> Array:
    try:
        return np.asarray(numpy_helper.to_array(tensor))
    except (ValueError, TypeError, KeyError):
        raise InputError(f"The data of {name!r} does not fit its type and shape. Export it again.") from None
