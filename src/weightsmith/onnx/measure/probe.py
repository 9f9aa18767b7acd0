"""Adding errors to a graph's values, to see what reaches its outputs."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx

from weightsmith.core.dtypes import Array
from weightsmith.onnx.graph.draft import Draft
from weightsmith.onnx.graph.index import array_of
from weightsmith.onnx.graph.layers import Layer
from weightsmith.onnx.runtime.sessions import Session


class Probe:
    """One session for all the layers and float32 `values`, with an extra input that is added to each.

    A layer's error goes to its nodes' outputs, or if it has neither products nor lookups, to its weight.
    """

    def __init__(
        self, model: onnx.ModelProto, layers: Iterable[Layer], original: Session, values: Iterable[str] = ()
    ) -> None:
        self.output_names = [each.name for each in model.graph.output]
        types: dict[str, int] = dict.fromkeys(values, onnx.TensorProto.FLOAT)
        inputs: set[str] = set()
        draft, weights = Draft(model), set()
        self._ports: dict[str, str] = {}
        for layer in layers:
            types |= {node.output[0]: layer.tensor.data_type for node in layer.lookups}
            types |= {product.node.output[0]: product.types[-1] for product in layer.products}
            inputs |= {*(node.input[1] for node in layer.lookups), *(each.input for each in layer.products)}
            if layer.others:
                self._ports[layer.weight] = port = draft.input("error", layer.tensor.data_type)
                stored = draft.constant(layer.weight, array_of(layer.weight, layer.tensor))
                weights.add(draft.add("Add", stored, port, output=layer.weight))
        self._ports |= {name: draft.input("error", data_type) for name, data_type in types.items()}
        self._exact = {name: draft.fresh(f"{name}/exact") for name in types}
        for node in (node for node in model.graph.node if weights.isdisjoint(node.output)):
            draft.keep(node, None, *(self._exact.get(name, name) for name in node.output))
            for name in filter(types.__contains__, node.output):
                draft.add("Add", self._exact[name], self._ports[name], output=name)
        probed = draft.finish()
        self._live = {name for node in probed.graph.node for name in node.output}  # some may lead nowhere
        self._exact = {name: exact for name, exact in self._exact.items() if exact in self._live}
        # Exposing a layer's exact output also keeps the runtime from fusing the Add into it as a bias.
        self._session = original.variant(probed, self._live & {*inputs, *self._exact.values()})
        self._silence = dict.fromkeys(self._ports.values(), np.zeros(()))

    def reaches(self, part: Layer | str) -> bool:
        """Say whether the value, or all the layer's nodes, lead to an output."""
        if isinstance(part, str) or part.others:
            return (part if isinstance(part, str) else part.weight) in self._live
        return all(node.output[0] in self._exact for node in part.nodes)

    def watch(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        """Run with no error, and return the outputs, the values, and what the layers' nodes take and give."""
        values = {**feeds, **self._session.run({**feeds, **self._silence})}
        return values | {name: values[exact] for name, exact in self._exact.items()}

    def run(self, feeds: Mapping[str, Array], errors: Mapping[str, Array]) -> dict[str, Any]:
        """Return the graph's outputs, with `errors` added to the values of those names."""
        added = {self._ports[name]: error for name, error in errors.items()}
        return self._session.run({**feeds, **self._silence, **added}, self.output_names)
