"""What is known of a graph before any channel is followed: constants, shapes, and who reads what."""

from collections import Counter, defaultdict

import numpy as np
import onnx
from onnx import numpy_helper

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.onnx.graphs import constant_tensors, name_of, names_read, operator_of
from weightsmith.onnx.shapes import Shape, fixed_lengths, infer, input_shapes, with_batch, without_weights

_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")


class Facts:
    """Facts about the main graph, which hold for any batch size and until the graph is edited."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph = model.graph
        _require_order(self.graph)
        self.tensors = constant_tensors(self.graph)
        self.producers = {name: node for node in self.graph.node for name in node.output if name}
        self.readers = count_readers(self.graph)
        self._aliases: defaultdict[str, list[str]] = defaultdict(list)
        for node in self.graph.node:
            if operator_of(node) == "Identity":
                self._aliases[node.input[0]] += node.output
        # Shape arithmetic can be followed only with a number for the batch, so try two and keep what agrees.
        light, declared = without_weights(model), input_shapes(model)
        first, second = (infer(light, with_batch(declared, size)) for size in (2, 3))
        self.shapes: dict[str, Shape] = {
            name: tuple(a if a == b else None for a, b in zip(shape, other, strict=True))
            for name, shape in first.shapes.items()
            if (other := second.shapes.get(name)) is not None and len(other) == len(shape)
        }
        self._values = {name: each for name, each in first.values.items() if second.values.get(name) == each}

    def origin(self, name: str) -> str:
        """The name that `name` stands for, through Identity nodes. Exporters share equal tensors that way."""
        while name in self.producers and operator_of(self.producers[name]) == "Identity":
            name = self.producers[name].input[0]
        return name

    def tensor_behind(self, name: str) -> str:
        """As `origin`, through changes of shape too."""
        while name in self.producers and operator_of(self.producers[name]) in ("Identity", *_RESHAPES):
            name = self.producers[name].input[0]
        return name

    def stored(self, name: str) -> onnx.TensorProto | None:
        return self.tensors.get(self.origin(name))

    def constant(self, name: str) -> Array | None:
        """A stored tensor, perhaps reshaped on its way, as biases often are."""
        name = self.origin(name)
        if name in self.tensors:
            return _to_array(name, self.tensors[name])
        operator = operator_of(self.producers[name]) if name in self.producers else None
        if operator in _RESHAPES and (shape := fixed_lengths(self.shapes.get(name))) is not None:
            source = self.constant(self.producers[name].input[0])
            return None if source is None else source.reshape(shape)
        return self.value(name) if operator == "Constant" else None

    def value(self, name: str) -> Array | None:
        """A small value that is the same in every run, however it is computed: axes, pads and the like."""
        return _to_array(name, self._values[name]) if name in self._values else None

    def uses(self, name: str) -> int:
        """How often the value is read, through Identity nodes and not counting them."""
        return self.readers[name] + sum(self.uses(alias) - 1 for alias in self._aliases[name])


def count_readers(graph: onnx.GraphProto) -> Counter[str]:
    """How often each value is read by a node or a subgraph, or given as an output."""
    reads = [name for node in graph.node for name in names_read(node)]
    return Counter(reads + [each.name for each in graph.output])


def _to_array(name: str, tensor: onnx.TensorProto) -> Array:
    try:
        return np.asarray(numpy_helper.to_array(tensor))
    except (ValueError, TypeError, KeyError):
        raise InputError(f"The data of {name!r} does not fit its type and shape. Export it again.") from None


def _require_order(graph: onnx.GraphProto) -> None:
    """One pass in order must see each value made before it is read. That also rules out a cycle."""
    unmade = {name for node in graph.node for name in node.output}
    for node in graph.node:
        if early := unmade.intersection(filter(None, node.input)):
            raise InputError(
                f"The node {name_of(node)!r} reads {min(early)!r} before it is made, which ONNX forbids. "
                "Sort the graph's nodes, or export it again."
            )
        unmade.difference_update(node.output)
