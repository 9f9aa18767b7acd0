"""Groups of coupled layers, and the choice of which of their channels stay.

A unit is a set of tied ids, which stays or goes as one: a channel of a residual stream, with its place in
every layer that adds to it. It is known by its smallest id.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.onnx.channels.coupling import AxisUse, Coupling, Cut


@dataclass(frozen=True)
class Group:
    """Coupled layers, whose units are parted into `pools`: those in one pool lie in the same layers.

    Narrowing each pool alike narrows each layer alike, as when two layers are joined and added to a third.
    """

    pools: list[Array]
    cuts: list[Cut]
    reason: str | None  # why it must stay whole


@dataclass(frozen=True)
class Grouping:
    groups: list[Group]  # in the order of their first layers
    unit_of: Array  # by id

    def choose(self, scores: Array, share: float) -> Array:
        """Return whether each id stays, given a score for each unit."""
        stays = np.ones(len(self.unit_of), bool)
        for pool in (pool for group in self.groups if not group.reason for pool in group.pools):
            best_first = pool[np.argsort(-scores[pool], kind="stable")]
            stays[best_first[fast_width(len(pool), share) :]] = False
        kept: Array = stays[self.unit_of]
        return kept


def find_groups(coupling: Coupling) -> Grouping:
    unit_of = _components(coupling.size, coupling.ties)
    within_spans = [(span[:-1], span[1:]) for span in coupling.spans]
    group_of = _components(coupling.size, coupling.ties + within_spans)

    spans_of: defaultdict[int, list[int]] = defaultdict(list)
    for index, span in enumerate(coupling.spans):
        for unit in unit_of[span].tolist():
            spans_of[unit].append(index)
    pools: defaultdict[int, dict[tuple[int, ...], list[int]]] = defaultdict(dict)
    for unit, spans in spans_of.items():
        pools[int(group_of[unit])].setdefault(tuple(spans), []).append(unit)

    cuts: defaultdict[int, list[Cut]] = defaultdict(list)
    for cut in coupling.cuts:
        for group in np.unique(group_of[cut.ids]).tolist():
            cuts[group].append(cut)
    reasons: dict[int, str] = {}
    for ids, reason in reversed(coupling.pins):
        reasons |= dict.fromkeys(np.unique(group_of[ids]).tolist(), reason)

    groups = [
        Group([np.array(pool) for pool in pools[group].values()], its_cuts, reasons.get(group))
        for group, its_cuts in cuts.items()
        if any(cut.use is AxisUse.MAKES for cut in its_cuts)
    ]
    return Grouping(groups, unit_of)


def fast_width(width: int, share: float) -> int:
    """Return the width left when about `share` goes, as a multiple that runs fast, and never zero.

    onnxruntime convolves in blocks of 16 channels with AVX-512 and of 8 with AVX2. A narrow layer cannot come
    near the share in such steps, so it takes smaller ones.
    """
    wanted = width * (1 - share)

    def nearest(step: int) -> int:
        return max(1, int(wanted / step + 0.5)) * step

    if share == 0:
        return width
    if nearest(16) < width and abs(nearest(16) - wanted) <= width / 16:
        return nearest(16)
    return min(width, nearest(8 if width >= 24 else 4 if width >= 8 else 1))


def _components(size: int, links: Iterable[tuple[Array, Array]]) -> Array:
    """Return for each id the smallest that is linked to it, by union-find."""
    parents = list(range(size))

    def root(item: int) -> int:
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    for firsts, seconds in links:
        for first, second in zip(firsts.tolist(), seconds.tolist(), strict=True):
            smaller, larger = sorted((root(first), root(second)))
            parents[larger] = smaller
    return np.array([root(item) for item in range(size)], np.intp)
