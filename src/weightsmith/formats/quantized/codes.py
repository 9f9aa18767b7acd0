"""A release's quantised matrix as a tensor of floats."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from weightsmith.core.dtypes import DTYPES, Array
from weightsmith.core.tensor import RowTensor
from weightsmith.quant.schemes.scheme import Quantized, Scheme

Rows: TypeAlias = Callable[[int, int], Array]  # gives a matrix's rows, from the first to before the last
Scales: TypeAlias = tuple[Array, Array | None, Array | None]  # the scales, zero points and group index


class DecodedTensor(RowTensor):
    """A matrix of which each `height` outputs share their scales. `scales` is called for each read."""

    def __init__(
        self,
        shape: tuple[int, ...],
        scheme: Scheme,
        codes: Rows,
        scales: Callable[[], Scales],
        height: int = 1,
    ) -> None:
        super().__init__(DTYPES["float32"], shape)
        self._scheme, self._codes, self._scales, self._height = scheme, codes, scales, height

    def rows(self, first: int, last: int) -> Array:
        (scales, zeros, index), rows = self._scales(), np.arange(first, last) // self._height
        zero_points = None if zeros is None else zeros[rows]
        return Quantized(
            self._scheme, self._codes(first, last), scales[rows], zero_points, group_index=index
        ).values()
