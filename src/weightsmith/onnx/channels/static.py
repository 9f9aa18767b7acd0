"""The constants and shapes of a graph that are known without running it."""

import onnx

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.onnx.graph.index import GraphIndex, array_of
from weightsmith.onnx.graph.nodes import name_of, operator_of
from weightsmith.onnx.graph.shapes import (
    Shape,
    fixed_lengths,
    infer,
    input_shapes,
    with_batch,
    without_weights,
)

RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")


class StaticInfo(GraphIndex):
    """The main graph's index, with the shapes and small values that hold for any batch size."""

    def __init__(self, model: onnx.ModelProto) -> None:
        _require_order(model.graph)
        super().__init__(model.graph)
        # Shape arithmetic can be followed only with a number for the batch, so try two and keep what agrees.
        light, declared = without_weights(model), input_shapes(model)
        first, second = (infer(light, with_batch(declared, size)) for size in (2, 3))
        self.shapes: dict[str, Shape] = {
            name: tuple(a if a == b else None for a, b in zip(shape, other, strict=True))
            for name, shape in first.shapes.items()
            if (other := second.shapes.get(name)) is not None and len(other) == len(shape)
        }
        self._values = {name: each for name, each in first.values.items() if second.values.get(name) == each}

    def constant(self, name: str) -> Array | None:
        """Return a stored tensor, perhaps reshaped on its way, as biases often are."""
        name = self.origin(name)
        if name in self.tensors:
            return self.array(name)
        operator = operator_of(self.makers[name]) if name in self.makers else None
        if operator in RESHAPES and (shape := fixed_lengths(self.shapes.get(name))) is not None:
            source = self.constant(self.makers[name].input[0])
            return None if source is None else source.reshape(shape)
        return self.value(name) if operator == "Constant" else None

    def value(self, name: str) -> Array | None:
        """Return a small value that is the same in every run, however it is computed, such as pads."""
        return array_of(name, self._values[name]) if name in self._values else None


def _require_order(graph: onnx.GraphProto) -> None:
    """Raise unless the nodes are in topological order, which also rules out a cycle."""
    unmade = {name for node in graph.node for name in node.output}
    for node in graph.node:
        if early := unmade.intersection(filter(None, node.input)):
            raise InputError(
                f"The node {name_of(node)!r} reads {min(early)!r} before it is made, which ONNX forbids. "
                "Sort the graph's nodes, or export it again."
            )
        unmade.difference_update(node.output)
