"""The inputs of a stack of matrices, such as experts, each of which meets only some of the vectors.

One that sees fewer vectors than it has inputs makes up the difference from the mean of them all. And since a
token's vector goes to several experts, the vectors themselves are often far smaller than the Hessians.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np

from weightsmith.core.dtypes import DTYPES, Array
from weightsmith.quant.statistics import CAPPED_TOGETHER, RARE, LayerStatistics, Layout, Moments, capped

VECTOR_TYPE, ROUTE_TYPE = DTYPES["bfloat16"], DTYPES["uint16"]
_UNSEEN_TOKENS = 16  # that every expert is taken to get on other data


@dataclass(frozen=True, kw_only=True)
class PooledStatistics(LayerStatistics):
    """A stack's statistics as they are stored, with one Hessian and mean for all its groups."""

    vectors: Array  # [count, inputs]
    routes: Array  # [groups, count]: how often each group met each vector

    def of_rows(self, group: int, rows: Array) -> "PooledStatistics":
        return replace(self, **vars(super().of_rows(group, rows)), routes=self.routes[group, None])

    def apart(self) -> LayerStatistics:
        sums = (_sums_of(self.vectors, each) for each in self.routes)
        hessian, mean = _borrowing(sums, self.layout.groups, (self.hessian, self.mean))
        return LayerStatistics(self.layout, hessian, mean, self.count, self.sensitivity)


class StackSums:
    """Keeps the distinct vectors, until the groups' Hessians would be the smaller thing to store.

    `library` is NumPy or torch, and `rare` is as for `capped`.
    """

    def __init__(self, layout: Layout, library: ModuleType = np, rare: float = RARE) -> None:
        self._layout, self._library, self._rare = layout, library, rare
        self.seen = np.zeros(layout.groups, np.int64)
        self._pending: list[tuple[Any, Array]] = []
        self._numbers: dict[bytes, int] = {}  # of the distinct vectors
        self._meetings: list[tuple[Array, Array]] = []  # such numbers, and the groups that they met
        self._moments = defaultdict[int, Moments](lambda: Moments(1, layout.inputs, library))

    @staticmethod
    def sizes(layout: Layout, vectors: int) -> tuple[int, int]:
        """Return the bytes that so many distinct vectors take in memory, and in a statistics file."""
        triangle, kept = layout.inputs**2, 2 * vectors * (layout.inputs + layout.groups)
        if vectors <= _most_vectors(layout):
            return kept, kept + triangle
        return 4 * layout.groups * triangle, layout.groups * triangle

    def add(self, vectors: Any, met: Array) -> None:
        """Take in float32 [count, inputs], and for each a row of the groups that it met."""
        self.seen += np.bincount(met.reshape(-1), minlength=len(self.seen))
        self._pending.append((vectors, met))
        if sum(len(each) for each, _ in self._pending) >= CAPPED_TOGETHER:
            self._flush()

    def statistics(self) -> LayerStatistics:
        """Return them, with no sensitivity. Nothing may be added afterwards."""
        self._flush()
        layout, count = self._layout, max(1, int(self.seen.mean()))
        if self._numbers:
            vectors, routes = self._kept()
            totals = routes.sum(axis=0, dtype=np.int64)  # mostly the number of experts for a token
            pooled = _sums_of(vectors, np.maximum(totals // int(np.median(totals)), 1)).averages()
            return PooledStatistics(layout, *pooled, count, vectors=vectors, routes=routes)
        if layout.groups == 1:
            return LayerStatistics(layout, *self._moments[0].averages(), count)
        sums = (self._moments.pop(group, Moments(1, layout.inputs)) for group in range(layout.groups))
        return LayerStatistics(layout, *_borrowing(sums, layout.groups), count)

    def _flush(self) -> None:
        if not self._pending:
            return
        (parts, mets), xp = zip(*self._pending, strict=True), self._library
        vectors, met = capped(xp.concat(parts)[None], xp, self._rare)[0], np.concatenate(mets)
        self._pending = []
        if not self._moments and len(self._numbers) + len(vectors) <= _most_vectors(self._layout):
            rows = np.asarray(xp.asarray(vectors, device="cpu")).astype(VECTOR_TYPE)
            numbers = [self._numbers.setdefault(row.tobytes(), len(self._numbers)) for row in rows]
            self._meetings.append((np.array(numbers), met))
            return
        if self._numbers:
            kept, routes = self._kept()
            for group, counts in enumerate(routes):
                own = kept.repeat(counts, axis=0).astype(np.float32)
                self._moments[group].add(xp.asarray(own[None], device=vectors.device))
        for group in np.unique(met).tolist():
            self._moments[group].add(vectors[None, (met == group).any(axis=1)])

    def _kept(self) -> tuple[Array, Array]:
        """Give up the distinct vectors, with their routes."""
        vectors = np.frombuffer(b"".join(self._numbers), VECTOR_TYPE).reshape(len(self._numbers), -1)
        routes = np.zeros((self._layout.groups, len(vectors)), np.int64)
        for numbers, met in self._meetings:
            np.add.at(routes, (met, numbers[:, None]), 1)
        self._numbers, self._meetings = {}, []
        return vectors, routes.clip(max=np.iinfo(ROUTE_TYPE).max).astype(ROUTE_TYPE)


def with_unseen(sensitivity: Array, vectors: int) -> Array:
    """Return [groups, outputs], summed over so many vectors, allowing for more than a rare expert met."""
    allowed: Array = sensitivity + _UNSEEN_TOKENS * sensitivity.sum(axis=0) / vectors
    return allowed.astype(np.float32)


def _most_vectors(layout: Layout) -> int:
    return (layout.groups - 1) * layout.inputs**2 // (2 * (layout.inputs + layout.groups))


def _sums_of(vectors: Array, counts: Array) -> Moments:
    sums, met = Moments(1, vectors.shape[1]), np.arange(len(vectors)).repeat(counts)
    for some in np.array_split(met, 1 + len(met) // 2048):
        sums.add(vectors[None, some].astype(np.float32))
    return sums


def _borrowing(
    sums: Iterable[Moments], groups: int, pooled: tuple[Array, Array] | None = None
) -> tuple[Array, Array]:
    """Return each group's Hessian and mean. By default they borrow from each other's."""
    seen, stacks = np.zeros(groups, np.float32), list[Array]()
    for group, own in enumerate(sums):
        averages, seen[group] = own.averages(), own.count
        stacks = stacks or [np.empty((groups, *each.shape[1:]), np.float32) for each in averages]
        stacks[0][group], stacks[1][group] = (each[0] for each in averages)
    borrowed = np.maximum(1 - seen / stacks[1].shape[1], 0)
    for number, stack in enumerate(stacks):
        average = pooled[number][0] if pooled else np.tensordot(seen / seen.sum(), stack, 1)
        for each, share in zip(stack, borrowed, strict=True):
            each += share * (average - each)
    return stacks[0], stacks[1]
