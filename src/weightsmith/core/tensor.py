"""Lazy tensors: a dtype, a shape, and a way to read any range of the elements."""

import copy
import enum
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from weightsmith.core.blob import CHUNK_BYTES, Blob
from weightsmith.core.dtypes import Array, DType, bits_of, name_of, unpack_bits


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
    chunk_bytes = CHUNK_BYTES  # how much it is best to read at once

    def __init__(self, dtype: DType, shape: Iterable[int]) -> None:
        self.dtype = dtype
        self.shape = tuple(shape)
        self.size = math.prod(self.shape)

    @abstractmethod
    def read(self, start: int, stop: int) -> Array:
        """Elements `start` to `stop`, flat. The range must lie inside. Do not write to the result."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the elements take in a file."""
        return -(-self.size * bits_of(self.dtype) // 8)

    def ranges(self, multiple_of: int = 1) -> Iterator[tuple[int, int]]:
        """Bounded ranges that cover the elements, each starting at a multiple of `multiple_of`."""
        step = max(1, self.chunk_bytes // self.dtype.itemsize // multiple_of) * multiple_of
        return ((start, min(start + step, self.size)) for start in range(0, self.size, step))

    def chunks(self, multiple_of: int = 1) -> Iterator[Array]:
        """All the elements, as flat arrays of bounded size."""
        return (self.read(start, stop) for start, stop in self.ranges(multiple_of))

    def numpy(self) -> Array:
        """The whole tensor as a new array."""
        out = np.empty(self.size, self.dtype)
        for start, stop in self.ranges():
            out[start:stop] = self.read(start, stop)
        return out.reshape(self.shape)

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


class ComputedTensor(Tensor):
    """A tensor whose ranges come from a function."""

    def __init__(self, dtype: DType, shape: Iterable[int], compute: Callable[[int, int], Array]) -> None:
        super().__init__(dtype, shape)
        self._compute = compute

    def read(self, start: int, stop: int) -> Array:
        return self._compute(start, stop)


def map_values(tensor: Tensor, function: Callable[[Array], Array], dtype: DType | None = None) -> Tensor:
    """A lazy tensor with `function` applied element by element."""
    mapped = ComputedTensor(
        tensor.dtype if dtype is None else dtype,
        tensor.shape,
        lambda start, stop: function(tensor.read(start, stop)),
    )
    mapped.usage = tensor.usage
    mapped.chunk_bytes = tensor.chunk_bytes
    return mapped
