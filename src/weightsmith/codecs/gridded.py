"""Tensors whose values lie on a grid. An archive stores their integers; anything else sees their values."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from weightsmith.codecs.blocks import MAX_BLOCK_VALUES, block_layout
from weightsmith.codecs.grid import Grid, Snapped, snap
from weightsmith.core.dtypes import Array, DType, as_bytes
from weightsmith.core.joined import Window
from weightsmith.core.tensor import Tensor


class GridTensor(Tensor):
    """`grid` covers the whole tensor, in rows of the length that `blocks.block_layout` gives its shape."""

    def __init__(self, dtype: DType, shape: Iterable[int], grid: Grid) -> None:
        super().__init__(dtype, shape)
        self.grid = grid

    @abstractmethod
    def snapped(self, start: int, stop: int) -> Snapped:
        """Return values `start` to `stop`, of which the first begins a row."""

    def read(self, start: int, stop: int) -> Array:
        skipped = start % self.grid.row_length
        return self.snapped(start - skipped, stop).values()[skipped:]


class RoundedTensor(GridTensor):
    """Another tensor, rounded to the nearest points as it is read."""

    def __init__(self, source: Tensor, grid: Grid) -> None:
        super().__init__(source.dtype, source.shape, grid)
        self.source = source

    def snapped(self, start: int, stop: int) -> Snapped:
        return snap(self.source.read(start, stop), self.grid.part(start, stop))


class ChosenTensor(GridTensor):
    """Points that have been chosen already, as a tensor of integers."""

    def __init__(self, dtype: DType, integers: Tensor, grid: Grid) -> None:
        super().__init__(dtype, integers.shape, grid)
        self._integers = integers

    def snapped(self, start: int, stop: int) -> Snapped:
        integers = self._integers.read(start, stop).astype("int32")
        return Snapped(self.grid.part(start, stop), self.dtype, integers)


class GridWindow(GridTensor):
    """A box of a tensor on a grid, which is on that grid too."""

    def __init__(self, source: GridTensor, box: tuple[slice, ...], shape: tuple[int, ...]) -> None:
        grid, self._source, self._first = source.grid, source, box[0].start
        self._columns = np.arange(grid.row_length).reshape(source.shape[1:])[box[1:]].reshape(-1)
        rows = None if grid.rows is None else grid.rows[box[0]]
        columns = None if grid.columns is None else grid.columns[self._columns]
        own = replace(grid, row_length=len(self._columns), rows=rows, columns=columns)
        super().__init__(source.dtype, shape, own)

    @staticmethod
    def of(window: Window) -> Tensor:
        """Return the window itself, unless its rows are parts of those of a grid."""
        source, shape = window.source, window.shape
        if not isinstance(source, GridTensor) or any(
            block_layout(each)[1] != math.prod(each[1:]) for each in (source.shape, shape)
        ):
            return window
        box = tuple(slice(start, start + n) for start, n in zip(window.offsets, shape, strict=True))
        return GridWindow(source, box, shape)

    def snapped(self, start: int, stop: int) -> Snapped:
        length, width = self.grid.row_length, self._source.grid.row_length
        first, last = self._first + start // length, self._first - (-stop // length)
        step = max(1, MAX_BLOCK_VALUES // width)
        integers, exceptions = [np.empty(0, np.int32)], [np.empty(0, self.dtype)]
        for row in range(first, last, step):
            wide = self._source.snapped(row * width, min(row + step, last) * width)
            kept = np.zeros(wide.integers.size, self.dtype) if wide.exceptions is None else wide.exceptions
            integers.append(wide.integers.reshape(-1, width)[:, self._columns].reshape(-1))
            exceptions.append(kept.reshape(-1, width)[:, self._columns].reshape(-1))
        own, kept = (np.concatenate(each)[: stop - start] for each in (integers, exceptions))
        return Snapped(self.grid.part(start, stop), self.dtype, own, kept if as_bytes(kept).any() else None)
