"""Finding every tensor in a pickle, and the dotted path to it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from weightsmith.core.limits import MAX_HEADER_BYTES, MAX_NESTING, MAX_TENSORS, check_limit
from weightsmith.formats.pytorch.builders import Rebuilder
from weightsmith.formats.pytorch.nodes import Node, Object, StorageId
from weightsmith.formats.pytorch.ranks import sliced_state
from weightsmith.formats.pytorch.structure import Mark, children
from weightsmith.formats.pytorch.views import Rebuilt

# The name of a tensor that is all there is in its file.
LONE_NAME = "tensor"

# Each child takes an instruction to make, unless a file gives one large state to many objects.
_VISITS_PER_INSTRUCTION = 8
_VISIT_ALLOWANCE = 100_000
_CONTAINERS = (Object, list, tuple, StorageId)


class NamedTensor(NamedTuple):
    name: str
    found: Rebuilt
    mark: Mark


@dataclass(slots=True)
class _Subtree:
    """A node with only the children that lead to tensors. Its totals count each path through shared nodes."""

    found: Rebuilt | None = None
    children: list[tuple[str | None, "_Subtree", Mark]] = field(default_factory=list)
    names: int = 0
    characters: int = 0
    height: int = 0


def name_tensors(
    root: Node, instructions: int, rebuilder: Rebuilder, prefix: str | None = None
) -> list[NamedTensor]:
    """Return each tensor under each of its paths, in the pickle's order. Names can still collide."""
    rebuilder.part = rebuilder.part or sliced_state(root)
    search = _Search(rebuilder, _VISIT_ALLOWANCE + _VISITS_PER_INSTRUCTION * instructions)
    top = search.subtree(root) if isinstance(root, _CONTAINERS) else None
    return list(_flatten(top, prefix)) if top else []


class _Search:
    """Visits each node once, so that a file that multiplies its paths is refused before they are walked."""

    def __init__(self, rebuilder: Rebuilder, most_visits: int) -> None:
        self._rebuilder = rebuilder
        self._label = rebuilder.label
        self._most_visits = most_visits
        self._visits = 0
        self._depth = 1
        self._seen: dict[int, tuple[Node, _Subtree | None]] = {}  # holds the node, to keep its id in use

    def subtree(self, node: Node) -> _Subtree | None:
        if id(node) not in self._seen:
            self._seen[id(node)] = (node, None)  # a cycle that comes back here finds nothing
            self._seen[id(node)] = (node, self._leaf(node) or self._inner(node))
        return self._seen[id(node)][1]

    def _leaf(self, node: Node) -> _Subtree | None:
        found = self._rebuilder.rebuild(node) if isinstance(node, Object | StorageId) else None
        return _Subtree(found, names=1) if found else None

    def _inner(self, node: Node) -> _Subtree | None:
        check_limit(self._depth, MAX_NESTING, "nesting depth", self._label)
        inner = _Subtree()
        for key, child, mark in children(node, self._label):
            self._visits += 1
            if not isinstance(child, _CONTAINERS):
                continue
            self._depth += 1
            if subtree := self.subtree(child):
                inner.children.append((key, subtree, mark))
                inner.names += subtree.names
                inner.characters += subtree.characters + subtree.names * len(key or "")
                inner.height = max(inner.height, subtree.height + 1)
                check_limit(inner.characters, MAX_HEADER_BYTES, "total length of names", self._label)
            self._depth -= 1
        check_limit(self._visits, self._most_visits, "number of references to shared objects", self._label)
        if not inner.children:
            return None
        check_limit(inner.names, MAX_TENSORS, "tensor count", self._label)
        check_limit(inner.height, MAX_NESTING, "nesting depth", self._label)
        return inner


def _flatten(top: _Subtree, prefix: str | None) -> Iterator[NamedTensor]:
    pending = [(prefix, top, Mark.NONE)]
    while pending:
        name, subtree, mark = pending.pop()
        if subtree.found:
            # A pickle's strings can hold lone surrogates, which no file or terminal takes.
            printable = (name or LONE_NAME).encode(errors="backslashreplace").decode()
            yield NamedTensor(printable, subtree.found, mark)
        for key, child, own in reversed(subtree.children):
            path = name if key is None else key if name is None else f"{name}.{key}"
            pending.append((path, child, mark | own if own else mark))
