"""Rounding a layer to a scheme: GPTQ over its inputs, and the same over its outputs, in stages."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.parallel import matrix_map
from weightsmith.quant.feedback import USUAL_FLOOR, Feedback, factorise, strongest_first
from weightsmith.quant.schemes.scheme import Quantized, Scheme
from weightsmith.quant.stages import Stages
from weightsmith.quant.statistics import LayerStatistics, Layout

_SQUARES_AT_ONCE = 1 << 20
# Outputs are rounded in bands, side by side. Each band reads the whole factor, and so must not be too thin.
_FEWEST_IN_BAND, _BAND_WEIGHTS = 128, 1 << 19
# A model in groups is run on any text, so its inputs get a higher floor than an archive's. This one did best
# by the Hessians of prose, for weights that were fitted to a model's own samples.
_FLOOR = 0.4


@dataclass(frozen=True)
class RoundingPlan:
    """The order in which a layer is rounded, and its factorised Hessian. One plan serves several schemes."""

    feedback: Feedback
    stages: Stages
    importance: Array  # [matrices, outputs]
    row_power: Array  # [matrices, outputs]: the mean squared weight

    @staticmethod
    def of(
        weights: Array, schemes: Collection[Scheme], statistics: LayerStatistics | Array | None
    ) -> "RoundingPlan":
        """Plan for [matrices, outputs, inputs]. Given only the inputs' power, or None, there is no feedback.

        A step follows the weights' size, so large weights make the costliest errors. They go first.
        """
        matrices, outputs, inputs = weights.shape
        stages = Stages.apart(Layout((matrices * outputs, inputs), matrices))
        row_power = np.concatenate([each.mean(axis=2) for _, each in _squares(weights)], 1, dtype=np.float64)
        if not isinstance(statistics, LayerStatistics):
            feedback, relative = Feedback.absent(matrices, inputs), 1 / np.where(row_power, row_power, 1)
            if statistics is not None and statistics.any():
                feedback = replace(feedback, pivots=feedback.pivots * _relative_costs(statistics))
            return RoundingPlan(feedback, stages, relative, row_power)
        importance, order = statistics.importance(weights), None
        if sizes := {scheme.group_size for scheme in schemes if scheme.group_size}:
            power = sum(
                np.einsum("go,goi->gi", importance[:, rows], each) for rows, each in _squares(weights)
            )
            strengths = (np.einsum("gii->gi", statistics.hessian) * power).sum(axis=0)
            order = strongest_first(strengths, {max(scheme.together for scheme in schemes), *sizes})
        if statistics.coupling is not None:
            stages = Stages.of(statistics, (importance * row_power)[0]).weighted(np.sqrt(importance[0]))
        feedback = factorise(statistics.hessian, statistics.count, order, _FLOOR if sizes else USUAL_FLOOR)
        return RoundingPlan(feedback, stages, importance, row_power)

    def round(self, weights: Array, scheme: Scheme, threads: int = 1) -> Quantized:
        """Round the weights to one of the schemes that the plan was made for, alike with any `threads`."""

        def in_bands(targets: Array) -> Quantized:
            def round_band(rows: Array) -> Quantized:
                return scheme.round(targets[:, rows].astype(np.float32, copy=False), self.feedback)

            outputs = targets.shape[1]
            count = max(1, min(outputs // _FEWEST_IN_BAND, targets.size // _BAND_WEIGHTS))
            bands = np.array_split(np.arange(outputs), count)
            parts = map(round_band, bands) if threads == 1 else matrix_map(round_band, bands, threads, 0)
            return Quantized.joined(parts, bands)

        return (
            self.round_by(weights, lambda _, each: in_bands(each))
            if self.stages.shares
            else in_bands(weights)
        )

    def round_by(
        self, weights: Array, rounder: Callable[[Array, Array], Quantized], gains: Array | float = 1
    ) -> Quantized:
        """Round with a function of each stage's outputs and targets, whose result is those times `gains`."""
        parts: list[Quantized] = []

        def round_stage(outputs: Array, _: Array, targets: Array) -> Array:
            parts.append(rounder(outputs, targets))
            return parts[-1].values() / gains

        self.stages.round(lambda outputs: weights[:, outputs].astype(np.float32, copy=False), round_stage)
        return Quantized.joined(parts, self.stages.outputs)


def _relative_costs(power: Array) -> Array:
    """Return what each input's errors cost, around 1. A massive activation counts for a fifth at most."""
    ratios = power.astype(np.float64) / np.median(power[power > 0])
    costs: Array = np.minimum(ratios, len(power) / 4) + _FLOOR
    costs /= costs.mean()
    return costs


def _squares(weights: Array) -> Iterator[tuple[slice, Array]]:
    """Yield the squares of a few rows at a time, since an embedding may take gigabytes in float32."""
    step = max(1, _SQUARES_AT_ONCE // weights[:, 0].size)
    for start in range(0, weights.shape[1], step):
        rows = slice(start, start + step)
        yield rows, np.square(weights[:, rows], dtype=np.float32)
