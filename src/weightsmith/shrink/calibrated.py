"""The calibrated quantiser: steps that make every value cost the model the same, and rounding with feedback.

The step of output `i` and input `j` is `coarseness / sqrt(importance[i] * pivots[j])`. Each value then adds
about `coarseness² / 24` to the KL divergence, which for a given size is the least that the sum can be.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from weightsmith.codecs.blocks import MAX_BLOCK_VALUES, block_layout
from weightsmith.codecs.grid import Grid
from weightsmith.core.dtypes import Array
from weightsmith.core.notches import factor_of, notch_of
from weightsmith.shrink.feedback import Feedback, factorise, round_with_feedback
from weightsmith.shrink.statistics import LayerStatistics, Layout

# Outputs are rounded in this many stages, each making up for the errors of those before it. That has about
# seven eighths of the gain of going one output at a time.
_STAGES = 8
_LEAST_STAGE = 16
_MOST_AT_ONCE = 4 * MAX_BLOCK_VALUES
_SAMPLED_OUTPUTS = 256
_LARGEST_INTEGER = 1 << 20  # float32 counts exactly well beyond this
_LARGEST_WEIGHT = 1e15  # whose square float32 holds


@dataclass(frozen=True)
class Plan:
    """All that rounding a weight needs at any coarseness. Making it is the costly part."""

    layout: Layout
    unit: float  # the step at a coarseness of 1, before the factors of its output and its input
    finest: float  # the least step that keeps the integers in range
    output_notches: Array  # [groups, outputs]
    input_notches: Array  # [inputs]
    feedback: Feedback  # for weights that are measured in steps
    stages: list[Array]  # the outputs that are rounded together
    shares: list[Array]  # for each stage, the share that it takes of each earlier output's error, if any

    def grid(self, coarseness: float) -> Grid:
        step, row_length = max(coarseness * self.unit, self.finest), block_layout(self.layout.shape)[1]
        if not _rows_line_up(self.layout):
            return Grid(row_length, step)
        notches = (self.output_notches.reshape(-1), self.input_notches)
        rows, columns = notches[::-1] if self.layout.transposed else notches
        return Grid(row_length, step, rows=rows, columns=columns)


def can_plan(weight: Array) -> bool:
    """Whether the values are finite and not all zero, with room to be rounded away from zero."""
    with np.errstate(invalid="ignore"):
        largest = float(np.abs(weight).max())
    return 1 / _LARGEST_WEIGHT < largest < min(float(ml_dtypes.finfo(weight.dtype).max) / 4, _LARGEST_WEIGHT)


def plan_rounding(weight: Array, layer: LayerStatistics) -> Plan:
    layout = layer.layout
    matrices = layout.to_matrices(weight).astype(np.float32)
    feedback = factorise(layer.covariance, layer.count)
    importance = layer.importance(matrices)
    stages, shares, left = _staged(layer)

    # A grid has one factor for each input, so what differs between groups goes to their outputs.
    pivots = np.log(feedback.pivots)
    by_input = -(pivots.mean(axis=0) - pivots.mean()) / 2
    by_output = -(np.log(importance * left) + pivots.mean(axis=1, keepdims=True)) / 2
    unit = by_output.mean()
    spread = float(_rows_line_up(layout))
    output_notches, input_notches = (notch_of(np.exp(spread * each)) for each in (by_output - unit, by_input))
    outputs, inputs = factor_of(output_notches), factor_of(input_notches)

    ordered = inputs[feedback.order].astype(np.float32)
    feedback.shares[:] *= ordered / ordered[:, None]
    scales = (np.sqrt(importance) * outputs)[0]  # from steps to the units of the coupling
    done = np.concatenate(stages)
    shares = [
        (share * scales[done[: share.shape[1]]] / scales[stage, None]).astype(np.float32)
        for stage, share in zip(stages, shares, strict=False)
    ]
    finest = float((np.abs(matrices).max(axis=2) / outputs).max() / inputs.min()) / _LARGEST_INTEGER
    return Plan(layout, float(np.exp(unit)), finest, output_notches, input_notches, feedback, stages, shares)


def log_spread(weight: Array, plan: Plan) -> float:
    """The binary logarithm of the weights' typical size, in steps at a coarseness of 1."""
    sampled = np.arange(0, plan.layout.outputs, -(-plan.layout.outputs // _SAMPLED_OUTPUTS))
    sizes = np.abs(in_steps(weight, plan, 1, sampled), dtype=np.float64)
    if not sizes.any():
        return 0
    # The coder knows the scale of each row and column, so it is their geometric means that count.
    by_output, by_input = (np.log2(means[means > 0]).mean() for means in (sizes.mean(2), sizes.mean((0, 1))))
    return float(by_output + by_input - np.log2(sizes.mean()) + np.log2(np.pi / 2) / 2)


def in_steps(weight: Array, plan: Plan, coarseness: float, outputs: Array) -> Array:
    """The weights of some outputs of each group, as multiples of their steps."""
    values: Array = plan.layout.to_matrices(weight)[:, outputs].astype(np.float32)
    steps = plan.grid(coarseness).step * factor_of(plan.output_notches[:, outputs, None])
    values /= steps.astype(np.float32)
    values /= factor_of(plan.input_notches).astype(np.float32)
    return values


def round_weight(weight: Array, plan: Plan, coarseness: float) -> Array:
    """The weight's integers on `plan.grid(coarseness)`, as int32 in its own shape. Zeros stay zero."""
    layout = plan.layout
    integers = np.empty((layout.groups, layout.outputs, layout.inputs), np.int32)
    errors = np.empty((layout.outputs if plan.shares else 0, layout.inputs), np.float32)
    for index, stage in enumerate(plan.stages):
        values = wanted = in_steps(weight, plan, coarseness, stage)
        done = plan.shares[index].shape[1] if plan.shares else 0
        if done:
            wanted = values + plan.shares[index] @ errors[:done]
        integers[:, stage] = rounded = _round(wanted, values != 0, plan.feedback)
        if plan.shares:
            errors[done : done + len(stage)] = (values - rounded)[0]
    return layout.from_matrices(integers)


def _round(wanted: Array, is_free: Array, feedback: Feedback) -> Array:
    if is_free.all():
        return round_with_feedback(wanted, feedback, lambda _, values: np.rint(values))
    by_input = np.ascontiguousarray(is_free.transpose(2, 0, 1))
    return round_with_feedback(wanted, feedback, lambda index, values: np.rint(values) * by_input[index])


def _staged(layer: LayerStatistics) -> tuple[list[Array], list[Array], Array]:
    """The stages, their shares, and the part of each output's importance that later stages cannot undo."""
    layout = layer.layout
    outputs, left = np.arange(layout.outputs), np.ones(layout.outputs)
    count = min(_STAGES, layout.outputs // _LEAST_STAGE)
    if layer.coupling is None or layout.groups > 1 or count < 2:
        pieces = -(-layout.groups * layout.outputs * layout.inputs // _MOST_AT_ONCE)
        return np.array_split(outputs, min(pieces, layout.outputs)), [], left
    # Neighbours are the most alike, as within an attention head, so they go to different stages.
    stages = [outputs[first::count] for first in range(count)]
    order = np.concatenate(stages)
    feedback = factorise(layer.coupling[None, order][..., order], reorder=False)
    shares, start = [], 0
    for stage in stages:
        here = slice(start, start + len(stage))
        within = feedback.shares[0, here, here]
        shares.append(np.linalg.inv(within) @ feedback.shares[0, here, :start])
        left[stage] = feedback.pivots[0, here] @ within**2
        start = here.stop
    return stages, shares, left


def _rows_line_up(layout: Layout) -> bool:
    """Whether the archive's rows are the weight's. They are not if it is a vector or extremely wide."""
    return block_layout(layout.shape)[1] == (layout.outputs if layout.transposed else layout.inputs)
