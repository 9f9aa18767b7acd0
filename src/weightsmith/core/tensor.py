"""Lazy tensors: a dtype, a shape, and a way to read any range of the elements."""

import copy
import enum
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from weightsmith.core.blob import CHUNK_BYTES, Blob
from weightsmith.core.dtypes import Array, DType, as_bytes, bits_of, name_of, unpack_bits


class Role(enum.StrEnum):
    """What a tensor is for."""

    WEIGHT = "weight"
    EMBEDDING = "embedding"
    BIAS = "bias"
    NORMALIZATION = "normalisation"
    MASK = "mask"
    CONSTANT = "constant"
    OPTIMIZER = "optimiser state"
    QUANTIZED = "already quantised"


@dataclass(frozen=True, slots=True)
class Usage:
    """What a format can tell about a tensor's use. Most can tell nothing."""

    role: Role | None = None
    input_axis: int | None = None  # the axis that the operator sums over
    operators: frozenset[str] = frozenset()  # the ONNX operators that take it as their weight


class Tensor(ABC):
    """An array that is read on demand, in C order and native byte order."""

    usage = Usage()
    origin: tuple[str, str | None] | None = None  # the source and base that `weightsmith.open` was given
    chunk_bytes = CHUNK_BYTES  # how much it is best to read at once

    def __init__(self, dtype: DType, shape: Iterable[int]) -> None:
        self.dtype = dtype
        self.shape = tuple(shape)
        self.size = math.prod(self.shape)

    @abstractmethod
    def read(self, start: int, stop: int) -> Array:
        """Return elements `start` to `stop`, flat. The range must lie inside. Do not write to them."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the elements take in a file."""
        return -(-self.size * bits_of(self.dtype) // 8)

    def ranges(self, multiple_of: int = 1) -> Iterator[tuple[int, int]]:
        """Yield bounded ranges that cover the elements, each starting at a multiple of `multiple_of`."""
        step = max(1, self.chunk_bytes // self.dtype.itemsize // multiple_of) * multiple_of
        return ((start, min(start + step, self.size)) for start in range(0, self.size, step))

    def chunks(self, multiple_of: int = 1) -> Iterator[Array]:
        """Yield all the elements, as flat arrays of bounded size."""
        return (self.read(start, stop) for start, stop in self.ranges(multiple_of))

    def numpy(self) -> Array:
        """Return the whole tensor as a new array."""
        out = np.empty(self.size, self.dtype)
        for start, stop in self.ranges():
            out[start:stop] = self.read(start, stop)
        return out.reshape(self.shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A lazy tensor has no array to share. Leave out copy=False.")
        return np.asarray(self.numpy(), dtype)

    def with_usage(self, usage: Usage) -> Self:
        tensor = copy.copy(self)
        tensor.usage = usage
        return tensor

    def __repr__(self) -> str:
        return f"Tensor({name_of(self.dtype)}, {list(self.shape)})"


class ArrayTensor(Tensor):
    """A tensor in memory."""

    def __init__(self, array: Array) -> None:
        super().__init__(
            array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype, array.shape
        )
        self._flat = np.ascontiguousarray(array, self.dtype).reshape(-1)

    def read(self, start: int, stop: int) -> Array:
        return self._flat[start:stop]


class StoredTensor(Tensor):
    """A tensor whose elements lie one after another in a blob."""

    def __init__(
        self, blob: Blob, offset: int, dtype: DType, shape: Iterable[int], *, big_endian: bool = False
    ) -> None:
        super().__init__(dtype, shape)
        blob.require(offset, self.nbytes)
        self.blob = blob
        self.offset = offset
        self.big_endian = big_endian

    def read(self, start: int, stop: int) -> Array:
        bits = bits_of(self.dtype)
        first = start * bits // 8
        data = self.blob.array(self.offset + first, -(-stop * bits // 8) - first)
        if bits < 8:
            return unpack_bits(data, self.dtype, start * bits % 8, stop - start)
        values = data.view(self.dtype)
        return values.byteswap(inplace=True) if self.big_endian else values

    def numpy(self) -> Array:
        return self.read(0, self.size).reshape(self.shape)

    @property
    def is_plain(self) -> bool:
        """Whether its bytes are those of an array."""
        return bits_of(self.dtype) >= 8 and not self.big_endian

    def fillers(self, array: Array) -> Iterator[Callable[[], None]]:
        """Yield calls that each read a part of a plain tensor straight into the array, on any thread."""
        out, end = as_bytes(array).data, self.offset + self.nbytes
        for start, stop in pairwise([*self.blob.cuts(self.offset, self.nbytes), end]):
            yield partial(self.blob.fill, start, out[start - self.offset : stop - self.offset])


class ComputedTensor(Tensor):
    """A tensor whose ranges come from a function."""

    def __init__(self, dtype: DType, shape: Iterable[int], compute: Callable[[int, int], Array]) -> None:
        super().__init__(dtype, shape)
        self._compute = compute

    def read(self, start: int, stop: int) -> Array:
        return self._compute(start, stop)


class RowTensor(Tensor):
    """Computed in whole steps of its first axis, so few at a time that they stay in cache."""

    _AT_ONCE = 1 << 16  # values

    @abstractmethod
    def rows(self, first: int, last: int) -> Array: ...

    def read(self, start: int, stop: int) -> Array:
        if start == stop:
            return np.empty(0, self.dtype)
        width = self.size // self.shape[0]
        first, last, step = start // width, -(-stop // width), max(1, self._AT_ONCE // width)
        out = np.empty((last - first, width), self.dtype)
        for row in range(first, last, step):
            out[row - first :][:step] = self.rows(row, min(row + step, last))
        return out.reshape(-1)[start - first * width :][: stop - start]


def rows_of(tensor: Tensor, first: int, last: int) -> Array:
    """Return steps of the first axis, each made flat."""
    width = math.prod(tensor.shape[1:])
    return tensor.read(first * width, last * width).reshape(last - first, width)


def same_values(a: Tensor, b: Tensor) -> bool:
    """Return whether two tensors are equal, reading them only as far as they are."""
    return a is b or (
        a.shape == b.shape
        and all(np.array_equal(a.read(*span), b.read(*span), equal_nan=True) for span in a.ranges())
    )


class MappedTensor(Tensor):
    """Another tensor with a function applied element by element."""

    def __init__(self, source: Tensor, function: Callable[[Array], Array], dtype: DType) -> None:
        super().__init__(dtype, source.shape)
        self.source = source
        self.function = function
        self.usage = source.usage
        self.chunk_bytes = source.chunk_bytes

    def read(self, start: int, stop: int) -> Array:
        return self.function(self.source.read(start, stop))


def map_values(tensor: Tensor, function: Callable[[Array], Array], dtype: DType | None = None) -> Tensor:
    """Return a lazy tensor with `function` applied element by element."""
    return MappedTensor(tensor, function, tensor.dtype if dtype is None else dtype)
