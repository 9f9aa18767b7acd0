"""Strided views of lazy tensors, read in bounded memory."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from weightsmith.core.dtypes import Array
from weightsmith.core.tensor import Tensor

_WINDOW_BYTES = 8 << 20
# Each read of a transposed view may pass over all that lies beneath it, so few large reads are best.
_TRANSPOSED_CHUNK_BYTES = 64 << 20


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    expected = contiguous_strides(shape)
    return 0 in shape or all(n == 1 or s == e for n, s, e in zip(shape, strides, expected, strict=True))


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a view's first to its last, both included."""
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


class StridedTensor(Tensor):
    """A view of the flat elements of `base`. Offset and strides count elements and are not negative."""

    def __init__(self, base: Tensor, offset: int, shape: Iterable[int], strides: Iterable[int]) -> None:
        super().__init__(base.dtype, shape)
        self._base = base
        self._offset = offset
        self._strides = tuple(strides)
        self._contiguous = is_contiguous(self.shape, self._strides)
        self.chunk_bytes = base.chunk_bytes if self._contiguous else _TRANSPOSED_CHUNK_BYTES

    def read(self, start: int, stop: int) -> Array:
        if start == stop:
            return np.empty(0, self.dtype)
        if self._contiguous:
            return self._base.read(self._offset + start, self._offset + stop)
        out = np.empty(stop - start, f"V{self.dtype.itemsize}")  # as_strided does not know ml_dtypes
        done = 0
        for offset, shape in _boxes(start, stop, self.shape, self._strides):
            count = math.prod(shape)
            box = out[done : done + count].reshape(shape)
            self._gather(self._offset + offset, self._strides[-len(shape) :], box)
            done += count
        return out.view(self.dtype)

    def _gather(self, offset: int, strides: tuple[int, ...], out: Array) -> None:
        """Fill `out` from one window of the base, halving its widest axis until the window is small."""
        span = extent(out.shape, strides)
        if span * out.itemsize <= _WINDOW_BYTES:
            window = np.ascontiguousarray(self._base.read(offset, offset + span)).view(out.dtype)
            out[...] = as_strided(window, out.shape, [s * out.itemsize for s in strides])
            return
        axis = max(range(out.ndim), key=lambda a: (out.shape[a] - 1) * strides[a])
        half = out.shape[axis] // 2
        first, second = np.split(out, [half], axis)
        self._gather(offset, strides, first)
        self._gather(offset + half * strides[axis], strides, second)


def _boxes(
    start: int, stop: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Cut a flat range into boxes, in order: each an offset and a shape over the trailing axes."""
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        rows = 0 if within else (stop - start) // row
        if rows:
            yield index * strides[0], (rows, *shape[1:])
            start += rows * row
        else:
            end = min(row, within + stop - start)
            for offset, box in _boxes(within, end, shape[1:], strides[1:]):
                yield index * strides[0] + offset, box
            start += end - within


def transpose(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    """As `numpy.transpose`, lazily. The input axis follows its data."""
    if list(axes) == list(range(tensor.ndim)):
        return tensor
    strides = contiguous_strides(tensor.shape)
    view = StridedTensor(tensor, 0, (tensor.shape[a] for a in axes), (strides[a] for a in axes))
    input_axis = tensor.usage.input_axis
    view.usage = replace(tensor.usage, input_axis=None if input_axis is None else axes.index(input_axis))
    return view
