"""The kinds of chart, as data. Each is bounded in what it draws, however many things it is given."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

_BINS = 30
_HIGHEST = 1e300  # leaves room for the last bar's edge
_MOST_POINTS = 600  # more would overlap
_MOST_KINDS = 8
_MOST_TICKS = 12


@dataclass(frozen=True)
class Axis:
    title: str
    format: str = ""  # in d3's notation
    suffix: str = ""
    log: bool = False


@dataclass(frozen=True)
class Series:
    name: str
    x: list[float]
    y: list[float]
    tips: list[list[str]]  # the lines of each point's tooltip


@dataclass(frozen=True)
class Plot:
    kind: Literal["bars", "points", "lines", "rows"]
    title: str
    x: Axis
    y: Axis
    series: list[Series]
    caption: str = ""
    edges: list[float] = field(default_factory=list)  # of the bars
    ticks: list[tuple[int, str]] = field(default_factory=list)


class Measure(NamedTuple):
    """A figure that each thing has, and how to show it."""

    axis: Axis
    show: Callable[[float], str]


def histogram(title: str, values: Sequence[float], measure: Measure, noun: str = "tensors") -> Plot | None:
    log = measure.axis.log
    kept = np.array([v for v in values if math.isfinite(v) and (v > 0 or not log)], np.float64)
    kept = kept.clip(max=_HIGHEST)
    if len(kept) < 2:
        return None
    scaled = np.log10(kept) if log else kept
    low, high = float(scaled.min()), float(scaled.max())
    if high - low <= 1e-6 * abs(high) + 1 / _HIGHEST:  # all but equal: one bar in the middle
        margin = 0.5 if log else 0.05 * abs(high) + 1e-9
        low, high = low - margin, high + margin
    counts, bounds = np.histogram(scaled, _BINS, (low, high))
    edges: list[float] = (10**bounds if log else bounds).tolist()
    tips = [
        [f"{measure.show(start)} to {measure.show(stop)}", f"{count:,} of {len(kept):,} {noun}"]
        for start, stop, count in zip(edges, edges[1:], counts, strict=False)
    ]
    series = Series(noun, edges[:-1], counts.tolist(), tips)
    caption = _omitted(len(values) - len(kept), "zero or not finite" if log else "not finite")
    return Plot("bars", title, measure.axis, Axis(noun, ",d"), [series], caption, edges)


def side_by_side(title: str, values: Sequence[tuple[str, float]], measure: Measure) -> Plot | None:
    """Return a bar for each of a few things, from zero, with its figure on it."""
    shown = [(name, value) for name, value in values if math.isfinite(value)][:_MOST_KINDS]
    if not shown:
        return None
    tips = [[name, measure.show(value)] for name, value in shown]
    series = Series("", [value for _, value in shown], list(map(float, range(len(shown)))), tips)
    caption = f"The first {len(shown)} of {len(values):,}." if len(shown) < len(values) else ""
    return Plot("rows", title, replace(measure.axis, log=False), Axis(""), [series], caption)


def by_layer(
    title: str, values: Sequence[tuple[str, float]], measure: Measure, is_in_order: bool = False
) -> Plot | None:
    """Plot a point for each name, in the order of the layers' numbers, coloured by its part in its layer."""
    points = [point for point in values if math.isfinite(point[1])]
    if not is_in_order:
        points.sort(key=lambda point: _in_order(point[0]))
    if not points:
        return None
    run = math.ceil(len(points) / _MOST_POINTS)
    shown = [
        max(range(start, min(start + run, len(points))), key=lambda index: points[index][1])
        for start in range(0, len(points), run)
    ]
    kinds = {index: _split(points[index][0])[1] for index in shown}
    repeated = [kind for kind, count in Counter(kinds.values()).most_common() if kind and count > 1]
    common = sorted(repeated, key=lambda kind: kind.endswith("bias"))[:_MOST_KINDS]
    groups: defaultdict[str, list[int]] = defaultdict(list)
    for index, kind in kinds.items():
        groups[kind if kind in common else ""].append(index)
    series = [
        Series(
            kind,
            [*indices],
            [points[index][1] for index in indices],
            [[points[index][0], measure.show(points[index][1])] for index in indices],
        )
        for kind, indices in sorted(groups.items(), key=lambda group: not group[0])
    ]
    thinned = f"Each point is the highest of {run} neighbours. " if run > 1 else ""
    caption = thinned + _omitted(len(values) - len(points), "not finite")
    ticks = _ticks([name for name, _ in points])
    return Plot("points", title, Axis(""), measure.axis, series, caption.strip(), ticks=ticks)


def _in_order(name: str) -> list[str]:
    """Return a sort key by which layer 2 comes before layer 10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _split(name: str) -> tuple[str, str]:
    """Split a name such as `layers.3.experts.7.weight` into `layers.3` and `experts.*.weight`."""
    parts = re.fullmatch(r"(.*?\.\d+)[./](.+)", name)
    return (parts[1], re.sub(r"(?<=\.)\d+(?=[./])", "*", parts[2])) if parts else (name, "")


def _ticks(names: list[str]) -> list[tuple[int, str]]:
    """Return where layers start, spaced so that their labels have room."""
    ticks: list[tuple[int, str]] = []
    previous = None
    for index, name in enumerate(names):
        layer = _split(name)[0]
        if layer != previous and (not ticks or index - ticks[-1][0] >= len(names) / _MOST_TICKS):
            ticks.append((index, layer if len(layer) <= 22 else f"…{layer[-21:]}"))
        previous = layer
    return ticks


def _omitted(count: int, cause: str) -> str:
    return f"Not shown: {count:,} for which it is {cause}." if count else ""
