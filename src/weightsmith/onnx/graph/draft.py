"""Making a new graph from the parts of an old one."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from weightsmith.onnx.graph.index import GraphIndex
from weightsmith.onnx.graph.nodes import copy_of, names_read, subgraphs

_CONTRIB = "com.microsoft"
_IR_OF_OPSET_13 = 7


class Draft:
    """Builds a new graph for a model, node by node, with constants in the main graph. The model is kept."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._nodes: list[onnx.NodeProto] = []
        self._tensors: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._uses: Counter[str] = Counter()
        self._taken = GraphIndex(model.graph).names()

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

    def input(self, stem: str, data_type: int) -> str:
        """Add an input of any shape."""
        self._inputs.append(helper.make_tensor_value_info(self.fresh(stem), data_type, None))
        return self._inputs[-1].name

    def add(self, operator: str, *inputs: str, output: str = "", name: str = "", **attributes: Any) -> str:
        """Append a node, whose operator may be `domain::name`, and return its output."""
        domain, _, kind = operator.rpartition("::")
        output = output or self.fresh(f"{inputs[0]}/{kind}")
        self._nodes.append(
            helper.make_node(kind, inputs, [output], name, domain=domain or None, **attributes)
        )
        return output

    def keep(self, node: onnx.NodeProto, inputs: Sequence[str] | None = None, *outputs: str) -> str:
        """Append a copy of a node, perhaps with other inputs or first outputs. Returns its first output."""
        copy = copy_of(node)
        if inputs is not None:
            copy.input[:] = inputs
        copy.output[: len(outputs)] = outputs
        self._nodes.append(copy)
        return next(iter(copy.output), "")

    def rewrite_bodies(
        self, node: onnx.NodeProto, write: Callable[[onnx.GraphProto], None]
    ) -> onnx.NodeProto:
        """Return a copy of the node, in which each subgraph has the nodes that `write` appends for it."""
        copy = copy_of(node)
        for old, new in zip(subgraphs(node), subgraphs(copy), strict=True):
            outer, self._nodes = self._nodes, []
            write(old)
            _fill(new, old, self._nodes, old.initializer)
            self._nodes = outer
        return copy

    def finish(self, outputs: Sequence[str] = ()) -> onnx.ModelProto:
        """Return the model, with any `outputs` in place of its own, and without whatever no output needs."""
        old = self._model.graph
        model = onnx.ModelProto()
        _copy_fields(self._model, model, but=("graph", "training_info"))
        model.ir_version = max(model.ir_version, _IR_OF_OPSET_13)
        graph = model.graph
        _copy_fields(old, graph, but=("node", "initializer", "input", "value_info"))
        if outputs:
            del graph.output[:]
            graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        _fill(graph, old, self._nodes, [*old.initializer, *self._tensors])
        # A weight that is also an input could be overridden, so the runtime would not fuse or pack it.
        weights = {each.name for each in old.initializer}
        graph.input.extend(each for each in (*old.input, *self._inputs) if each.name not in weights)
        imported = {each.domain for each in model.opset_import}
        if _CONTRIB not in imported and any(node.domain == _CONTRIB for node in graph.node):
            model.opset_import.append(helper.make_opsetid(_CONTRIB, 1))
        return model


def redraft(model: onnx.ModelProto, write: Callable[[Draft, onnx.NodeProto], object]) -> onnx.ModelProto:
    """Return the model with what `write` appends in place of each node, at any depth."""
    draft = Draft(model)

    def write_all(graph: onnx.GraphProto) -> None:
        for node in graph.node:
            write(draft, draft.rewrite_bodies(node, write_all) if any(subgraphs(node)) else node)

    write_all(model.graph)
    return draft.finish()


def _fill(
    graph: onnx.GraphProto,
    old: onnx.GraphProto,
    nodes: Sequence[onnx.NodeProto],
    tensors: Iterable[onnx.TensorProto],
) -> None:
    """Give the graph those of the nodes and tensors that its outputs need."""
    needed, live = {each.name for each in graph.output}, []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            live.append(node)
            needed.update(names_read(node))
    del graph.node[:], graph.initializer[:], graph.value_info[:]
    graph.node.extend(reversed(live))
    stored = needed.difference(*(node.output for node in live))  # a node may take a tensor's place
    for tensor in tensors:
        if tensor.name in stored:
            graph.initializer.add().CopyFrom(tensor)  # `extend` serialises, and so fails past 2 GiB
    graph.value_info.extend(each for each in old.value_info if each.name in needed)


def _copy_fields(source: Any, target: Any, but: Sequence[str]) -> None:
    for field, value in source.ListFields():
        if field.name in but:
            continue
        if isinstance(value, str | int):
            setattr(target, field.name, value)
        else:
            getattr(target, field.name).extend(value)
