"""Fitting the weights that pruning leaves to what the whole layer gave."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import ml_dtypes
import numpy as np

from weightsmith.core.dtypes import Array, DType, round_to
from weightsmith.quant.feedback import damp
from weightsmith.quant.statistics import LayerStatistics

_MOST_GAIN = 1.5


class Bias(NamedTuple):
    """What sets the mean of a layer's outputs: its bias, or the mean that a batch norm subtracts."""

    name: str
    sign: int = 1

    def moved(self, values: Array, shift: Array) -> Array:
        """Return its values once `shift` is added to the layer's outputs."""
        moved: Array = values.astype(np.float64) + self.sign * shift
        return moved


@dataclass(frozen=True)
class LinearFit:
    """A weight as float32 matrices of [groups, outputs, inputs], and what is known of its use."""

    matrices: Array
    statistics: LayerStatistics
    has_bias: bool  # which then takes up any change in the mean of an output

    @staticmethod
    def of(weight: Array, statistics: LayerStatistics, has_bias: bool) -> "LinearFit":
        return LinearFit(
            statistics.layout.to_matrices(weight).astype(np.float32, order="C"), statistics, has_bias
        )

    @cached_property
    def importance(self) -> Array:
        return self.statistics.importance(self.matrices)

    @cached_property
    def whitened(self) -> tuple[Array, Array]:
        """The damped correlation of the inputs, in float32, and their deviations as [groups, 1, inputs]."""
        hessian, mean = self.statistics.hessian, self.statistics.mean
        if self.has_bias:
            hessian = hessian - mean[:, :, None] * mean[:, None, :]
        damped = damp(hessian, self.statistics.count)
        deviations = np.sqrt(np.einsum("gii->gi", damped))[:, None, :]
        damped /= deviations
        damped /= deviations.transpose(0, 2, 1)
        return damped.astype(np.float32), deviations.astype(np.float32)

    def refit(self, kept: Array) -> Array:
        """Return the matrices that do best, by least squares, with only the inputs that are `kept`."""
        correlation, deviations = self.whitened
        lost = (self.matrices * deviations)[..., ~kept] @ correlation[:, ~kept][..., kept]
        shift = np.linalg.solve(correlation[:, kept][..., kept], lost.transpose(0, 2, 1)).transpose(0, 2, 1)
        fitted = self.matrices * kept
        fitted[..., kept] += shift / deviations[..., kept]
        return self.restore_power(fitted)

    def restore_power(self, fitted: Array) -> Array:
        """Rescale each output: least squares leaves it fainter, which compounds over a deep model."""
        correlation, deviations = self.whitened
        before, after = (
            np.einsum("goi,goi->go", scaled @ correlation, scaled, dtype=np.float64)
            for scaled in (self.matrices * deviations, fitted * deviations)
        )
        ratio = np.divide(before, after, out=np.ones_like(before), where=(after > 0) & (before > 0))
        restored: Array = fitted * np.minimum(np.sqrt(ratio), _MOST_GAIN).astype(np.float32)[..., None]
        return restored

    def bias_shift(self, fitted: Array) -> Array:
        """Return what to add to the bias, flat, so that the outputs keep their means."""
        shift: Array = np.einsum("goi,gi->go", self.matrices - fitted, self.statistics.mean, dtype=np.float64)
        return shift.reshape(-1)


def narrowed(values: Array, dtype: DType) -> Array:
    """Return refitted values in the type that they are stored in, held to its range."""
    largest = min(float(ml_dtypes.finfo(dtype).max), float(np.finfo(values.dtype).max))
    return round_to(np.clip(values, -largest, largest), dtype)
