"""Noticing a tensor that has been seen before, without reading every tensor twice."""

from typing import Generic, TypeVar

import numpy as np

from weightsmith.archive.identity import hash_of
from weightsmith.codecs.blocks import crc32c
from weightsmith.core.dtypes import as_bytes
from weightsmith.core.tensor import Tensor

T = TypeVar("T")

_GLIMPSE = 256  # values


class Repeats(Generic[T]):
    """Only tensors that look alike at a glimpse are hashed, and only those that hash alike are compared."""

    def __init__(self) -> None:
        self._glimpsed: dict[object, tuple[Tensor, T] | None] = {}  # None once it has been hashed
        self._hashed: dict[object, tuple[Tensor, T]] = {}

    def first(self, tensor: Tensor, label: T) -> T:
        """Return the label of the first tensor with this dtype, shape and content, which may be `label`."""
        middle = tensor.size // 2
        glimpse = tensor.read(middle, min(tensor.size, middle + _GLIMPSE))
        key = tensor.dtype, tensor.shape, crc32c(as_bytes(glimpse))
        if key not in self._glimpsed:
            self._glimpsed[key] = tensor, label
            return label
        if earlier := self._glimpsed[key]:
            self._hashed[key, _hash(earlier[0])] = earlier
            self._glimpsed[key] = None
        original, first = self._hashed.setdefault((key, _hash(tensor)), (tensor, label))
        return first if original is tensor or _equal(original, tensor) else label


def _hash(tensor: Tensor) -> str:
    return hash_of(map(as_bytes, tensor.chunks()))


def _equal(a: Tensor, b: Tensor) -> bool:
    return all(np.array_equal(as_bytes(a.read(*span)), as_bytes(b.read(*span))) for span in a.ranges())
