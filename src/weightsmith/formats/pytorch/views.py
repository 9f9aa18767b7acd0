"""Tensors as views of the buffers that torch calls storages."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from weightsmith.core.blob import Blob
from weightsmith.core.dtypes import DType
from weightsmith.core.strided import StridedTensor, extent, is_contiguous
from weightsmith.core.tensor import StoredTensor, Tensor
from weightsmith.formats.model import Encoding, Slice


@dataclass(frozen=True, slots=True, eq=False)
class Buffer:
    """The bytes of one storage: `size` of them, from `offset` in `blob`."""

    blob: Blob
    offset: int
    size: int
    file_offset: int | None  # where they lie in the file, unless they are compressed
    big_endian: bool = False


class BufferView(NamedTuple):
    """Elements of a buffer, from its byte `start`. Strides count elements. Equal views are tied."""

    buffer: Buffer
    dtype: DType
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.start + extent(self.shape, self.strides) * self.dtype.itemsize

    def stored_axes(self) -> tuple[int, ...] | None:
        """Return the order of axes in which the elements are contiguous, or None if they skip or repeat."""
        axes = tuple(range(len(self.shape)))
        if is_contiguous(self.shape, self.strides):
            return axes
        axes = tuple(sorted(axes, key=lambda axis: -self.strides[axis]))
        dense = is_contiguous([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])
        return axes if dense else None

    def run(self, shape: tuple[int, ...]) -> StoredTensor:
        """Return the buffer's elements from the view's first on, in their stored order."""
        buffer = self.buffer
        big_endian = buffer.big_endian and self.dtype.itemsize > 1
        return StoredTensor(buffer.blob, buffer.offset + self.start, self.dtype, shape, big_endian=big_endian)

    def tensor(self) -> Tensor:
        if is_contiguous(self.shape, self.strides):
            return self.run(self.shape)
        return StridedTensor(self.run((extent(self.shape, self.strides),)), 0, self.shape, self.strides)


@dataclass(frozen=True, slots=True, eq=False)
class Rebuilt:
    """A tensor in a pickle, and the views that it is made of. Unless it is `fixed`, it is its one view."""

    tensor: Tensor
    views: tuple[BufferView, ...] = ()
    fixed: str | None = None
    encoding: Encoding | None = None
    slice: Slice | None = None

    @property
    def is_meta(self) -> bool:
        return self.encoding is not None and self.encoding.form == "meta"

    @property
    def identity(self) -> Hashable:
        """A key that tied tensors share."""
        return self if self.fixed else self.views[0]
