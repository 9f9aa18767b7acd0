"""Strided views of lazy tensors, read in bounded memory."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from weightsmith.core.dtypes import Array
from weightsmith.core.tensor import MappedTensor, Tensor, Usage

_WINDOW_BYTES = 8 << 20
# Each read of a transposed view may pass over all that lies beneath it, so few large reads are best.
_TRANSPOSED_CHUNK_BYTES = 64 << 20


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    expected = contiguous_strides(shape)
    return 0 in shape or all(n == 1 or s == e for n, s, e in zip(shape, strides, expected, strict=True))


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return how many elements lie from a view's first to its last, both included."""
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


class StridedTensor(Tensor):
    """A view of the flat elements of `base`. Offset and strides count elements and are not negative."""

    def __init__(self, base: Tensor, offset: int, shape: Iterable[int], strides: Iterable[int]) -> None:
        super().__init__(base.dtype, shape)
        self._base = base
        self._offset = offset
        self.strides = tuple(strides)
        self.usage = Usage(base.usage.role)
        self._contiguous = is_contiguous(self.shape, self.strides)
        self.chunk_bytes = base.chunk_bytes if self._contiguous else _TRANSPOSED_CHUNK_BYTES

    def read(self, start: int, stop: int) -> Array:
        if start == stop:
            return np.empty(0, self.dtype)
        if self._contiguous:
            return self._base.read(self._offset + start, self._offset + stop)
        out = np.empty(stop - start, f"V{self.dtype.itemsize}")  # as_strided does not know ml_dtypes
        done = 0
        for offset, shape in _boxes(start, stop, self.shape, self.strides):
            count = math.prod(shape)
            box = out[done : done + count].reshape(shape)
            self._gather(self._offset + offset, self.strides[-len(shape) :], box)
            done += count
        return out.view(self.dtype)

    def numpy(self) -> Array:
        if self._contiguous:
            return super().numpy()
        return self.read(0, self.size).reshape(self.shape)  # one pass, where each range would make its own

    def permuted(self, axes: Sequence[int]) -> "StridedTensor":
        shape, strides = ([each[axis] for axis in axes] for each in (self.shape, self.strides))
        return StridedTensor(self._base, self._offset, shape, strides)

    def narrowed(self, axis: int, start: int, length: int) -> "StridedTensor":
        """Return at most `length` steps of one axis."""
        shape = [min(length, n - start) if each == axis else n for each, n in enumerate(self.shape)]
        return StridedTensor(self._base, self._offset + start * self.strides[axis], shape, self.strides)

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


def stored_order(tensor: Tensor) -> list[int]:
    """Return the order of axes in which it is quickest to read, outermost first."""
    if isinstance(tensor, MappedTensor):
        return stored_order(tensor.source)
    if isinstance(tensor, StridedTensor) and not is_contiguous(tensor.shape, tensor.strides):
        return sorted(range(tensor.ndim), key=lambda axis: -tensor.strides[axis])
    return list(range(tensor.ndim))


def contiguous_view(tensor: Tensor, shape: tuple[int, ...], offset: int = 0) -> StridedTensor:
    """Return the elements from `offset` on, in another shape."""
    return StridedTensor(tensor, offset, shape, contiguous_strides(shape))


def transpose(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    """Transpose lazily, as `numpy.transpose` does. The input axis follows its data.

    Transpositions are composed, so a view that is put back in its file's order is read straight through.
    """
    if list(axes) == list(range(tensor.ndim)):
        return tensor
    view: Tensor
    if isinstance(tensor, MappedTensor):
        view = MappedTensor(transpose(tensor.source, axes), tensor.function, tensor.dtype)
    elif isinstance(tensor, StridedTensor):
        view = tensor.permuted(axes)
    else:
        view = contiguous_view(tensor, tensor.shape).permuted(axes)
    input_axis = tensor.usage.input_axis
    view.usage = replace(tensor.usage, input_axis=None if input_axis is None else axes.index(input_axis))
    return view


def untranspose(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    """Return the tensor which, transposed by `axes`, is this one."""
    return transpose(tensor, np.argsort(axes).tolist())
