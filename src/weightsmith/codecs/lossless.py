"""An archive's lossless block: the smallest of a plain one, one of records, and a zstd frame."""

import numpy as np

from weightsmith.codecs import _native, zstd
from weightsmith.codecs.blocks import decode_into, encode_block
from weightsmith.codecs.records import Plane, Record, decode_records, encode_records, size_of
from weightsmith.core.dtypes import Array, as_bytes, is_integer
from weightsmith.core.tensor import Tensor

_ZSTD, _RECORDS = b"\x09", b"\x0a"  # the first bytes of the modes that the native coder lacks
_SMALL = 16 << 10  # bytes, which are quick to code in every way
_SAMPLED = 16 << 10  # values


def encode_smallest(values: Array, row_length: int, base: Array | None, record: Record | None) -> bytes:
    data, row_bytes, blocks = as_bytes(values), row_length * values.itemsize, []
    if record and row_bytes % size_of(record) == 0 and len(data) % row_bytes == 0:
        blocks.append(_RECORDS + encode_records(data, record, row_bytes))
    is_plain_integer = is_integer(values.dtype) and not blocks
    if not blocks or len(blocks[0]) >= len(data) or len(data) <= _SMALL or base is not None:
        blocks.insert(0, encode_block(values, row_length, base))
    if len(data) <= _SMALL or is_plain_integer or _native.has_repeats(data, values.itemsize, row_length):
        blocks.append(_ZSTD + zstd.compress(data.data, quick=len(data) > _SMALL))
    return min(blocks, key=len)


def decode_any(
    values: Array, data: Array, row_length: int, base: Array | None, record: Record | None
) -> Array:
    """Decode a block of any lossless mode into `values`, and return them."""
    mode, out = data[:1].tobytes(), values.view(np.uint8)
    if mode == _ZSTD:
        out[:] = np.frombuffer(zstd.decompress(data[1:], len(out)), np.uint8)
    elif mode == _RECORDS and record:
        decode_records(out, data[1:], record, row_length * values.itemsize)
    else:
        decode_into(values, data, row_length, base)
    return values


def packing_of(tensor: Tensor) -> Record | None:
    """Return a record for integers that are really packed codes of 4 or 8 bits, whose bytes look alike."""
    width = tensor.dtype.itemsize
    if not is_integer(tensor.dtype) or width == 1 or tensor.nbytes <= _SMALL:
        return None
    start = max(0, tensor.size - _SAMPLED) // 2
    values = tensor.read(start, min(tensor.size, start + _SAMPLED))
    sample = as_bytes(values)
    counts = np.stack([np.bincount(sample[place::width], minlength=256) for place in range(width)])
    lowest, highest = _entropy(counts[0]), _entropy(counts[-1])
    if highest < 0.9 * lowest or highest < 1:
        return None
    pairs = counts.sum(0).reshape(16, 16)
    if 8 * len(encode_smallest(values, len(values), None, None)) < 0.97 * len(sample) * _entropy(pairs):
        return None  # the bytes of a value go together, as those of a hash that recurs
    are_nibbles = _entropy(pairs) > 1.99 * _entropy(pairs.sum(0) + pairs.sum(1))
    return ((Plane(0, width, 4 if are_nibbles else 8),),)


def _entropy(counts: Array) -> float:
    shares = counts[counts > 0] / counts.sum()
    return float(-shares @ np.log2(shares))
