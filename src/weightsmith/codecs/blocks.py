"""The native lossless coder, one block at a time."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache

import ml_dtypes
import numpy as np

from weightsmith.codecs import _native
from weightsmith.core.dtypes import Array, DType, as_bytes, bits_of, is_float

CorruptError = _native.CorruptError
crc32c = _native.crc32c
decode_checked = _native.decode_checked

MAX_BLOCK_VALUES = 1 << 20
MAX_ROW_LENGTH = 1 << 16
_FLAT_ROW_LENGTH = 1024  # a long vector is cut into rows, as its scale may drift along it


@lru_cache(maxsize=4096)
def block_layout(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the values in each block of a tensor but its last, and the values in a row.

    A row is as many trailing axes as fit, but never the first axis. Blocks are whole rows, and about equal.
    """
    shape = tuple(n for n in shape if n != 1)
    size = math.prod(shape)
    tails = (math.prod(shape[axis:]) for axis in range(1, len(shape)))
    row_length = next((n for n in tails if n <= MAX_ROW_LENGTH), min(size, _FLAT_ROW_LENGTH)) or 1
    rows = -(-size // row_length) or 1
    blocks = -(-rows // (MAX_BLOCK_VALUES // row_length))
    return -(-rows // blocks) * row_length, row_length


def coded_as(dtype: DType, shape: Sequence[int]) -> tuple[DType, tuple[int, ...]]:
    """Return the dtype and shape that the coder sees: a complex number is a pair of floats."""
    if dtype.kind == "c":
        return np.dtype(f"f{dtype.itemsize // 2}"), (*shape, 2)
    return dtype, tuple(shape)


@cache
def number_type(dtype: DType) -> tuple[int, _native.Kind, int]:
    """Return a real dtype as the native coder takes it: bytes, kind and mantissa bits."""
    if bits_of(dtype) >= 8 and is_float(dtype) and ml_dtypes.finfo(dtype).nmant:
        return dtype.itemsize, _native.Kind.FLOAT, int(ml_dtypes.finfo(dtype).nmant)
    return dtype.itemsize, _native.Kind.SIGNED if dtype.kind == "i" else _native.Kind.UNSIGNED, 0


def encode_block(values: Array, row_length: int, base: Array | None = None) -> bytes:
    """Code up to `MAX_BLOCK_VALUES` real values, predicting them from `base` where that helps."""
    base_bytes = None if base is None else as_bytes(base)
    return _native.encode_block(as_bytes(values), *number_type(values.dtype), row_length, base_bytes)


def decode_block(
    data: bytes | Array, dtype: DType, count: int, row_length: int, base: Array | None = None
) -> Array:
    """Invert `encode_block`. Damage may raise `CorruptError`, but only a checksum catches all of it."""
    return decode_into(np.empty(count, dtype), data, row_length, base)


def decode_into(values: Array, data: bytes | Array, row_length: int, base: Array | None = None) -> Array:
    base_bytes = None if base is None else as_bytes(base)
    _native.decode_block(data, values.itemsize, row_length, base_bytes, values.view(np.uint8))
    return values
