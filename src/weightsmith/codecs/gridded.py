"""Tensors whose values lie on a grid. An archive stores their integers; anything else sees their values."""

from abc import abstractmethod
from collections.abc import Iterable

from weightsmith.codecs.grid import Grid, Snapped, snap
from weightsmith.core.dtypes import Array, DType
from weightsmith.core.tensor import Tensor


class GridTensor(Tensor):
    """`grid` covers the whole tensor, in rows of the length that `blocks.block_layout` gives its shape."""

    def __init__(self, dtype: DType, shape: Iterable[int], grid: Grid) -> None:
        super().__init__(dtype, shape)
        self.grid = grid

    @abstractmethod
    def snapped(self, start: int, stop: int) -> Snapped:
        """Values `start` to `stop`, of which the first begins a row."""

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
