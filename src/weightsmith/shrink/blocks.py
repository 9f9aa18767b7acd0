"""Rounding to small integers, with a scale for each block of a row. A container only packs the result."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.shrink.block_format import BlockFormat, Codes
from weightsmith.shrink.feedback import USUAL_FLOOR, Feedback, factorise, round_with_feedback, strongest_first
from weightsmith.shrink.scale_search import search_scales
from weightsmith.shrink.stages import Stages
from weightsmith.shrink.statistics import LayerStatistics, Layout

_LEAST_SCALE = 1e-20  # so that the product of two scales is still a normal float32
_SQUARES_AT_ONCE = 1 << 20
# A file in blocks is run on any text, so its inputs get a higher floor than an archive's. This one did best
# by the covariances of prose, for weights that were fitted to a model's own samples.
_FLOOR = 0.4


@dataclass(frozen=True)
class BlockPlan:
    """The order in which a layer is rounded, and what an error costs there."""

    feedback: Feedback
    stages: Stages
    importance: Array  # [groups, outputs]
    row_power: Array  # [groups, outputs]: the mean squared weight

    @staticmethod
    def of(matrices: Array, size: int | None, statistics: LayerStatistics | None) -> "BlockPlan":
        """A step follows the weights' size, so large weights make the costliest errors. They go first."""
        groups, outputs, inputs = matrices.shape
        stages = Stages.apart(Layout((groups * outputs, inputs), groups))
        row_power = np.concatenate(
            [each.mean(axis=2) for _, each in squares_of(matrices)], axis=1, dtype=np.float64
        )
        if statistics is None:
            return BlockPlan(
                Feedback.absent(groups, inputs), stages, 1 / np.where(row_power, row_power, 1), row_power
            )
        importance, order = statistics.importance(matrices), None
        if size:
            strengths = np.einsum("gii->gi", statistics.covariance) * _column_power(matrices, importance)
            order = strongest_first(strengths.sum(axis=0), size)
        if statistics.coupling is not None:
            stages = Stages.of(statistics, (importance * row_power)[0]).weighted(np.sqrt(importance[0]))
        return BlockPlan(
            factorise(statistics.covariance, statistics.count, order, _FLOOR if size else USUAL_FLOOR),
            stages,
            importance,
            row_power,
        )


def squares_of(matrices: Array) -> Iterator[tuple[slice, Array]]:
    """A few rows at a time, since an embedding may take gigabytes in float32."""
    step = max(1, _SQUARES_AT_ONCE // matrices[:, 0].size)
    for start in range(0, matrices.shape[1], step):
        rows = slice(start, start + step)
        yield rows, np.square(matrices[:, rows], dtype=np.float32)


def _column_power(matrices: Array, importance: Array) -> Array:
    """[groups, inputs]: the squared weights of each input, summed by the importance of their outputs."""
    return np.asarray(
        sum(np.einsum("go,goi->gi", importance[:, rows], each) for rows, each in squares_of(matrices))
    )


def round_blocks(
    matrices: Array,
    format: BlockFormat,
    statistics: LayerStatistics | None = None,
    *,
    smoothing: Array | None = None,
    least_scales: Array | None = None,
) -> Codes:
    """Round [groups, outputs, inputs]: each weight alone, or given `statistics`, with error feedback.

    Two options are for formats with a scale for each whole row. `smoothing` multiplies the weights of each
    input first, for a layer whose input will be divided by it, and `least_scales` bounds the scales.
    """
    plan = BlockPlan.of(matrices, format.size, statistics)
    feedback, stages = plan.feedback, plan.stages
    parts: list[Codes] = []

    def round_stage(stage: Array, _: Array, wanted: Array) -> Array:
        if format.size:
            parts.append(search_scales(wanted, format, feedback))
        else:
            least = (
                _LEAST_SCALE
                if least_scales is None
                else np.maximum(least_scales[:, stage, None], _LEAST_SCALE)
            )
            parts.append(_round_rows(wanted, format, feedback, smoothing, least))
        return parts[-1].values()

    stages.round(lambda stage: matrices[:, stage].astype(np.float32, copy=False), round_stage)
    return _joined(parts, stages.outputs)


def _round_rows(
    wanted: Array, format: BlockFormat, feedback: Feedback, smoothing: Array | None, least: Array | float
) -> Codes:
    gains = 1 if smoothing is None else smoothing
    largest = np.abs(wanted * gains).max(axis=2, keepdims=True)
    scales = np.maximum(largest / format.high, least).astype(format.scale_type).astype(np.float32)
    if feedback.shares.size:
        integers = round_with_feedback(wanted, feedback, scales / gains, format.low, format.high)
    else:
        integers = np.clip(np.rint(wanted / (scales / gains)), format.low, format.high)
    return Codes(format, integers.astype(np.int8), scales, smoothing)


def _joined(parts: list[Codes], outputs: list[Array]) -> Codes:
    def joined(field: str) -> Any:
        if (first := getattr(parts[0], field)) is None:
            return None
        whole = np.empty((*first.shape[:-2], sum(map(len, outputs)), first.shape[-1]), first.dtype)
        for part, stage in zip(parts, outputs, strict=True):
            whole[..., stage, :] = getattr(part, field)
        return whole

    return replace(parts[0], **{field: joined(field) for field in ("integers", "scales", "offsets", "units")})
