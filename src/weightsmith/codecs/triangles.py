"""Symmetric matrices in a quarter of their size: the correlations above the diagonal, in 16 bits.

Fixed point is off by 1.5e-5 at most. Even across 30,000 inputs, that moves no eigenvalue by as much as the
least damping does, where float16 would move them ten times as far.
"""

import math

import numpy as np

from weightsmith.core.dtypes import Array

_ONE = 32767
_BAND = 256  # rows; mirroring goes by tiles, which stay in the cache


def to_triangle(matrices: Array, deviations: Array | None = None, mean: Array | None = None) -> Array:
    """Return int16 [groups, pairs] of correlations, or of Hessians with these deviations and mean."""
    groups, size, _ = matrices.shape
    triangle, done = np.empty((groups, math.comb(size, 2)), np.int16), 0
    for start in range(0, size, _BAND):
        band = matrices[:, start : start + _BAND, start:].astype(np.float32)
        if deviations is not None and mean is not None:
            band -= mean[:, start : start + _BAND, None] * mean[:, None, start:]
            divisors = np.where(deviations > 0, deviations, np.inf)
            band /= divisors[:, start : start + _BAND, None]
            band /= divisors[:, None, start:]
        values = np.rint(band.clip(-1, 1) * _ONE)[:, _above(*band.shape[1:])]
        triangle[:, done : (done := done + values.shape[1])] = values
    return triangle


def from_triangle(triangle: Array, size: int) -> Array:
    """Return float32 [groups, size, size], with ones on the diagonal."""
    matrices, done = np.zeros((len(triangle), size, size), np.float32), 0
    for start in range(0, size, _BAND):
        stop = start + _BAND
        band, corner = matrices[:, start:stop, start:], matrices[:, start:stop, start:stop]
        above = _above(*band.shape[1:])
        for own, values in zip(band, triangle[:, done : (done := done + int(above.sum()))], strict=True):
            own[above] = values / np.float32(_ONE)
        corner += corner.mT + np.eye(corner.shape[1], dtype=np.float32)
        matrices[:, stop:, start:stop] = matrices[:, start:stop, stop:].mT
    return matrices


def split_hessian(hessian: Array, mean: Array) -> tuple[Array, Array]:
    """Return the deviations and the correlations about the mean, so that a large mean hides nothing."""
    deviations = np.sqrt(np.maximum(np.einsum("gii->gi", hessian) - np.square(mean), 0), dtype=np.float32)
    return deviations, to_triangle(hessian, deviations, mean)


def join_hessian(deviations: Array, correlation: Array, mean: Array) -> Array:
    hessian = from_triangle(correlation, mean.shape[1])
    for start in range(0, mean.shape[1], _BAND):
        rows = slice(start, start + _BAND)
        hessian[:, rows] *= deviations[:, rows, None] * deviations[:, None, :]
        hessian[:, rows] += mean[:, rows, None] * mean[:, None, :]
    return hessian


def _above(rows: int, columns: int) -> Array:
    return np.arange(columns) > np.arange(rows)[:, None]
