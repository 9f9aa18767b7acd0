"""A small summary of a layer, from which its block format is chosen before rounding."""

from dataclasses import dataclass, replace

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.shrink.block_format import BlockFormat
from weightsmith.shrink.blocks import BlockPlan
from weightsmith.shrink.feedback import Feedback
from weightsmith.shrink.scale_search import search_scales
from weightsmith.shrink.statistics import LayerStatistics

_SAMPLED_WEIGHTS, _FEWEST_ROWS = 1 << 15, 8
_USUAL_BLOCK = 32


@dataclass(frozen=True)
class Profile:
    pivots: Array  # [inputs]
    sample: Array  # [rows, inputs], each drawn by its share of the harm
    shares: Array  # [rows]: the cost of each one's errors, times the number of rows that it stands for

    @staticmethod
    def of(matrix: Array, statistics: LayerStatistics | None, weight: float = 1.0) -> "Profile":
        """With no statistics, a row's error counts relative to its size, times `weight`."""
        plan = BlockPlan.of(matrix[None], _USUAL_BLOCK, statistics)
        costs = plan.importance * plan.stages.left * (1 if statistics else weight)
        harms = np.cumsum(costs * plan.row_power)
        count = max(_FEWEST_ROWS, _SAMPLED_WEIGHTS // matrix.shape[1])
        rows = np.searchsorted(harms, (np.arange(count) + 0.5) / count * harms[-1])
        shares = harms[-1] / count / np.where(plan.row_power[0, rows], plan.row_power[0, rows], 1)
        return Profile(plan.feedback.pivots[0], matrix[rows], shares)

    def harm(self, format: BlockFormat) -> float:
        """The loss that is expected of rounding the layer."""
        sample = self.sample[None].astype(np.float32)
        alone = replace(Feedback.absent(1, len(self.pivots)), pivots=self.pivots[None])
        errors = (search_scales(sample, format, alone).values() - sample)[0]
        return float(self.shares @ (np.square(errors) @ self.pivots)) / 2
