"""Estimating the loss that each scheme would add to a matrix, from a few of its rows."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.quant.feedback import Feedback
from weightsmith.quant.round import RoundingPlan
from weightsmith.quant.schemes.scheme import Scheme

_SAMPLED_WEIGHTS, _FEWEST_ROWS = 1 << 15, 8


def estimate_losses(matrix: Array, plan: RoundingPlan, schemes: Iterable[Scheme]) -> list[float]:
    """Return the KL divergence that rounding [outputs, inputs] to each scheme is expected to add.

    Rows are drawn by their share of the loss, and rounded with no feedback: the pivots say what is left of an
    error after that.
    """
    power, pivots = plan.row_power[0], plan.feedback.pivots
    totals = np.cumsum(plan.importance[0] * plan.stages.left * power)
    count = max(_FEWEST_ROWS, _SAMPLED_WEIGHTS // matrix.shape[1])
    rows = np.searchsorted(totals, (np.arange(count) + 0.5) / count * totals[-1])
    costs = totals[-1] / count / np.where(power[rows], power[rows], 1)
    sample = matrix[None, rows].astype(np.float32)
    alone = replace(Feedback.absent(*pivots.shape), pivots=pivots)
    errors = ((scheme.round(sample, alone).values() - sample)[0] for scheme in schemes)
    return [float(costs @ (np.square(each) @ pivots[0])) / 2 for each in errors]
