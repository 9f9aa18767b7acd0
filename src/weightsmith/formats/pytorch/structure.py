"""The children of a pickle's nodes, and the keys by which they are named."""

import enum
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from weightsmith.formats.pytorch import arrays
from weightsmith.formats.pytorch.nodes import Global, Node, Object, pairs_of


class Mark(enum.IntFlag):
    """Flags that hold for a child and all below it."""

    NONE = 0
    OPTIMIZER = enum.auto()
    INCIDENTAL = enum.auto()  # no part of a `state_dict`, so it adds no name to a tensor that has one
    TRANSIENT = enum.auto()  # a module's cache or constant, which its `state_dict` leaves out


class Child(NamedTuple):
    key: str | None  # None adds nothing to the name
    node: Node
    mark: Mark = Mark.NONE


Pairs: TypeAlias = list[tuple[Node, Node]]

# Calls that stand for one of their arguments: its place, and that of the attributes that go with it.
_WRAPPERS = {
    "_rebuild_parameter": (0, None),
    "_rebuild_parameter_with_state": (0, 3),
    "_rebuild_device_tensor_from_cpu_tensor": (0, None),
    "_rebuild_device_tensor_from_numpy": (0, None),
    "_rebuild_xla_tensor": (0, None),
    "Parameter": (0, None),  # before torch 1.0
    "restore_type_tag": (0, None),
    "_reconstructor": (2, None),
}
# The moments of torch's optimisers, and the master weights of mixed-precision ones.
_OPTIMIZER_KEYS = frozenset(
    (
        *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_avg_sq_row", "exp_avg_sq_col"),
        *("momentum_buffer", "square_avg", "base_optimizer_state", "single_partition_of_fp32_groups"),
        *("fp32_flat_groups", "fp32_groups_flat", "fp32_from_fp16", "fp32_from_fp16_params"),
    )
)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_LONGEST_TUPLE_KEY = 16


def children(node: Object | list[Node] | tuple[Node, ...], label: str) -> Iterator[Child]:
    """Yield every node that `node` holds, tensor or not."""
    if not isinstance(node, Object):
        return _numbered(node)
    if masked := arrays.parts_of_masked(node):
        return iter([Child(None, masked[0]), Child("mask", masked[1])])
    if arrays.is_array(node):
        return iter([Child(None, arrays.objects_in(node))])
    return _object_children(node, label)


def _object_children(node: Object, label: str) -> Iterator[Child]:
    yield from _argument_children(node, label)
    yield from _numbered(node.items)
    yield from _keyed(pairs_of(node), label)
    match node.state:
        case (data, gradient, _, _, _) if _is_variable(node.callee):
            yield from (Child(None, data), Child("grad", gradient))
        case (state, str()) if node.callee == Global("torch", "ScriptObject"):  # with its class's name
            yield Child(None, state)
        case (None | Object(callee=None) as attributes, Object(callee=None) as slots):
            yield from _keyed(pairs_of(attributes) + pairs_of(slots), label)
        case Object(callee=None | Global("collections", "OrderedDict"), args=()) as attributes:
            yield from _attribute_children(node.callee, pairs_of(attributes), label)
        case state:
            yield Child(None, state)


def _argument_children(node: Object, label: str) -> Iterator[Child]:
    match node.callee, node.args:
        case Global(_, "_rebuild_from_type" | "_rebuild_from_type_v2"), (function, _, tuple(args), state):
            yield Child(None, Object(function, args))
            yield Child(None, Object(state=state))
        case Global(_, name), args if name in _WRAPPERS and len(args) > _WRAPPERS[name][0]:
            value, state = _WRAPPERS[name]
            yield Child(None, args[value])
            if state is not None and state < len(args):
                yield Child(None, Object(state=args[state]), Mark.INCIDENTAL)
        case Global(_, "reduce_graph_module"), (attributes, _):
            yield Child(None, Object(state=attributes))
        case Global(_, "OrderedDict"), (list(rows),) if all(map(_is_pair, rows)):  # as Python 2 wrote it
            yield from _keyed([(key, value) for key, value in rows], label)
        case _, (only,):
            yield Child(None, only)
        case _, args:
            yield from _numbered(args)
    # A bound method, or a class that was pickled by value, holds objects too.
    yield Child(None, node.callee, Mark.INCIDENTAL)


def _attribute_children(kind: Node, attributes: Pairs, label: str) -> Iterator[Child]:
    fields = {key: value for key, value in attributes if isinstance(key, str)}
    if all(isinstance(fields.get(table), Object) for table in _MODULE_TABLES):
        yield from _module_children(fields, label)
        return
    for child in _keyed(attributes, label):
        if _is_scripted(kind):
            incidental = not (_is_tensor(child.node) or _is_scripted(getattr(child.node, "callee", None)))
        else:
            incidental = child.key == "param_groups"  # a live optimiser lists the model's parameters
        yield child._replace(mark=child.mark | Mark.INCIDENTAL) if incidental else child


def _module_children(fields: dict[str, Node], label: str) -> Iterator[Child]:
    """Yield a module's children as `state_dict` names and orders them, and then its other attributes."""
    match fields.get("_non_persistent_buffers_set"):
        case list(names) | Object(args=(list(names),)):
            transient = {name for name in names if isinstance(name, str)}
        case _:
            transient = set()
    for table in _MODULE_TABLES:
        for child in _object_children(fields[table], label):
            is_transient = table == "_buffers" and child.key in transient
            yield Child(child.key, child.node, Mark.TRANSIENT if is_transient else Mark.NONE)
    for key, value in fields.items():
        if key not in _MODULE_TABLES:
            yield Child(key, value, Mark.TRANSIENT if _is_tensor(value) else Mark.INCIDENTAL)


def _numbered(nodes: Iterable[Node]) -> Iterator[Child]:
    return (Child(str(index), node) for index, node in enumerate(nodes))


def _keyed(pairs: Pairs, label: str) -> Iterator[Child]:
    keys = {key for key, _ in pairs if isinstance(key, str)}
    optimizer = ("state", "param_groups") if {"state", "param_groups"} <= keys else ()
    for position, (key, value) in enumerate(pairs):
        text = key if isinstance(key, str) else _key_text(key, label)
        if text is None:
            text = str(position)
            yield Child(f"{text}.key", key, Mark.INCIDENTAL)
        is_optimizer = text in optimizer or text in _OPTIMIZER_KEYS
        yield Child(text, value, Mark.OPTIMIZER if is_optimizer else Mark.NONE)


def _key_text(key: Node, label: str, nested: bool = False) -> str | None:
    """Return a key as it reads in a name, or None for an object such as a tensor."""
    match key:
        case str() | float() | None:
            return str(key)
        case int() if key.bit_length() <= 128:
            return str(key)
        case bytes():
            return key.decode(errors="backslashreplace")
        case Object(callee=Global("_codecs", "encode"), args=(str(text), _)):
            return text
        case Object(args=(str() | int() as value,)):  # a member of an enum
            return _key_text(value, label)
        case tuple() if not nested and len(key) <= _LONGEST_TUPLE_KEY:
            parts = [_key_text(part, label, nested=True) for part in key]
            return None if None in parts else "_".join(map(str, parts))
    number = arrays.scalar_value(key, label)
    return None if number is None else str(number)


def _is_pair(node: Node) -> bool:
    return isinstance(node, list | tuple) and len(node) == 2


def _is_tensor(node: Node) -> bool:
    match node:
        case Object(callee=Global("torch._utils" | "torch._tensor", name)):
            return name.startswith("_rebuild")
    return False


def _is_variable(kind: Node) -> bool:
    """Return whether it is one of the classes that wrapped a tensor before torch 0.4."""
    return kind in (Global("torch.nn.parameter", "Parameter"), Global("torch.autograd.variable", "Variable"))


def _is_scripted(kind: Node) -> bool:
    return isinstance(kind, Global) and kind.module.partition(".")[0] == "__torch__"
