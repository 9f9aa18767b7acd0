"""Editing a graph so that it has only the channels that stay."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import onnx
from onnx import helper, numpy_helper

from weightsmith.core.dtypes import Array
from weightsmith.onnx.channels.coupling import Coupling
from weightsmith.onnx.channels.static import RESHAPES, StaticInfo
from weightsmith.onnx.graph.index import GraphIndex
from weightsmith.onnx.graph.nodes import remove_where


@dataclass
class _Edit:
    """All that changes in one constant input of one node."""

    node: onnx.NodeProto
    position: int
    masks: dict[int, Array] = field(default_factory=dict)  # by axis
    entries: dict[int, int] = field(default_factory=dict)  # by index

    @property
    def key(self) -> object:
        masks = frozenset((axis, mask.tobytes()) for axis, mask in self.masks.items())
        return masks, frozenset(self.entries.items())

    def applied_to(self, values: Array) -> Array:
        for axis, mask in self.masks.items():
            values = np.compress(mask, values, axis)
        if self.entries:
            values = values.copy()
            values.flat[list(self.entries)] = list(self.entries.values())
        return values


def cut_channels(model: onnx.ModelProto, coupling: Coupling, kept: Array) -> None:
    """Remove the ids that `kept` is false for, in place. `coupling` no longer describes the model then."""
    static, graph = coupling.static, model.graph
    edits: dict[tuple[str, int], _Edit] = {}

    def edit(node: onnx.NodeProto, position: int) -> _Edit:
        return edits.setdefault((node.output[0], position), _Edit(node, position))

    for cut in coupling.cuts:
        if not kept[cut.ids].all():
            edit(cut.node, cut.position).masks[cut.axis] = kept[cut.ids]
    for literal, ids in coupling.counts:
        if (width := int(kept[ids].sum())) == len(ids):
            continue
        if isinstance(literal.place, str):
            _set_attribute(literal.node, literal.place, literal.index, width)
        else:
            edit(literal.node, literal.place).entries[literal.index] = width

    inputs = [each.node.input[each.position] for each in edits.values()]
    edited, copies = _edit_constants(model, static, edits.values())
    narrowed = {name for name, channels in coupling.channels.items() if not kept[channels.ids].all()}
    gone = _drop_unread(graph, inputs)
    # A recorded shape that is out of date makes onnxruntime refuse the model.
    stale = narrowed | edited | gone
    remove_where(graph.value_info, lambda each: each.name in stale or static.origin(each.name) in edited)
    # A tensor that was read through a reshape lives on in its copy, which takes its name.
    heirs = {own[0]: name for name, own in copies.items() if name in gone and len(own) == 1}
    for tensor in graph.initializer:
        tensor.name = heirs.get(tensor.name, tensor.name)
    for each in graph.input:
        each.name = heirs.get(each.name, each.name)
    for node in graph.node:
        node.input[:] = [heirs.get(name, name) for name in node.input]


def _set_attribute(node: onnx.NodeProto, name: str, index: int, value: int) -> None:
    attribute = next(each for each in node.attribute if each.name == name)
    if attribute.ints:
        attribute.ints[index] = value
    else:
        attribute.i = value


def _edit_constants(
    model: onnx.ModelProto, static: StaticInfo, edits: Iterable[_Edit]
) -> tuple[set[str], dict[str, list[str]]]:
    """Change each constant where it lies if all its readers agree, and else give them copies.

    Returns the names of those that were changed where they lie, and the copies of each stored tensor.
    """
    variants: defaultdict[str, dict[object, list[_Edit]]] = defaultdict(dict)
    for edit in edits:
        variants[static.origin(edit.node.input[edit.position])].setdefault(edit.key, []).append(edit)
    taken = static.names()
    in_place, copies = set(), defaultdict(list)
    # Copies first: one may be a reshaped view of a tensor that is about to change.
    for name, by_key in variants.items():
        for alike in by_key.values():
            if name in static.tensors and len(alike) == static.uses(name):
                in_place.add(name)
                continue
            copy = next(each for number in count(1) if (each := f"{name}_{number}") not in taken)
            taken.add(copy)
            copies[static.origin(name, *RESHAPES)].append(copy)
            _add_initializer(model, _edited_tensor(static, name, alike[0], copy))
            for edit in alike:
                edit.node.input[edit.position] = copy
    declared = {each.name: each for each in model.graph.input}
    for name in in_place:
        [[edit, *_]] = variants[name].values()
        tensor = static.tensors[name]
        tensor.CopyFrom(_edited_tensor(static, name, edit, tensor.name))
        if name in declared:
            declared[name].type.CopyFrom(helper.make_tensor_type_proto(tensor.data_type, tensor.dims))
    return in_place, copies


def _edited_tensor(static: StaticInfo, name: str, edit: _Edit, new_name: str) -> onnx.TensorProto:
    values = static.constant(name)
    assert values is not None  # nothing else is ever given a cut or a literal
    return numpy_helper.from_array(edit.applied_to(values), new_name)


def _add_initializer(model: onnx.ModelProto, tensor: onnx.TensorProto) -> None:
    model.graph.initializer.append(tensor)
    if model.ir_version < 4:  # until then, every initializer had to be an input too
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))


def _drop_unread(graph: onnx.GraphProto, names: list[str]) -> set[str]:
    """Delete those of the constants that lost their last reader, and whatever only they read."""
    index = GraphIndex(graph)
    dropped: Counter[str] = Counter()  # the reads of nodes that are gone
    pending, gone = list(names), set()
    while pending:
        name = pending.pop()
        if index.reads(name) > dropped[name] or name in gone:
            continue
        node = index.makers.get(name)
        if node is not None and len(node.output) == 1:
            gone.add(name)
            dropped.update(node.input)
            pending += node.input
        elif name in index.tensors:
            gone.add(name)
    remove_where(graph.node, lambda node: not gone.isdisjoint(node.output))
    remove_where(graph.initializer, lambda each: each.name in gone)
    remove_where(graph.input, lambda each: each.name in gone)
    return gone
