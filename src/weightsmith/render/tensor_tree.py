"""Dotted names as a tree, in which numbered siblings that are built alike show once."""

import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from weightsmith.jobs.inspect import TensorEntry

_MOST_LEVELS = 24  # a name may have any number of dots; the rest of it stays in one piece
_NUMBERED = re.compile(r"(|.*[_-]|[A-Za-z]+)([0-9]{1,9})")
_MOST_RUNS_SHOWN = 4


@dataclass(frozen=True)
class Line:
    """`parameters` and `bytes` are totals over all that was folded into the line, with ties counted once."""

    label: str
    tensor: TensorEntry | None
    parameters: int
    bytes: int


@dataclass(slots=True)
class _Node:
    tensor: TensorEntry | None = None
    children: dict[str, "_Node"] = field(default_factory=dict)
    parameters: int = 0
    bytes: int = 0
    build: int = 0  # equal for nodes with the same names, dtypes, shapes and ties below them


def tree_lines(tensors: Iterable[TensorEntry]) -> Iterator[Line]:
    root = _Node()
    for tensor in tensors:
        node = root
        for part in tensor.name.split(".", _MOST_LEVELS):
            node = node.children.setdefault(part, _Node())
            if tensor.tied_to is None:
                node.parameters += tensor.parameters
                node.bytes += tensor.bytes
        node.tensor = tensor
    _number_builds(root, {})
    for label, node, count in _folded(root):
        yield from _lines(label, node, count, "", "")


def _number_builds(node: _Node, builds: dict[Hashable, int]) -> int:
    own = node.tensor and (node.tensor.dtype, node.tensor.form, *node.tensor.shape, node.tensor.tied_to)
    below = frozenset((part, _number_builds(child, builds)) for part, child in node.children.items())
    node.build = builds.setdefault((own, below), len(builds))
    return node.build


def _lines(label: str, node: _Node, count: int, branch: str, indent: str) -> Iterator[Line]:
    children = _folded(node)
    if node.tensor is None and len(children) == 1:
        part, child, repeats = children[0]
        yield from _lines(f"{label}.{part}", child, count * repeats, branch, indent)
        return
    yield Line(branch + label, node.tensor, count * node.parameters, count * node.bytes)
    for place, (part, child, repeats) in enumerate(children, 1):
        fork, stem = ("└ ", "  ") if place == len(children) else ("├ ", "│ ")
        yield from _lines(part, child, count * repeats, indent + fork, indent + stem)


def _folded(node: _Node) -> list[tuple[str, _Node, int]]:
    """Return each child's label, the child, and how many it stands for."""
    groups: dict[Hashable, list[tuple[int, str, str]]] = {}
    for part, child in node.children.items():
        numbered = _NUMBERED.fullmatch(part)
        stem, number = (numbered[1], int(numbered[2])) if numbered else (part, -1)
        groups.setdefault((stem, child.build) if numbered else part, []).append((number, stem, part))
    folded = []
    for group in groups.values():
        group.sort()
        _, stem, first = group[0]
        if len(group) > (2 if stem else 1):  # a pair like `fc1` and `fc2` agrees only by chance
            folded.append((f"{stem}[{_runs([n for n, _, _ in group])}]", node.children[first], len(group)))
        else:
            folded += [(part, node.children[part], 1) for _, _, part in group]
    return folded


def _runs(numbers: list[int]) -> str:
    """Write sorted numbers as `0-3, 7`."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    if len(runs) > _MOST_RUNS_SHOWN:
        return f"{len(numbers):,} of {numbers[0]}-{numbers[-1]}"
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
