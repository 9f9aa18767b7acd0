"""Splitting and joining lazy tensors along an axis, in bounded memory."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.strided import StridedTensor, contiguous_strides
from weightsmith.core.tensor import Tensor


def split(tensor: Tensor, lengths: Sequence[int], axis: int) -> list[Tensor]:
    """Consecutive parts of `tensor`. Their `lengths` must add up to that of the axis."""
    strides = contiguous_strides(tensor.shape)
    return [
        StridedTensor(tensor, start * strides[axis], _resized(tensor.shape, axis, length), strides)
        for start, length in zip(accumulate(lengths, initial=0), lengths, strict=False)
    ]


class JoinedTensor(Tensor):
    """As `numpy.concatenate`. The parts must agree in dtype, and in shape but for `axis`."""

    def __init__(self, parts: Sequence[Tensor], axis: int) -> None:
        length = sum(part.shape[axis] for part in parts)
        super().__init__(parts[0].dtype, _resized(parts[0].shape, axis, length))
        self.chunk_bytes = max(part.chunk_bytes for part in parts)
        # With the axes before `axis` taken as rows, each part supplies a band of columns.
        self._bands = [(part, math.prod(part.shape[axis:])) for part in parts if part.size]
        self._width = math.prod(self.shape[axis:])

    def read(self, start: int, stop: int) -> Array:
        runs = [np.empty(0, self.dtype)]
        while start < stop:
            row, column = divmod(start, self._width)
            if rows := 0 if column else (stop - start) // self._width:
                bands = [part.read(row * n, (row + rows) * n).reshape(rows, n) for part, n in self._bands]
                runs.append(np.concatenate(bands, axis=1).reshape(-1))
                start += rows * self._width
            else:
                end = min(self._width, column + stop - start)
                runs.extend(self._within_row(row, column, end))
                start += end - column
        return np.concatenate(runs)

    def _within_row(self, row: int, start: int, stop: int) -> Iterator[Array]:
        for part, width in self._bands:
            if start < width and stop > 0:
                yield part.read(row * width + max(start, 0), row * width + min(stop, width))
            start, stop = start - width, stop - width


def _resized(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])
