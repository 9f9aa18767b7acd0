"""Quantised weights lie in records: a scale or two, and packed codes. Each field is coded apart."""

import struct
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from weightsmith.codecs import _native
from weightsmith.codecs.blocks import (
    MAX_BLOCK_VALUES,
    MAX_ROW_LENGTH,
    CorruptError,
    decode_into,
    encode_block,
)
from weightsmith.core.dtypes import DTYPES, Array, DType, as_bytes

_SIZE = struct.Struct("<I")
_MOST_BYTES = 1024
_MOST_SCALE_BYTES = 4  # in a field of packed scales, which follows a float16
# Records fall into classes, as one whose scale is large for its row has an outlier and small other codes.
_FEWEST_FOR_CLASSES = 2048  # records, to repay a table for each class
_MOST_CODES_FOR_CLASSES = 32  # a longer record has scales within it


class Plane(NamedTuple):
    """Bytes of a record that hold numbers of so many bits. 16 bits are a float16.

    Each run of `stride` bytes gives first the lowest number of every byte, then the next, and so on.
    """

    offset: int
    size: int
    bits: int = 8
    stride: int = 1
    mapped: int = 0  # 1 for bytes in two's complement, and for a float16 that is some weight over 127

    @property
    def numbers(self) -> int:
        return 8 * self.size // self.bits


Field: TypeAlias = tuple[Plane, ...]  # which hold the low bits of its numbers, and then the higher
Record: TypeAlias = tuple[Field, ...]
_Piece: TypeAlias = tuple[int, int, int]  # a block's start and stop in a field's numbers, and its row length


def size_of(record: Record) -> int:
    return sum(plane.size for field in record for plane in field)


@lru_cache
def is_sound(record: Record) -> bool:
    """Return whether its planes hold each byte once, and each field's numbers are a byte or a float16."""
    end = 0
    for plane in sorted(plane for field in record for plane in field):
        is_known = plane.bits in (1, 2, 4, 8) or (plane.bits, plane.size) == (16, 2)
        is_whole = plane.size > 0 and plane.stride > 0 and plane.size % plane.stride == 0
        if not (is_known and is_whole and plane.offset == end and plane.mapped <= (plane.bits >= 8)):
            return False
        end += plane.size
    joined = [field for field in record if len(field) != 1]
    return 0 < end <= _MOST_BYTES and all(
        len({plane.numbers for plane in field}) == 1 and sum(plane.bits for plane in field) <= 8
        for field in joined
    )


def encode_records(data: Array, record: Record, row_bytes: int) -> bytes:
    """Code bytes that are whole rows of whole records."""
    size = size_of(record)
    count, per_row = len(data) // size, row_bytes // size
    has_classes = _can_have_classes(record) and count >= _FEWEST_FOR_CLASSES
    has_classes = has_classes and record[-1][0].numbers <= _MOST_CODES_FOR_CLASSES
    fields: list[Array] = []
    blocks: list[bytes] = []
    for field in record:
        scales = fields[0] if has_classes and field is record[-1] else None
        order, pieces = _arrange(field, count, per_row, scales)
        numbers = np.zeros(count * field[0].numbers, _dtype_of(field))
        for plane in _native_planes(field):
            _native.unpack_plane(data, size, order, plane, as_bytes(numbers))
        _map(numbers, field, back=False)
        fields.append(numbers)
        blocks += (encode_block(numbers[start:stop], row_length) for start, stop, row_length in pieces)
    return bytes([has_classes]) + b"".join(_SIZE.pack(len(block)) + block for block in blocks)


def decode_records(data: Array, block: Array, record: Record, row_bytes: int) -> None:
    """Fill `data` with the bytes that `encode_records` coded."""
    size = size_of(record)
    if row_bytes % size or len(data) % row_bytes or not len(block) or block[0] > _can_have_classes(record):
        raise CorruptError("a block of records is malformed")
    count, per_row, blocks = len(data) // size, row_bytes // size, _blocks(block[1:])
    fields: list[Array] = []
    for field in record:
        scales = fields[0] if block[0] and field is record[-1] else None
        order, pieces = _arrange(field, count, per_row, scales)
        numbers = np.empty(count * field[0].numbers, _dtype_of(field))
        for start, stop, row_length in pieces:
            decode_into(numbers[start:stop], next(blocks, b""), row_length)
        fields.append(numbers.copy() if field[0].bits == 16 else numbers)
        _map(numbers, field, back=True)
        for plane in _native_planes(field):
            _native.pack_plane(as_bytes(numbers), size, order, plane, data)
    if next(blocks, None) is not None:
        raise CorruptError("a block of records is too long")


def _dtype_of(field: Field) -> DType:
    """Return the dtype to code a field in. As floats, small codes skip a futile search for a predictor."""
    plane = field[0]
    if plane.bits == 16:
        return DTYPES["float16"]
    are_codes = plane.bits == 8 and not plane.mapped and (plane.size > _MOST_SCALE_BYTES or not plane.offset)
    return DTYPES["uint8" if are_codes else "float8_e4m3fn"]


def _native_planes(field: Field) -> Iterator[_native.Plane]:
    shifts = accumulate((plane.bits for plane in field), initial=0)
    for plane, shift in zip(field, shifts, strict=False):
        yield _native.Plane(plane.offset, plane.size, min(plane.bits, 8), plane.stride, shift)


def _map(numbers: Array, field: Field, back: bool) -> None:
    """Turn two's complement into sign and magnitude, which has half the symbols, or back, in place."""
    if field[0].mapped and field[0].bits == 8:
        _native.flip_negatives(as_bytes(numbers))
    elif field[0].mapped:
        words = numbers.view(np.uint16)
        words[:] = words & 0xFC00 | _mantissa_maps()[back][words & 0x3FF]


@cache
def _mantissa_maps() -> tuple[Array, Array]:
    """Return a map and its inverse. It gives the 128 mantissas of a bfloat16 / 127 three low zero bits."""
    reached = sorted({4, *((2048 * step + 127) // 254 for step in range(127))})
    others = np.setdiff1d(np.arange(1024), reached).reshape(128, 7)
    back = np.column_stack([reached, others]).reshape(-1)
    return np.argsort(back).astype(np.uint16), back.astype(np.uint16)


def _arrange(field: Field, count: int, per_row: int, scales: Array | None) -> tuple[Array, list[_Piece]]:
    """Return the order of the records for a field, and the blocks that its numbers are cut into."""
    numbers = field[0].numbers
    if scales is None:
        return np.arange(count, dtype=np.uint32), [*_pieces(0, count * numbers, per_row * numbers)]
    ends = _native.order_by_class(as_bytes(scales), per_row, order := np.empty(count, np.uint32))
    bounds = pairwise(end * numbers for end in (0, *ends))
    pieces = [piece for start, stop in bounds for piece in _pieces(start, stop, MAX_ROW_LENGTH)]
    return order, pieces


def _can_have_classes(record: Record) -> bool:
    return len(record) > 1 and record[0][0].bits == 16


def _pieces(start: int, stop: int, row_length: int) -> Iterator[_Piece]:
    row_length = min(row_length, MAX_ROW_LENGTH)
    step = MAX_BLOCK_VALUES // row_length * row_length
    return ((first, min(first + step, stop), row_length) for first in range(start, stop, step))


def _blocks(data: Array) -> Iterator[Array]:
    while len(data):
        if len(data) < _SIZE.size or (end := _SIZE.size + _SIZE.unpack_from(data.data)[0]) > len(data):
            raise CorruptError("a block of records is cut short")
        yield data[_SIZE.size : end]
        data = data[end:]
