"""What a lossy archive aims at: a fixed-point scale, a size, or a budget. A lossless one has no target."""

import math
from dataclasses import dataclass
from typing import TypeAlias

from weightsmith.codecs.blocks import block_layout
from weightsmith.codecs.grid import GRID_TYPES, Grid
from weightsmith.codecs.gridded import RoundedTensor
from weightsmith.core.errors import UsageError
from weightsmith.core.tensor import Tensor, map_values
from weightsmith.evaluation.budget import Budget
from weightsmith.shrink.fixed_point import check_scale, quantize_values
from weightsmith.steps.evaluate import EvaluationData, require_data
from weightsmith.storage.locations import Location


@dataclass(frozen=True)
class Scale:
    scale: float

    def rounded(self, tensor: Tensor) -> Tensor:
        """Round the tensor as `quantize` would."""
        if tensor.dtype in GRID_TYPES:
            return RoundedTensor(tensor, Grid(block_layout(tensor.shape)[1], divisor=self.scale))
        return map_values(tensor, lambda values: quantize_values(values, self.scale))  # coded as bytes


@dataclass(frozen=True)
class Size:
    bits: float
    calibration: Location | None


@dataclass(frozen=True)
class Quality:
    budget: Budget
    evaluation: EvaluationData
    calibration: Location | None


PackTarget: TypeAlias = Scale | Size | Quality


def target_of(
    bits: float | None,
    scale: float | None,
    budget: str | None,
    calibration: Location | None,
    evaluation: EvaluationData | None,
) -> PackTarget | None:
    if bits is not None and scale is not None:
        raise UsageError("Give --bits or --scale, not both: each sets the steps.")
    if budget is not None and (bits is not None or scale is not None):
        raise UsageError("--budget finds the steps itself, so it takes neither --bits nor --scale.")
    if budget is not None:
        return Quality(Budget.parse(budget), require_data(evaluation), calibration)
    if evaluation:
        raise UsageError("--inputs and --text measure a --budget. To round by them, run `calibrate` first.")
    if bits is not None:
        if not 0 < bits < math.inf:
            raise UsageError(f"--bits must be a positive number such as 4.5, not {bits}.")
        return Size(bits, calibration)
    if calibration is not None:
        raise UsageError("--calibration guides the choice of steps, so it needs --bits or --budget.")
    return None if scale is None else Scale(check_scale(scale))
