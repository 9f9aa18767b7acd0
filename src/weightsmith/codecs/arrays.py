"""One array to bytes and back, in memory. docs/format.md specifies the bytes."""

import math
import struct
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from weightsmith.codecs import _native
from weightsmith.codecs.blocks import (
    MAX_BLOCK_VALUES,
    MAX_ROW_LENGTH,
    CorruptError,
    block_layout,
    coded_as,
    crc32c,
    number_type,
)
from weightsmith.codecs.grid import Grid, decode_snapped, encode_snapped, snap
from weightsmith.core.dtypes import DTYPES, Array, DType, as_bytes, is_supported, name_of
from weightsmith.core.errors import InputError
from weightsmith.core.parallel import keep_freed_blocks, ordered_map, thread_count

_MAGIC = b"WSA"
_VERSION = 2  # of lossless arrays. Those of grid blocks have version 1.
# Magic, version, lossy, name bytes, dimensions, block values, row length.
_HEADER = struct.Struct("<3sBBBBII")
_FRAME = struct.Struct("<II")  # size, checksum


def encode_lossless(array: ArrayLike, threads: int | None) -> bytes:
    array = native_array(array)
    dtype, shape = coded_as(array.dtype, array.shape)
    block_values, row_length = block_layout(shape)
    header = _header(array.dtype, array.shape, False, block_values, row_length)
    keep_freed_blocks()
    return _native.encode_frames(
        header, as_bytes(array), *number_type(dtype), row_length, block_values, thread_count(threads)
    )


def encode_at_scale(array: Array, scale: float, threads: int | None) -> bytes:
    """Code round(array * scale), for an array of one of the grid's types."""
    block_values, row_length = block_layout(array.shape)
    flat = np.ascontiguousarray(array).reshape(-1)

    def frame(start: int) -> bytes:
        block = encode_snapped(snap(flat[start : start + block_values], Grid(row_length, divisor=scale)))
        return _FRAME.pack(len(block), crc32c(block)) + block

    frames = ordered_map(frame, range(0, flat.size, block_values), threads)
    return b"".join([_header(array.dtype, array.shape, True, block_values, row_length), *frames])


def decode(data: bytes | bytearray | memoryview, *, threads: int | None = None) -> Array:
    """Return the array that `encode` coded. Damaged data raises an error, and never gives wrong values."""
    data = memoryview(data).cast("B")
    if data[:3] != _MAGIC or len(data) < _HEADER.size:
        raise InputError("The data is truncated, or does not come from weightsmith.encode.")
    _, version, is_lossy, name_size, ndim, block_values, row_length = _HEADER.unpack_from(data)
    if version > _VERSION:
        raise InputError(f"The data is of version {version}, or damaged. Upgrade Weightsmith to read it.")
    start = _HEADER.size + name_size + 8 * ndim + 4
    try:
        dtype, shape = _parse_header(bytes(data[:start]))
        real, real_shape = coded_as(dtype, shape)
        if math.prod(real_shape) > block_values * ((len(data) - start) // (_FRAME.size + 1)):
            raise CorruptError("it is cut short")
        out = np.empty(shape, dtype)
        if is_lossy:
            _decode_lossy(np.frombuffer(data[start:], np.uint8), block_values, row_length, threads, out)
        else:
            count = thread_count(threads)
            _native.decode_frames(data[start:], real.itemsize, row_length, block_values, count, as_bytes(out))
    except CorruptError as error:
        raise InputError(f"The encoded array is damaged: {error}.") from None
    return out


def native_array(values: ArrayLike) -> Array:
    """Return `values` as an array of a supported dtype, in native byte order."""
    array = np.asarray(values)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if not is_supported(array.dtype):
        raise InputError(f"An array of {array.dtype} cannot be encoded: it must hold numbers or booleans.")
    return array


@lru_cache(maxsize=1024)
def _header(
    dtype: DType, shape: tuple[int, ...], is_lossy: bool, block_values: int, row_length: int
) -> bytes:
    name = name_of(dtype).encode()
    fields = _HEADER.pack(
        _MAGIC, 1 if is_lossy else _VERSION, is_lossy, len(name), len(shape), block_values, row_length
    )
    header = fields + name + struct.pack(f"<{len(shape)}Q", *shape)
    return header + crc32c(header).to_bytes(4, "little")


@lru_cache(maxsize=1024)
def _parse_header(header: bytes) -> tuple[DType, tuple[int, ...]]:
    _, _, _, name_size, ndim, block_values, row_length = _HEADER.unpack_from(header)
    name_end = _HEADER.size + name_size
    if len(header) != name_end + 8 * ndim + 4 or crc32c(header[:-4]) != int.from_bytes(header[-4:], "little"):
        raise CorruptError("its header does not match its checksum")
    dtype = DTYPES.get(header[_HEADER.size : name_end].decode("latin-1"))
    shape = struct.unpack_from(f"<{ndim}Q", header, name_end)
    fits = 0 < block_values <= MAX_BLOCK_VALUES and 0 < row_length <= MAX_ROW_LENGTH
    if dtype is None or not fits or ndim > 64 or math.prod(n or 1 for n in shape) >> 56:
        raise CorruptError("its header is malformed")
    return dtype, shape


def _decode_lossy(data: Array, block_values: int, row_length: int, threads: int | None, out: Array) -> None:
    frames = []
    for start in range(0, out.size, block_values):
        if len(data) < _FRAME.size:
            raise CorruptError("it is cut short")
        size, checksum = _FRAME.unpack_from(data.data)
        block, data = data[_FRAME.size :][:size], data[_FRAME.size + size :]
        if len(block) < size or crc32c(block) != checksum:
            raise CorruptError("a checksum does not match")
        frames.append((block, out.reshape(-1)[start : start + block_values]))
    if len(data):
        raise CorruptError("it has trailing bytes")

    def decode_frame(frame: tuple[Array, Array]) -> None:
        block, values = frame
        values[:] = decode_snapped(block, out.dtype, values.size, row_length)

    for _ in ordered_map(decode_frame, frames, threads):
        pass
