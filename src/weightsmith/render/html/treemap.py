"""Names and sizes as nested rectangles."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from weightsmith.core.units import format_share
from weightsmith.render.html.charts import Axis, Measure

_MOST_PARTS = 12  # of a name
_MOST_CHILDREN = 200  # the smallest of more share a tile


class Leaf(NamedTuple):
    name: str
    size: int
    shade: float = 0.0


@dataclass(frozen=True)
class Tile:
    parent: int | None  # its index
    label: str
    size: int
    shade: float | None  # the mean of its leaves, weighted by size
    figures: str
    tip: list[str]


@dataclass(frozen=True)
class Treemap:
    title: str
    caption: str
    tiles: list[Tile]
    shading: Axis | None
    shade_range: tuple[float, float] | None  # all but the outliers, which would leave the rest one colour
    kind: str = "treemap"


class _Member(NamedTuple):
    parts: list[str]
    leaf: Leaf


def treemap(
    title: str, leaves: Sequence[Leaf], area: Measure, shading: Measure | None = None, separator: str = "."
) -> Treemap | None:
    members = [_Member(leaf.name.split(separator, _MOST_PARTS), leaf) for leaf in leaves if leaf.size > 0]
    if not members:
        return None
    total = _size(members)
    tiles: list[Tile] = []

    def add(group: list[_Member], start: int, parent: int | None, lump: str = "") -> None:
        stop = start if lump else _shared_parts(group, start)
        size = _size(group)
        shade = _mean_shade(group) if shading else None
        figures = area.show(size)
        label = lump or separator.join(group[0].parts[start:stop]) or ("all" if parent is None else "itself")
        tip = [lump or separator.join(group[0].parts[:stop]) or label]
        tip.append(f"{figures}, {format_share(size, total)} of all")
        if shading and shade is not None:
            tip.append(f"{'mean ' * (len(group) > 1)}{shading.axis.title}: {shading.show(shade)}")
        tiles.append(Tile(parent, label, size, shade, figures, tip))
        if lump or all(len(member.parts) == stop for member in group):
            return
        index = len(tiles) - 1
        children = _children(group, stop)
        for child in children[:_MOST_CHILDREN]:
            add(child, stop, index)
        if rest := children[_MOST_CHILDREN:]:
            add([member for child in rest for member in child], stop, index, f"{len(rest):,} more")

    add(members, 0, None)
    colour = f", and colour the {shading.axis.title}" if shading else ""
    caption = f"Area shows the {area.axis.title}{colour}. Click a tile to look inside."
    shade_range = _shade_range(members) if shading else None
    return Treemap(title, caption, tiles, shading.axis if shading else None, shade_range)


def _size(group: list[_Member]) -> int:
    return sum(member.leaf.size for member in group)


def _mean_shade(group: list[_Member]) -> float | None:
    mean = sum(leaf.size * leaf.shade for _, leaf in group) / _size(group)
    return mean if math.isfinite(mean) else None


def _shade_range(members: list[_Member]) -> tuple[float, float] | None:
    """Span from zero, so that small differences look small, to the shade that 99% of the area is under."""
    leaves = sorted((leaf.shade, leaf.size) for _, leaf in members if math.isfinite(leaf.shade))
    if not leaves:
        return None
    ends = list(accumulate(size for _, size in leaves))
    low, high = (leaves[bisect_left(ends, share * ends[-1])][0] for share in (0.01, 0.99))
    return 0, max(high, 2 * low) or leaves[-1][0] or 1


def _shared_parts(group: list[_Member], start: int) -> int:
    """Return where the names first differ: a tile with one child is drawn as one tile."""
    first = group[0].parts
    stop = start
    while stop < len(first) and all(parts[stop : stop + 1] == [first[stop]] for parts, _ in group):
        stop += 1
    return stop


def _children(group: list[_Member], position: int) -> list[list[_Member]]:
    """Group the leaves by the part of the name at `position`, the largest first."""
    children: defaultdict[tuple[str, ...], list[_Member]] = defaultdict(list)
    for member in group:
        children[tuple(member.parts[position : position + 1])].append(member)
    return sorted(children.values(), key=_size, reverse=True)
