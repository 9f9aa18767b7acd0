"""Making a new graph from the parts of an old one."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from weightsmith.core.dtypes import Array
from weightsmith.onnx.graphs import constant_tensors, names_read, nested_nodes, operator_of, subgraphs

_CONTRIB = "com.microsoft"
_IR_OF_OPSET_13 = 7


class Wiring:
    """Who makes and who reads each value of a main graph."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.outputs = {each.name for each in graph.output}
        self.makers = {name: node for node in graph.node for name in node.output}
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        self.constants = constant_tensors(graph)
        for node in graph.node:
            for name in names_read(node):
                self.readers[name].append(node)
            # Exporters store equal tensors once, and hand them on like this.
            if operator_of(node) == "Identity" and node.input[0] in self.constants:
                self.constants[node.output[0]] = self.constants[node.input[0]]

    def array(self, name: str) -> Array | None:
        return numpy_helper.to_array(self.constants[name]) if name in self.constants else None

    def only_reader(self, name: str, *operators: str) -> onnx.NodeProto | None:
        """The node that reads the value, if it is one of `operators` and nothing else sees the value."""
        readers = self.readers[name]
        alone = len(readers) == 1 and name not in self.outputs
        return readers[0] if alone and operator_of(readers[0]) in operators else None


class Draft:
    """A new main graph for a model, written in order. The model is not changed."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._nodes: list[onnx.NodeProto] = []
        self._tensors: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._uses: Counter[str] = Counter()
        nodes = list(nested_nodes(model.graph.node))
        graphs = [model.graph, *(graph for node in nodes for graph in subgraphs(node))]
        self._taken = {name for node in nodes for name in (node.name, *node.output)}
        self._taken |= {each.name for graph in graphs for each in (*graph.input, *graph.initializer)}

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._taken.add(name)
        return name

    def constant(self, stem: str, values: Any) -> str:
        self._tensors.append(numpy_helper.from_array(np.asarray(values), self.fresh(stem)))
        return self._tensors[-1].name

    def input(self, stem: str) -> str:
        """Add a float input of any shape."""
        self._inputs.append(helper.make_tensor_value_info(self.fresh(stem), onnx.TensorProto.FLOAT, None))
        return self._inputs[-1].name

    def add(self, operator: str, *inputs: str, output: str = "", name: str = "", **attributes: Any) -> str:
        """Append a node, whose operator may be `domain::name`, and return its output."""
        domain, _, kind = operator.rpartition("::")
        output = output or self.fresh(f"{inputs[0]}/{kind}")
        self._nodes.append(
            helper.make_node(kind, inputs, [output], name, domain=domain or None, **attributes)
        )
        return output

    def keep(self, node: onnx.NodeProto, inputs: Sequence[str] | None = None, output: str = "") -> str:
        """Append a copy of a node, perhaps with other inputs or first output, and return that output."""
        copy = onnx.NodeProto()
        copy.CopyFrom(node)
        if inputs is not None:
            copy.input[:] = inputs
        if output:
            copy.output[0] = output
        self._nodes.append(copy)
        return next(iter(copy.output), "")

    def finish(self, exposed: Iterable[str] = ()) -> onnx.ModelProto:
        """The model, without whatever no output needs. The `exposed` values are outputs too."""
        old = self._model.graph
        model = onnx.ModelProto()
        _copy_fields(self._model, model, but=("graph", "training_info"))
        model.ir_version = max(model.ir_version, _IR_OF_OPSET_13)
        graph = model.graph
        _copy_fields(old, graph, but=("node", "initializer", "input", "value_info"))
        needed = {each.name for each in graph.output}
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(set(exposed) - needed))
        needed.update(each.name for each in graph.output)
        live = []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.output):
                live.append(node)
                needed.update(names_read(node))
        graph.node.extend(reversed(live))
        graph.initializer.extend(each for each in (*old.initializer, *self._tensors) if each.name in needed)
        # A weight that is also an input could be overridden, so the runtime would not fuse or pack it.
        weights = {each.name for each in old.initializer}
        graph.input.extend(each for each in (*old.input, *self._inputs) if each.name not in weights)
        graph.value_info.extend(each for each in old.value_info if each.name in needed)
        imported = {each.domain for each in model.opset_import}
        if _CONTRIB not in imported and any(node.domain == _CONTRIB for node in live):
            model.opset_import.append(helper.make_opsetid(_CONTRIB, 1))
        return model


def exposing(model: onnx.ModelProto, values: Iterable[str]) -> onnx.ModelProto:
    """A copy of the model that gives these values as outputs too."""
    draft = Draft(model)
    for node in model.graph.node:
        draft.keep(node)
    return draft.finish(values)


def _copy_fields(source: Any, target: Any, but: Sequence[str]) -> None:
    for field, value in source.ListFields():
        if field.name in but:
            continue
        if isinstance(value, str | int):
            setattr(target, field.name, value)
        else:
            getattr(target, field.name).extend(value)
