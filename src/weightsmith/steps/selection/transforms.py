"""Telling a fixed transform from a trained weight by its values, as it enters a product just as one does."""

import numpy as np

from weightsmith.core.dtypes import Array, is_float
from weightsmith.core.tensor import Tensor

_ROWS = 12  # that are read at a time, and the fewest that a transform has
_LONGEST_ROW = 1 << 14
_TOLERANCE = 0.02  # several times the rounding of bfloat16


def is_fixed_transform(tensor: Tensor) -> bool:
    """Return whether a tensor is a Fourier or cosine basis under any window, or a bank of filters.

    The frequencies may run along either axis. One small read dismisses a trained weight.
    """
    width = next((n for n in reversed(tensor.shape) if n > 1), 1)
    height = tensor.size // width
    if not (is_float(tensor.dtype) and _ROWS <= width <= _LONGEST_ROW and height >= _ROWS):
        return False

    def rows(first: int, count: int) -> Array:
        return tensor.read(first * width, (first + count) * width).astype(np.float64).reshape(count, width)

    with np.errstate(all="ignore"):
        head = rows(0, _ROWS)
        # The constant term may be scaled apart, and the sines may start half way along.
        across = slice(1, max(width // 2, _ROWS))
        if _are_harmonics(head[1:].T):
            return True
        if not ((head >= 0).all() or _cosines(head[:, across]) is not None):
            return False
        spread = np.concatenate([rows(row, 1) for row in np.linspace(0, height - 1, _ROWS, dtype=int)])
        return _are_harmonics(spread[:, across]) or _are_bands(spread)


def _are_harmonics(waves: Array) -> bool:
    """Return whether the rows are sinusoids of many frequencies. A constant or a ramp has only one."""
    cosines = _cosines(waves)
    return cosines is not None and cosines.size > 0 and bool(np.ptp(cosines) > 0.25)


def _cosines(waves: Array) -> Array | None:
    """Return the cosine of each nonzero row's frequency, if all are sinusoids, or two interleaved.

    Whatever its amplitude and phase, a sinusoid has x[k - 1] + x[k + 1] = 2 cos(frequency) x[k].
    """
    for step in (1, 2):
        middle, sides = waves[:, step:-step], waves[:, : -2 * step] + waves[:, 2 * step :]
        power = np.square(middle).sum(axis=1)
        slopes = (middle * sides).sum(axis=1) / np.where(power > 0, power, 1)
        if np.square(sides - slopes[:, None] * middle).sum() <= _TOLERANCE**2 * power.sum():
            cosines: Array = np.clip(slopes[power > 1e-6 * power.max()] / 2, -1, 1)
            return cosines
    return None


def _are_bands(rows: Array) -> bool:
    """Return whether each row is one short, shaped run of positive values, further along than the last."""
    runs = [run for run in map(np.flatnonzero, rows) if run.size]
    if len(runs) < _ROWS // 3 or not (rows >= 0).all() or np.unique(rows).size <= _ROWS // 3:
        return False
    starts = [int(run[0]) for run in runs]
    is_unbroken = all(run[-1] - run[0] < run.size <= rows.shape[1] // 2 for run in runs)
    return is_unbroken and starts == sorted(starts) and starts[0] < starts[-1]
