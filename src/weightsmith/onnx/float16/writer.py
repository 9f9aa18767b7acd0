"""The float16 graph. Its inputs and outputs keep their types, and so do those of its subgraphs."""

from collections import ChainMap
from collections.abc import Container

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from weightsmith.onnx.float16.rules import Survey, key_of
from weightsmith.onnx.graph.draft import Draft
from weightsmith.onnx.graph.index import array_of
from weightsmith.onnx.graph.nodes import attribute, copy_of, subgraphs


def write_float16(survey: Survey, in_float32: Container[str], exact: Container[str]) -> onnx.ModelProto:
    """Return the model in float16. Even nodes that stay `in_float32` get float16 weights, unless `exact`."""
    writer = _Writer(survey, in_float32, exact)
    writer.write(survey.model.graph)
    return writer.draft.finish()


class _Writer:
    """A float32 value keeps its name. Its float16 version has a new one, and either is cast when needed."""

    def __init__(self, survey: Survey, in_float32: Container[str], exact: Container[str]) -> None:
        self.draft = Draft(survey.model)
        self._survey, self._in_float32, self._exact = survey, in_float32, exact
        self._stored: dict[str, str] = {}
        self._made_in_float16: set[str] = set()
        # A subgraph sees the casts of the graphs around it, but they do not see its own.
        self._halves: ChainMap[str, str] = ChainMap()
        self._singles: ChainMap[str, str] = ChainMap()

    def write(self, graph: onnx.GraphProto) -> None:
        self._halves, self._singles = self._halves.new_child(), self._singles.new_child()
        outputs = {each.name for each in graph.output}
        for node in graph.node:
            key = key_of(node)
            is_halved = key in self._survey.nodes and key not in self._in_float32
            changes = self._survey.takes_float16(node) if is_halved else None
            if changes is None:
                inputs = [self._single(name) for name in node.input]
                self.draft.keep(
                    self.draft.rewrite_bodies(node, self.write) if any(subgraphs(node)) else node, inputs
                )
            else:
                self._convert(node, changes)
            for name in outputs.intersection(node.output) & self._made_in_float16:
                self._singles[name] = self.draft.add(
                    "Cast", self._halves[name], output=name, to=TensorProto.FLOAT
                )
        self._halves, self._singles = self._halves.parents, self._singles.parents

    def _convert(self, node: onnx.NodeProto, changes: list[bool]) -> None:
        floats, node = self._survey.floats, copy_of(node)
        inputs = [
            self._half(name) if change else self._single(name)
            for name, change in zip(node.input, changes, strict=True)
        ]
        made = {name: self.draft.fresh(f"{name}/float16") for name in node.output if name in floats}
        if made and node.op_type == "Cast":
            next(each for each in node.attribute if each.name == "to").i = TensorProto.FLOAT16
        elif made and node.op_type == "ConstantOfShape":
            value = attribute(node, "value")
            fill = np.zeros(1) if value is None else array_of(node.output[0], value)
            del node.attribute[:]
            node.attribute.append(
                onnx.helper.make_attribute("value", numpy_helper.from_array(fill.astype(np.float16)))
            )
        self.draft.keep(node, inputs, *(made.get(name, name) for name in node.output))
        self._halves.update(made)
        self._made_in_float16.update(made)

    def _half(self, name: str) -> str:
        if name in self._survey.tensors:
            if name not in self._stored:
                values = array_of(name, self._survey.tensors[name])
                self._stored[name] = self.draft.constant(f"{name}/float16", values.astype(np.float16))
            return self._stored[name]
        if name not in self._halves:
            self._halves[name] = self.draft.add("Cast", name, to=TensorProto.FLOAT16)
        return self._halves[name]

    def _single(self, name: str) -> str:
        is_halved = self._survey.is_weight(name) and name not in self._exact
        if name not in self._singles and (is_halved or name in self._made_in_float16):
            self._singles[name] = self.draft.add("Cast", self._half(name), to=TensorProto.FLOAT)
        return self._singles.get(name, name)
