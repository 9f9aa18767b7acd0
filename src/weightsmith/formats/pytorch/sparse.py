"""Sparse tensors, read as dense."""

import math
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.core.tensor import Tensor
from weightsmith.formats.pytorch.nodes import damaged

# For each compressed layout: whether it compresses rows, and whether its values are blocks.
_COMPRESSED = {"csr": (True, False), "csc": (False, False), "bsr": (True, True), "bsc": (False, True)}


class _SparseTensor(Tensor):
    def __init__(
        self, values: Tensor, shape: tuple[int, ...], locate: Callable[[], Array], label: str
    ) -> None:
        """`locate` gives the flat position of each value, or raises ValueError."""
        super().__init__(values.dtype, shape)
        self.values = values
        self.locate = locate
        self.label = label

    def read(self, start: int, stop: int) -> Array:
        positions, values = _in_order(self)
        first, last = np.searchsorted(positions, (start, stop))
        out = np.zeros(stop - start, self.dtype)
        with np.errstate(all="ignore"):
            np.add.at(out, positions[first:last] - start, values[first:last])  # repeated indices add up
        return out

    def numpy(self) -> Array:
        return self.read(0, self.size).reshape(self.shape)


def densify(layout: str, parts: list[Tensor], shape: tuple[int, ...], label: str) -> Tensor:
    """Return the tensor that `parts`, its indices and then its values, describe in a layout like "csr"."""
    *indices, values = parts
    if all(index.dtype.kind == "i" for index in indices):
        if layout == "coo" and len(indices) == 1:
            return _SparseTensor(values, shape, partial(_coordinates, indices[0], values, shape), label)
        if layout in _COMPRESSED and len(indices) == 2:
            locate = partial(_compressed, indices[0], indices[1], values, shape, *_COMPRESSED[layout])
            return _SparseTensor(values, shape, locate, label)
    raise _malformed(label)


@lru_cache(maxsize=2)  # rather than in each tensor, so that memory does not grow with their number
def _in_order(tensor: _SparseTensor) -> tuple[Array, Array]:
    if tensor.values.size == 0:
        return np.empty(0, np.int64), np.empty(0, tensor.dtype)
    try:
        positions = tensor.locate().reshape(tensor.values.size)
    except ValueError:
        raise _malformed(tensor.label) from None
    order = np.argsort(positions, kind="stable")
    return positions[order], tensor.values.numpy().reshape(-1)[order]


def _coordinates(indices: Tensor, values: Tensor, shape: tuple[int, ...]) -> Array:
    axes, count = indices.shape
    if values.shape != (count, *shape[axes:]):
        raise ValueError
    cells = np.ravel_multi_index(tuple(indices.numpy()), shape[:axes]) if axes else np.zeros(count, np.int64)
    return _spread(np.asarray(cells), shape[axes:])


def _compressed(
    pointers: Tensor, others: Tensor, values: Tensor, shape: tuple[int, ...], by_row: bool, blocked: bool
) -> Array:
    """Return each value's flat position. Leading axes of `pointers` are batches, and trailing ones dense."""
    *batch, count = others.shape
    rows, columns, *dense = shape[len(batch) :]
    block = values.shape[len(batch) + 1 :][:2] if blocked else ()
    height, width = block or (1, 1)
    lines = rows // height if by_row else columns // width
    expected = (tuple(batch), (*batch, lines + 1), (*batch, count, *block, *dense))
    if (shape[: len(batch)], pointers.shape, values.shape) != expected:
        raise ValueError
    batches = math.prod(batch)
    runs = np.diff(pointers.numpy().astype(np.int64).reshape(batches, -1))
    if runs.size == 0 or runs.min() < 0 or runs.max() > count or (runs.sum(axis=1) != count).any():
        raise ValueError
    line = np.repeat(np.tile(np.arange(lines), batches), runs.reshape(-1))
    other = others.numpy().astype(np.int64).reshape(-1)
    row, column = (line, other) if by_row else (other, line)
    coordinates = (
        np.repeat(np.arange(batches), count)[:, None, None],
        row[:, None, None] * height + np.arange(height)[:, None],
        column[:, None, None] * width + np.arange(width),
    )
    return _spread(np.asarray(np.ravel_multi_index(coordinates, (batches, rows, columns))), tuple(dense))


def _spread(cells: Array, dense: tuple[int, ...]) -> Array:
    """Return the positions of the values in cells of the shape `dense`."""
    size = math.prod(dense)
    positions: Array = cells.reshape(-1, 1) * size + np.arange(size)
    return positions


def _malformed(label: str) -> InputError:
    return damaged(label, "the indices of a sparse tensor do not fit its shape and values")
