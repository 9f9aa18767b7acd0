"""Tensors held as varints: integers as themselves, narrow floats as bit patterns, nibbles packed in bytes."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from weightsmith.core.dtypes import Array, DType, bits_of, pack_bits, unpack_bits
from weightsmith.core.errors import InputError
from weightsmith.core.tensor import Tensor
from weightsmith.formats.onnx.wire import MAX_VARINT_BYTES
from weightsmith.formats.pieces import Span

_PAGE_BYTES = 1 << 18
_SHIFTS = 7 * np.arange(MAX_VARINT_BYTES, dtype=np.uint64)


class VarintTensor(Tensor):
    """A tensor of varints. They differ in length, so the first read indexes them by page."""

    chunk_bytes = 1 << 19  # decoding takes tens of bytes for each value

    def __init__(self, span: Span, dtype: DType, shape: tuple[int, ...], label: str) -> None:
        super().__init__(dtype, shape)
        self._span, self._label = span, label
        self._count = -(-self.size // _elements_per_varint(dtype))
        if not self._count <= span.size <= MAX_VARINT_BYTES * self._count:
            raise self._misfit()

    def read(self, start: int, stop: int) -> Array:
        if start == stop:
            return np.empty(0, self.dtype)
        share = _elements_per_varint(self.dtype)
        numbers = self._numbers(start // share, -(-stop // share)).astype(f"u{self.dtype.itemsize}")
        if share > 1:
            return unpack_bits(numbers, self.dtype, start % share * bits_of(self.dtype), stop - start)
        return numbers != 0 if self.dtype == np.bool_ else numbers.view(self.dtype)

    @cached_property
    def _pages(self) -> tuple[Array, Array]:
        """For each page and the end: its offset in the span, and how many varints come before it."""
        offsets, counts = [0], [0]
        while (left := self._span.size - offsets[-1]) > 0:
            data = self._span.blob.array(self._span.offset + offsets[-1], min(_PAGE_BYTES, left))
            ends = np.flatnonzero(data < 0x80)
            if not ends.size or np.diff(ends, prepend=-1).max() > MAX_VARINT_BYTES:
                raise self._misfit()
            offsets.append(offsets[-1] + int(ends[-1]) + 1)
            counts.append(counts[-1] + ends.size)
        if counts[-1] != self._count:
            raise self._misfit()
        return np.array(offsets), np.array(counts)

    def _numbers(self, start: int, stop: int) -> Array:
        offsets, counts = self._pages
        first, last = np.searchsorted(counts, start, "right") - 1, np.searchsorted(counts, stop)
        begin, end = int(offsets[first]), int(offsets[last])
        numbers = _decode(self._span.blob.array(self._span.offset + begin, end - begin))
        return numbers[start - counts[first] : stop - counts[first]]

    def _misfit(self) -> InputError:
        return InputError(f"{self._label} is damaged: its values do not fit its shape. Download it again.")


def encode(tensor: Tensor) -> Iterator[bytes]:
    """Yield the payload of the packed field that holds the tensor's values, in runs of bounded size."""
    step = 1 << 16
    for chunk in tensor.chunks(multiple_of=8):
        if _elements_per_varint(tensor.dtype) > 1:
            chunk = pack_bits(chunk)
        elif chunk.dtype.kind != "i":
            chunk = chunk.view(f"u{chunk.itemsize}")
        for start in range(0, chunk.size, step):
            groups = chunk[start : start + step, None].astype(np.uint64) >> _SHIFTS
            needed = groups != 0
            needed[:, 0] = True
            yield np.where(groups >= 0x80, groups | 0x80, groups).astype(np.uint8)[needed].tobytes()


def _elements_per_varint(dtype: DType) -> int:
    return max(1, 8 // bits_of(dtype))


def _decode(data: Array) -> Array:
    """Decode whole varints to uint64."""
    starts = np.flatnonzero(np.concatenate(([True], data[:-1] < 0x80)))
    places = np.arange(data.size) - np.repeat(starts, np.diff(starts, append=data.size))
    numbers: Array = np.bitwise_or.reduceat((data & 0x7F).astype(np.uint64) << _SHIFTS[places], starts)
    return numbers
