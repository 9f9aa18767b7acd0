"""Rounding a layer's weights one input at a time, with later inputs making up for each error.

With the covariance written as `U diag(pivots) Uᵀ`, for `U` unit upper triangular, the output's squared error
is the sum over inputs `j` of `pivots[j] * (errors @ U[:, j])²`. So input `j` aims at its own weight plus the
earlier errors times `U[:j, j]`. This is GPTQ's rule, in a form that needs no inverse.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.shrink.statistics import UNSEEN_VECTORS

# Takes an input's index and the values wanted for it, as [groups, outputs]. Returns the values that it gets.
Rounder: TypeAlias = Callable[[int, Array], Array]

_LEAST_DAMPING = 0.005
# A covariance from few samples shows correlations that are not there, in proportion to inputs per sample.
_DAMPING_PER_INPUT = 0.15
# An input that was quiet in this data may not be in other data. A share of the median input's power.
_FLOOR = 0.02
_SMALLEST_BLOCK = 16


@dataclass(frozen=True)
class Feedback:
    """A covariance, factorised."""

    order: Array  # [inputs]: the order in which they are rounded
    shares: Array  # [groups, inputs, inputs], in that order: row j has the share of each earlier error
    pivots: Array  # [groups, inputs], in the inputs' own order: the cost of a unit of squared rounding error


def damp(covariance: Array, count: int | None = None) -> Array:
    """A positive definite float64 copy of [groups, inputs, inputs], an average over `count` vectors."""
    damped = np.nan_to_num(covariance.astype(np.float64), copy=False, posinf=0, neginf=0)
    diagonal = np.einsum("gii->gi", damped)
    live = diagonal[diagonal > 0]
    floor = (_FLOOR + (UNSEEN_VECTORS / count if count else 0)) * np.median(live) if live.size else 1
    diagonal[:] = (np.maximum(diagonal, 0) + floor) * _inflation(diagonal.shape[1], count)
    return damped


def factorise(covariance: Array, count: int | None = None, *, reorder: bool = True) -> Feedback:
    """Damp and factorise [groups, inputs, inputs]. With `reorder`, the strongest inputs are rounded first."""
    power = np.einsum("gii->i", covariance)
    order = np.argsort(-power, kind="stable") if reorder else np.arange(len(power))
    backwards = order[::-1]
    damped = damp(covariance.take(backwards, axis=1).take(backwards, axis=2), count)
    try:
        lower = np.linalg.cholesky(damped)
    except np.linalg.LinAlgError:  # not a covariance at all, so only its diagonal is trusted
        lower = np.sqrt(damped * np.eye(len(order)))
    roots = np.einsum("gii->gi", lower).copy()
    lower /= roots[:, None, :]
    pivots = np.empty_like(roots)
    pivots[:, backwards] = roots**2 / _inflation(len(order), count)
    return Feedback(order, np.ascontiguousarray(lower[:, ::-1, ::-1].transpose(0, 2, 1), np.float32), pivots)


def round_with_feedback(matrices: Array, feedback: Feedback, rounder: Rounder) -> Array:
    """[groups, outputs, inputs] as `rounder` rounds them, in float32. It is called once for each input.

    It may clip, or return zero for a weight that is pruned: whatever it does is made up for.
    """
    weights = matrices.transpose(0, 2, 1)[:, feedback.order].astype(np.float32, order="C")
    targets = weights.copy()  # each turns into the rounded values when its turn comes
    errors = weights  # and each of these into the error
    shares, order = feedback.shares, feedback.order.tolist()

    def settle(start: int, stop: int) -> None:
        # Halving leaves nearly all the work to large matrix products.
        if stop - start > _SMALLEST_BLOCK:
            middle = (start + stop) // 2
            settle(start, middle)
            targets[:, middle:stop] += shares[:, middle:stop, start:middle] @ errors[:, start:middle]
            settle(middle, stop)
            return
        for j in range(start, stop):
            wanted = targets[:, j] + (shares[:, j : j + 1, start:j] @ errors[:, start:j])[:, 0]
            targets[:, j] = rounded = rounder(order[j], wanted)
            errors[:, j] -= rounded

    settle(0, len(order))
    return targets[:, np.argsort(feedback.order)].transpose(0, 2, 1)


def _inflation(inputs: int, count: int | None) -> float:
    return 1 + _LEAST_DAMPING + (_DAMPING_PER_INPUT * inputs / count if count else 0)
