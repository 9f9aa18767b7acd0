"""The forms that a layer can take, and the rounding of its weights to each."""

from dataclasses import dataclass
from enum import Enum

import ml_dtypes
import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.shrink.feedback import Feedback, factorise, round_with_feedback
from weightsmith.shrink.statistics import LayerStatistics

BLOCK = 32
# Without VNNI, x86 adds two products of a uint8 and an int8 in 16 bits. 2 x 255 x 64 just fits.
UNSATURATED = 64

_LEAST_SCALE = 1e-20  # so that the product of two scales is still a normal float32
_STRETCHES = (1.0, 0.92, 0.96, 1.05, 1.1, 1.17)  # of a block's grid; above 1, its largest value is clipped
_ROWS_AT_ONCE = 256


class Form(Enum):
    """How a layer is stored and run. The value is what a report calls it."""

    INT4 = "int4"
    INT8_BLOCKS = "int8 blocks"
    INT8 = "int8"
    INT8_WEIGHTS = "int8 weights"
    FLOAT = "float"

    @property
    def bits(self) -> int:
        return {Form.INT4: 4, Form.FLOAT: 32}.get(self, 8)

    @property
    def in_blocks(self) -> bool:
        return self in (Form.INT4, Form.INT8_BLOCKS)


@dataclass(frozen=True)
class Codes:
    """Signed integers, and the steps that they count."""

    integers: Array  # int8 [groups, outputs, inputs]
    scales: Array  # float32 [groups, outputs, runs], for runs of inputs: the whole row, or else a block
    smoothing: Array | None = None  # [groups, 1, inputs]: what the weights were multiplied by beforehand

    def values(self) -> Array:
        """The weights that these stand for."""
        run = BLOCK if self.scales.shape[2] > 1 else 1
        values: Array = self.integers * np.repeat(self.scales, run, axis=2)[..., : self.integers.shape[2]]
        return values if self.smoothing is None else values / self.smoothing


def round_rows(
    matrices: Array,
    most: int,
    statistics: LayerStatistics | None,
    smoothing: Array | None = None,
    least_scales: Array | float = 0.0,
) -> Codes:
    """Round to -most..most, with one scale for each output. Each scale is positive."""
    smoothed = matrices if smoothing is None else matrices * smoothing
    scales = np.abs(smoothed).max(axis=2) / most
    scales = np.maximum(scales, np.maximum(least_scales, _LEAST_SCALE)).astype(np.float32)[..., None]
    steps = scales if smoothing is None else scales / smoothing
    feedback = factorise(statistics.covariance, statistics.count) if statistics else None
    return Codes(_round(matrices, steps, -most, most, feedback), scales, smoothing)


def round_blocks(matrices: Array, bits: int, statistics: LayerStatistics | None) -> Codes:
    """Round to `bits`, with one scale for each block of inputs. Scales are exact in bfloat16.

    A scale takes the sign that puts its block's largest weight on the longer, negative side of the grid,
    which does most of what a zero point would.
    """
    inputs, half = matrices.shape[2], 1 << (bits - 1)
    feedback = factorise(statistics.covariance, statistics.count) if statistics else None
    costs = _in_blocks(feedback.pivots / feedback.pivots.max() if feedback else np.ones((1, inputs)))[0]
    stretches = _STRETCHES if bits == 4 else _STRETCHES[:1]
    scales = np.concatenate(
        [
            _block_scales(_in_blocks(matrices[0, start : start + _ROWS_AT_ONCE]), costs, half, stretches)
            for start in range(0, matrices.shape[1], _ROWS_AT_ONCE)
        ]
    )[None]
    steps = np.repeat(scales, BLOCK, axis=2)[..., :inputs]
    return Codes(_round(matrices, steps, -half, half - 1, feedback), scales)


def pack_blocks(codes: Codes, bits: int) -> Array:
    """uint8 [outputs, blocks, bytes], offset by half the range, with the earlier weight in the low bits."""
    rows = codes.integers[0]
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % BLOCK)])
    unsigned: Array = (padded.view(np.uint8) + np.uint8(1 << (bits - 1))).reshape(len(rows), -1, BLOCK)
    return unsigned if bits == 8 else unsigned[..., ::2] | unsigned[..., 1::2] << 4


def _in_blocks(rows: Array) -> Array:
    padded = np.pad(rows.astype(np.float32, copy=False), [(0, 0), (0, -rows.shape[1] % BLOCK)])
    return padded.reshape(len(rows), -1, BLOCK)


def _block_scales(blocks: Array, costs: Array, half: int, stretches: tuple[float, ...]) -> Array:
    largest = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=2)[..., None], axis=2)
    largest = np.where(np.abs(largest) < _LEAST_SCALE, np.float32(_LEAST_SCALE), largest)
    tries = [(largest / (-half * each)).astype(ml_dtypes.bfloat16).astype(np.float32) for each in stretches]
    errors = []
    for scales in tries:
        error = blocks / scales
        error -= np.clip(np.rint(error), -half, half - 1)
        errors.append(np.einsum("rbi,rbi,bi->rb", error, error, costs) * (scales / largest)[..., 0] ** 2)
    best: Array = np.choose(np.argmin(errors, axis=0), [scales[..., 0] for scales in tries])
    return best


def _round(matrices: Array, steps: Array, low: int, high: int, feedback: Feedback | None) -> Array:
    if feedback is not None:
        by_input = np.moveaxis(np.broadcast_to(steps, matrices.shape), 2, 0)

        def nearest(column: int, wanted: Array) -> Array:
            step = by_input[column].copy()
            rounded: Array = np.minimum(np.maximum(np.rint(wanted / step), low), high) * step
            return rounded

        matrices = round_with_feedback(matrices, feedback, nearest)
    integers: Array = np.clip(np.rint(matrices / steps), low, high).astype(np.int8)
    return integers
