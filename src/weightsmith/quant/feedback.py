"""Rounding a layer's weights one input at a time, with later inputs making up for each error.

With the Hessian written as `U diag(pivots) Uᵀ`, for `U` unit upper triangular, the output's squared error
is the sum over inputs `j` of `pivots[j] * (errors @ U[:, j])²`. So input `j` aims at its own weight plus the
earlier errors times `U[:j, j]`. This is GPTQ's rule, in a form that needs no inverse.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np

from weightsmith.codecs import _native
from weightsmith.core.dtypes import Array
from weightsmith.quant.statistics import UNSEEN_VECTORS

_LEAST_DAMPING = 0.005
# A Hessian from few samples shows correlations that are not there, in proportion to inputs per sample.
_DAMPING_PER_INPUT = 0.15
# An input that was quiet in this data may not be in other data. A share of the median input's power.
USUAL_FLOOR = 0.02
_SHORTEST_RUN = 32
_PANEL = 96
_WIDEST = 1 << 22


@dataclass(frozen=True)
class Feedback:
    """A Hessian, factorised."""

    order: Array  # [inputs]: the order in which they are rounded
    shares: Array  # [groups, inputs, inputs], in that order: row j has the share of each earlier error
    pivots: Array  # [groups, inputs], in the inputs' own order: the cost of a unit of squared rounding error

    @staticmethod
    def absent(groups: int, inputs: int) -> "Feedback":
        """Return the feedback for inputs of which nothing is known. It passes no error on."""
        return Feedback(np.arange(inputs), np.empty((groups, 0, 0), np.float32), np.ones((groups, inputs)))

    def solve(self, rows: Array) -> Array:
        """Return [outputs, inputs] times the inverse of the one Hessian, by substitution."""
        shares, solved, panels = self.shares[0], rows[:, self.order], _panels(len(self.order))
        inverses = [np.linalg.inv(shares[panel, panel]) for panel in panels]
        for at, inverse in zip(panels[::-1], inverses[::-1], strict=True):
            solved[:, at] = (solved[:, at] - solved[:, at.stop :] @ shares[at.stop :, at]) @ inverse
        solved /= self.pivots[0, self.order]
        for at, inverse in zip(panels, inverses, strict=True):
            solved[:, at] = (solved[:, at] - solved[:, : at.start] @ shares[at, : at.start].T) @ inverse.T
        return solved[:, np.argsort(self.order)]

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle only the lower triangle, as a model's factors wait on disk."""
        panels = [self.shares[:, rows, : rows.stop].copy() for rows in _panels(self.shares.shape[1])]
        return _from_panels, (self.order, self.shares.shape, panels, self.pivots)


def damp(hessian: Array, count: int | None = None) -> Array:
    """Return a positive definite float64 copy of [groups, inputs, inputs], a mean of `count` vectors."""
    damped = np.nan_to_num(hessian.astype(np.float64), copy=False, posinf=0, neginf=0)
    np.einsum("gii->gi", damped)[:] = _damped_power(hessian, count)
    return damped


def strongest_first(strengths: Array, sizes: Collection[int] = (1,)) -> Array:
    """Return an order of the inputs that keeps groups of each size together. A last, short group stays last.

    Each size must divide the larger ones. Within the smallest, the inputs keep their own order.
    """
    keys = []
    for size in sorted(sizes):
        groups = np.arange(len(strengths)) // size
        totals = np.bincount(groups, strengths)
        totals[len(strengths) // size :] = -1
        keys += [groups, -totals[groups]]
    return np.lexsort(keys)


def factorise(
    hessian: Array, count: int | None = None, order: Array | None = None, floor: float = USUAL_FLOOR
) -> Feedback:
    """Damp and factorise [groups, inputs, inputs]. By default, the strongest inputs are rounded first."""
    power = _damped_power(hessian, count, floor)
    order = strongest_first(power.sum(axis=0)) if order is None else order
    deviations = np.sqrt(power[:, order]).astype(np.float32)
    # As a correlation, the matrix is tame enough for float32. It turns into the shares in place.
    shares = np.empty(hessian.shape, np.float32)
    for rows in _panels(len(order)):
        shares[:, rows] = hessian.take(order[rows], axis=1).take(order, axis=2)
    with np.errstate(all="ignore"):
        shares /= deviations[:, None, :]
        shares /= deviations[:, :, None]
        np.einsum("gii->gi", shares)[:] = 1
        if not _factorise_in_place(shares):  # not a Hessian at all, so only its diagonal is trusted
            shares[:] = np.eye(len(order), dtype=np.float32)
    shares *= deviations[:, None, :]
    roots = np.einsum("gii->gi", shares).copy()
    shares /= roots[:, :, None]
    pivots = np.empty_like(power)
    pivots[:, order] = np.square(roots, dtype=np.float64) / _inflation(len(order), count)
    return Feedback(order, shares, pivots)


def round_with_feedback(
    matrices: Array, feedback: Feedback, steps: Array, low: int = -_WIDEST, high: int = _WIDEST
) -> Array:
    """Round [groups, outputs, inputs] to multiples of `steps` from `low` to `high`, as float32.

    A step of zero holds its weight at zero. That is made up for, and so is clipping.
    """
    in_order = _by_input(np.broadcast_to(steps, matrices.shape), feedback.order)

    def round_run(targets: Array, errors: Array, start: int, stop: int) -> None:
        _native.round_inputs(targets, errors, in_order, feedback.shares, start, stop, low, high)

    return in_turn(matrices, feedback, round_run, _SHORTEST_RUN)


def in_turn(
    matrices: Array, feedback: Feedback, round_run: Callable[[Array, Array, int, int], None], length: int
) -> Array:
    """Call `round_run` for each run of `length` inputs, once their targets make up for all the earlier runs.

    It is given targets and weights as [groups, inputs, outputs], in the feedback's order. It turns the run's
    targets into what is to be returned, and its weights into their errors.
    """
    errors = _by_input(matrices, feedback.order)
    targets, shares = errors.copy(), feedback.shares
    for start, stop, reach in _runs(len(feedback.order), length):
        round_run(targets, errors, start, stop)
        if shares.size:
            ahead, behind = slice(stop, stop + reach), slice(stop - reach, stop)
            targets[:, ahead] += shares[:, ahead, behind] @ errors[:, behind]
    return targets[:, np.argsort(feedback.order)].mT


def _runs(inputs: int, length: int) -> Iterator[tuple[int, int, int]]:
    """Yield each run's start and stop, and how many inputs then pass their errors on to as many more.

    That follows the lowest set bit of its number, as in a binary counter. So every pair of runs meets once,
    and nearly all the work is in large matrix products.
    """
    for number, start in enumerate(range(0, inputs, length), 1):
        stop = min(start + length, inputs)
        yield start, stop, (number & -number) * length * (stop < inputs)


def _by_input(matrices: Array, order: Array) -> Array:
    return np.ascontiguousarray(matrices.mT[:, order], np.float32)


def _factorise_in_place(matrices: Array) -> bool:
    """Turn each into the lower triangular L for which it is `Lᵀ L`, if there is one.

    NumPy's own Cholesky works in float64, on two more copies, and from the other end.
    """
    for rows in reversed(_panels(matrices.shape[1])):
        start, stop = rows.start, rows.stop
        panel = matrices[:, rows, :stop] - matrices[:, stop:, rows].mT @ matrices[:, stop:, :stop]
        if not np.isfinite(panel).all():
            return False
        try:
            upper = np.linalg.cholesky(panel[:, :, start:][:, ::-1, ::-1])[:, ::-1, ::-1]
        except np.linalg.LinAlgError:
            return False
        matrices[:, rows, :start] = np.linalg.inv(upper) @ panel[:, :, :start]
        matrices[:, rows, rows], matrices[:, rows, stop:] = upper.mT, 0
    return True


def _from_panels(order: Array, shape: tuple[int, ...], panels: list[Array], pivots: Array) -> Feedback:
    shares = np.zeros(shape, np.float32)
    for rows in reversed(_panels(shape[1])):
        shares[:, rows, : rows.stop] = panels.pop()
    return Feedback(order, shares, pivots)


def _panels(size: int) -> list[slice]:
    return [slice(start, min(start + _PANEL, size)) for start in range(0, size, _PANEL)]


def _damped_power(hessian: Array, count: int | None, floor: float = USUAL_FLOOR) -> Array:
    power = np.nan_to_num(np.einsum("gii->gi", hessian).astype(np.float64), posinf=0, neginf=0)
    live = power[power > 0]
    least = (floor + (UNSEEN_VECTORS / count if count else 0)) * np.median(live) if live.size else 1
    damped: Array = (np.maximum(power, 0) + least) * _inflation(power.shape[1], count)
    return damped


def _inflation(inputs: int, count: int | None) -> float:
    return 1 + _LEAST_DAMPING + (_DAMPING_PER_INPUT * inputs / count if count else 0)
