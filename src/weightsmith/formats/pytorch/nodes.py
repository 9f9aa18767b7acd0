"""What a pickle describes, as inert data.

A node is None, a number, a string, bytes, a list, a tuple, or one of the classes here. Nodes can be shared
and can form cycles, so they are never hashed, compared or printed.
"""

import math
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from weightsmith.core.blob import Blob
from weightsmith.core.errors import InputError
from weightsmith.core.limits import MAX_DIMENSIONS

Node: TypeAlias = Any

_MOST_VALUES = 1 << 56  # NumPy refuses a shape past about this, even when another axis is empty


@dataclass(frozen=True, slots=True)
class Global:
    """The name of a class or function."""

    module: str
    name: str


@dataclass(slots=True, eq=False, repr=False)
class Object:
    """What calling `callee` would have made, with all that was then put into it. A dict has no callee."""

    callee: Node = None
    args: tuple[Node, ...] = ()
    state: Node = None
    entries: list[Node] = field(default_factory=list)  # keys and values in turn
    items: list[Node] = field(default_factory=list)


@dataclass(frozen=True, slots=True, eq=False)
class Payload:
    """A long string or run of bytes, which stays in the file."""

    blob: Blob
    offset: int
    size: int


@dataclass(frozen=True, slots=True)
class StorageId:
    """A storage that lies outside the pickle. `count` and `offset` are in elements of its class."""

    key: str
    kind: str  # the name of its class, such as FloatStorage
    count: int
    offset: int = 0  # before torch 0.4, a storage could be a view of another


def damaged(label: str, cause: str) -> InputError:
    return InputError(f"{label} is truncated or damaged: {cause}. Copy or download it again.")


def is_count(node: Node) -> bool:
    return type(node) is int and 0 <= node < 1 << 63


def counts_of(node: Node) -> tuple[int, ...] | None:
    """Return the numbers in a node that is a list of strides or the like, else None."""
    match node:
        case Object(callee=Global("torch", "Size"), args=(sizes,)):
            node = sizes
    if isinstance(node, tuple | list) and len(node) <= MAX_DIMENSIONS and all(map(is_count, node)):
        return tuple(node)
    return None


def shape_of(node: Node, label: str) -> tuple[int, ...]:
    shape = counts_of(node)
    if shape is None or math.prod(size or 1 for size in shape) > _MOST_VALUES:
        raise damaged(
            label, f"a shape is malformed, or past the limit of {MAX_DIMENSIONS} dimensions or 2^56 values"
        )
    return shape


def pairs_of(node: Object | None) -> list[tuple[Node, Node]]:
    return list(zip(node.entries[::2], node.entries[1::2], strict=True)) if node and node.entries else []


def fields_of(node: Node) -> dict[str, Node]:
    """Return a dict's entries, or an object's attributes, which may come as a dict and its slots."""
    if isinstance(node, Object) and not node.entries:
        node = node.state
    tables = [each for each in (node[:2] if isinstance(node, tuple) else [node]) if isinstance(each, Object)]
    return {key: value for each in tables for key, value in pairs_of(each) if isinstance(key, str)}


def dense_shape(node: Node) -> tuple[int, ...] | None:
    """Return the shape of a node that is a plain tensor or parameter, or else None."""
    match node:
        case Object(callee=Global(_, "_rebuild_parameter"), args=(data, *_)):
            node = data
    match node:
        case Object(callee=Global(_, "_rebuild_tensor_v2" | "_rebuild_tensor_v3"), args=(_, _, sizes, *_)):
            return counts_of(sizes)
    return None
