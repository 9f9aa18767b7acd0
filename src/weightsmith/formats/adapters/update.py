"""A weight plus its low-rank update, and how much of that update is left once the sum is rounded."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from weightsmith.core.casts import narrowed
from weightsmith.core.dtypes import Array, DType, as_float32, round_to
from weightsmith.core.tensor import RowTensor, Tensor, rows_of

_SAMPLED = 1 << 14  # values of each tensor


@dataclass(frozen=True)
class Update:
    """Adds `left @ right` to a weight, taken as a matrix with the rows of its first axis.

    DoRA then scales each row, or each column, to its length in `lengths`.
    """

    factors: Callable[[], tuple[Array, Array]]  # left and right
    lengths: Tensor | None = None
    lengths_of: Literal["rows", "columns"] = "rows"


@dataclass(frozen=True, kw_only=True)
class Survival:
    survived: float  # 1, less the energy of the error in the update over that of the update
    unchanged: float  # the share of the weights that rounded back to the base's values

    @staticmethod
    def of(tensors: Iterable["UpdatedTensor"]) -> "Survival":
        """Measure the updates, over all that has been read of them."""
        update, error, same, count = sum((each.tallies.sum(axis=0) for each in tensors), np.zeros(4))
        return Survival(
            survived=float(max(0, 1 - error / (update or 1))), unchanged=float(same / (count or 1))
        )


def share_lost(pairs: Iterable[tuple[Tensor, Tensor, DType]]) -> float:
    """Estimate how much of their changes tensors would lose by rounding, from a few rows of each.

    Each comes as it was, as it is with no rounding, and with the dtype that it would get.
    """
    change = error = 0.0
    for before, exact, dtype in pairs:
        count = min(before.shape[0], exact.shape[0])
        rows = min(count, max(1, _SAMPLED * before.shape[0] // max(before.size, 1)))
        first = (count - rows) // 2
        old, new = (_widened(rows_of(each, first, first + rows)) for each in (before, exact))
        realised = _widened(round_to(new, dtype)) - _widened(round_to(old, dtype))
        change += float(_squares(new - old).sum()) * count / max(rows, 1)
        error += float(_squares(realised - (new - old)).sum()) * count / max(rows, 1)
    return error / (change or 1)


class UpdatedTensor(RowTensor):
    """A weight plus its update, computed in float32, or in float64 if the base is, and rounded once."""

    def __init__(self, name: str, base: Tensor, update: Update, dtype: DType) -> None:
        super().__init__(dtype, base.shape)
        self.name, self.base, self.update, self.usage = name, base, update, base.usage
        self.tallies = np.zeros((base.shape[0], 4))  # by row, so that reading one twice does not count twice

    def rows(self, first: int, last: int) -> Array:
        base, exact = self._sum(first, last)
        if self.update.lengths is not None:
            if self.update.lengths_of == "rows":
                exact *= _ratios(self._lengths[first:last], _squares(exact))[:, None]
            else:
                exact *= self._column_factors
        rounded = narrowed(self.name, exact, self.dtype)
        before = base if self.dtype == self.base.dtype else _widened(round_to(base, self.dtype))
        wanted, realised, tallies = exact - base, _widened(rounded) - before, self.tallies[first:last]
        tallies[:, 0], tallies[:, 3] = _squares(wanted), base.shape[1]
        tallies[:, 2] = np.count_nonzero(realised == 0) / len(base)
        tallies[:, 1] = _squares(np.subtract(realised, wanted, out=realised))
        return rounded

    def _sum(self, first: int, last: int) -> tuple[Array, Array]:
        (left, right), base = self.update.factors(), _widened(rows_of(self.base, first, last))
        exact = (left[first:last] @ right).astype(base.dtype, copy=False)
        exact += base
        return base, exact

    @cached_property
    def _lengths(self) -> Array:
        assert self.update.lengths
        return _widened(self.update.lengths.numpy().reshape(-1))

    @cached_property
    def _column_factors(self) -> Array:
        width = self.size // self.shape[0]
        sums = (self._sum(start // width, stop // width)[1] for start, stop in self.base.ranges(width))
        squares = np.array([_squares(each.T) for each in sums], np.float64)
        return _ratios(self._lengths, squares.sum(axis=0))


def _widened(values: Array) -> Array:
    return values if values.dtype == np.float64 else as_float32(values)


def _squares(matrix: Array) -> Array:
    sums: Array = np.vecdot(matrix, matrix)
    return sums


def _ratios(lengths: Array, squares: Array) -> Array:
    """Return the factor that gives each vector its length. A vector of zeros stays so."""
    ratios: Array = lengths / np.sqrt(np.where(squares > 0, squares, 1))
    return ratios
