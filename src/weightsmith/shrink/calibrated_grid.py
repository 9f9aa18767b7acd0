"""The calibrated quantiser: steps that make every value cost the model the same, and rounding with feedback.

The step of output `i` and input `j` is `coarseness / sqrt(importance[i] * pivots[j])`. Each value then adds
about `coarseness² / 24` to the KL divergence, which for a given size is the least that the sum can be.
"""

from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np

from weightsmith.codecs.blocks import MAX_BLOCK_VALUES, block_layout
from weightsmith.codecs.grid import Grid
from weightsmith.core.dtypes import Array, as_float32
from weightsmith.core.log_scales import factor_of, log_scale_of
from weightsmith.quant.feedback import Feedback, factorise, round_with_feedback
from weightsmith.quant.stages import Stages
from weightsmith.quant.statistics import LayerStatistics, Layout

_SAMPLED_OUTPUTS = 256
_LARGEST_INTEGER = 1 << 20  # float32 counts exactly well beyond this
_LARGEST_WEIGHT = 1e15  # whose square float32 holds


@dataclass(frozen=True)
class GridPlan:
    """All that rounding a weight needs at any coarseness. Making it is the costly part."""

    layout: Layout
    unit: float  # the step at a coarseness of 1, before the factors of its output and its input
    finest: float  # the least step that keeps the integers in range
    output_log_scales: Array  # [groups, outputs]
    input_log_scales: Array  # [inputs]
    feedback: Feedback  # for weights that are measured in steps
    stages: Stages  # likewise

    def grid(self, coarseness: float) -> Grid:
        step, row_length = max(coarseness * self.unit, self.finest), block_layout(self.layout.shape)[1]
        if not _rows_line_up(self.layout):
            return Grid(row_length, step)
        log_scales = (self.output_log_scales.reshape(-1), self.input_log_scales)
        rows, columns = log_scales[::-1] if self.layout.transposed else log_scales
        return Grid(row_length, step, rows=rows, columns=columns)


def can_plan(weight: Array) -> bool:
    """Say whether the values are finite and not all zero, with room to be rounded away from zero."""
    with np.errstate(invalid="ignore"):
        largest = float(_peaks(weight.reshape(1, len(weight), -1)).max())
    return 1 / _LARGEST_WEIGHT < largest < min(float(ml_dtypes.finfo(weight.dtype).max) / 4, _LARGEST_WEIGHT)


def plan_rounding(weight: Array, layer: LayerStatistics) -> GridPlan:
    layout = layer.layout
    matrices = layout.to_matrices(weight)
    feedback = factorise(layer.hessian, layer.count)
    importance = layer.importance(matrices)
    stages = Stages.of(layer)

    # A grid has one factor for each input, so what differs between groups goes to their outputs.
    pivots = np.log(feedback.pivots)
    by_input = -(pivots.mean(axis=0) - pivots.mean()) / 2
    by_output = -(np.log(importance * stages.left) + pivots.mean(axis=1, keepdims=True)) / 2
    unit = by_output.mean()
    spread = float(_rows_line_up(layout))
    output_log_scales, input_log_scales = (
        log_scale_of(np.exp(spread * each)) for each in (by_output - unit, by_input)
    )
    outputs, inputs = factor_of(output_log_scales), factor_of(input_log_scales)

    ordered = inputs[feedback.order].astype(np.float32)
    feedback.shares[:] *= ordered / ordered[:, None]
    stages = stages.weighted((np.sqrt(importance) * outputs)[0])
    finest = float((_peaks(matrices) / outputs).max() / inputs.min()) / _LARGEST_INTEGER
    return GridPlan(
        layout, float(np.exp(unit)), finest, output_log_scales, input_log_scales, feedback, stages
    )


def log_spread(weight: Array, plan: GridPlan) -> float:
    """Return the binary logarithm of the weights' typical size, in steps at a coarseness of 1."""
    sampled = np.arange(0, plan.layout.outputs, -(-plan.layout.outputs // _SAMPLED_OUTPUTS))
    sizes = np.abs(in_steps(weight, plan, 1, sampled), dtype=np.float64)
    if not sizes.any():
        return 0
    # The coder knows the scale of each row and column, so it is their geometric means that count.
    by_output, by_input = (np.log2(means[means > 0]).mean() for means in (sizes.mean(2), sizes.mean((0, 1))))
    return float(by_output + by_input - np.log2(sizes.mean()) + np.log2(np.pi / 2) / 2)


def in_steps(weight: Array, plan: GridPlan, coarseness: float, outputs: Array) -> Array:
    """Return the weights of some outputs of each group, as multiples of their steps."""
    values: Array = plan.layout.to_matrices(weight)[:, outputs].astype(np.float32)
    steps = plan.grid(coarseness).step * factor_of(plan.output_log_scales[:, outputs, None])
    values /= steps.astype(np.float32)
    values /= factor_of(plan.input_log_scales).astype(np.float32)
    return values


def round_weight(weight: Array, plan: GridPlan, coarseness: float) -> Array:
    """Return the weight's int32 values on `plan.grid(coarseness)`, in its shape. Zeros stay zero."""
    layout = plan.layout
    integers = np.empty((layout.groups, layout.outputs, layout.inputs), np.int32)

    def round_stage(stage: Array, weights: Array, wanted: Array) -> Array:
        integers[:, stage] = rounded = round_with_feedback(wanted, plan.feedback, steps=weights != 0)
        return rounded

    plan.stages.round(partial(in_steps, weight, plan, coarseness), round_stage)
    return layout.from_matrices(integers)


def _peaks(matrices: Array) -> Array:
    """Return the largest magnitude of each output's weights, without a copy of them all."""
    parts = np.array_split(matrices, min(matrices.shape[1], -(-matrices.size // MAX_BLOCK_VALUES)), axis=1)
    return np.concatenate(
        [np.abs(part if part.itemsize > 2 else as_float32(part)).max(axis=2) for part in parts], axis=1
    )


def _rows_line_up(layout: Layout) -> bool:
    """Say whether the archive's rows are the weight's, as they are unless it is a vector or very wide."""
    if layout.transposed and (
        layout.stacked or layout.groups > 1
    ):  # each group would need its own factors for the columns
        return False
    return block_layout(layout.shape)[1] == (layout.outputs if layout.transposed else layout.inputs)
