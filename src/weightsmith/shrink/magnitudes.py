"""Zeroing the smallest weights: below a threshold, or within each run of M along the input axis."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from weightsmith.core.dtypes import DTYPES, Array, DType
from weightsmith.core.parallel import batched, ordered_map
from weightsmith.core.tensor import ComputedTensor, Tensor, map_values

_Batch: TypeAlias = list[tuple[Tensor, int, int]]

_BATCH_VALUES = 1 << 20
_DIGIT_BITS = 16


def threshold_for(tensors: Sequence[Tensor], sparsity: float, threads: int | None = 1) -> float:
    """Return the magnitude at index int(n * sparsity) of all n in ascending order. NaN sorts last.

    Magnitudes sort as their bit patterns do, so each pass over the data counts the next 16 bits of those that
    still match. That is one pass for 16-bit weights and two for float32, in bounded memory.
    """
    total = sum(tensor.size for tensor in tensors)
    rank = min(int(total * sparsity), total - 1)
    dtype = _common_type(tensors)
    if total <= _BATCH_VALUES:
        key = int(np.partition(_keys([(t, 0, t.size) for t in tensors], dtype), rank)[rank])
    else:
        key = 0
        for shift in reversed(range(0, 8 * dtype.itemsize, _DIGIT_BITS)):
            counts = _count_digits(tensors, dtype, key, shift, threads)
            digit = int(np.searchsorted(np.cumsum(counts), rank, "right"))
            rank -= int(counts[:digit].sum())
            key = key << _DIGIT_BITS | digit
    return float(np.array(key, f"u{dtype.itemsize}").view(dtype))


def zero_below(tensor: Tensor, threshold: float) -> Tensor:
    """Return a lazy tensor in which magnitudes strictly below `threshold` are zero."""
    exact = np.float64(threshold)  # a Python float would be rounded to the array's type
    return map_values(tensor, lambda values: _zeroed(values, _magnitudes(values) < exact))


def keep_largest(tensor: Tensor, kept: int, run: int, axis: int) -> Tensor:
    """Return a lazy tensor that keeps the `kept` largest magnitudes of each `run` along `axis`.

    `run` must divide the axis. Of equal magnitudes, the earlier is kept.
    """
    inner = math.prod(tensor.shape[axis + 1 :])
    slab = run * inner  # the shortest range that holds only whole runs

    def compute(start: int, stop: int) -> Array:
        first = start - start % slab
        values = tensor.read(first, stop + -stop % slab).reshape(-1, run, inner)
        order = np.argsort(-_magnitudes(values), axis=1, kind="stable")
        dropped = np.zeros(values.shape, bool)
        np.put_along_axis(dropped, order[:, kept:], True, axis=1)
        return _zeroed(values, dropped).reshape(-1)[start - first : stop - first]

    pruned = ComputedTensor(tensor.dtype, tensor.shape, compute)
    pruned.usage, pruned.chunk_bytes = tensor.usage, tensor.chunk_bytes
    return pruned


def _magnitudes(values: Array) -> Array:
    return np.abs(values if values.itemsize >= 4 else values.astype(np.float32))


def _zeroed(values: Array, dropped: Array) -> Array:
    """Zero values through their bit patterns, so that what stays is untouched in any type."""
    zeroed: Array = (values.view(f"u{values.itemsize}") * ~dropped).view(values.dtype)
    return zeroed


def _common_type(tensors: Sequence[Tensor]) -> DType:
    """Return the narrowest type of 16 bits or more that holds every value exactly."""
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) == 1 and tensors[0].dtype.itemsize >= 2:
        return tensors[0].dtype
    return DTYPES["float64" if DTYPES["float64"] in dtypes else "float32"]


def _keys(batch: _Batch, dtype: DType) -> Array:
    """Return the bit patterns of the values in `dtype`, without their signs."""
    parts = [tensor.read(start, stop).astype(dtype, copy=False) for tensor, start, stop in batch]
    keys = np.concatenate(parts).view(f"u{dtype.itemsize}")
    keys &= np.iinfo(keys.dtype).max >> 1
    return keys


def _count_digits(
    tensors: Sequence[Tensor], dtype: DType, prefix: int, shift: int, threads: int | None
) -> Array:
    """Return how often each digit occurs at `shift`, among the keys whose higher bits are `prefix`."""

    def count(batch: _Batch) -> Array:
        keys = _keys(batch, dtype)
        if shift + _DIGIT_BITS < 8 * dtype.itemsize:
            keys = keys[keys >> (shift + _DIGIT_BITS) == prefix]
        return np.bincount((keys >> shift).astype(np.uint16), minlength=1 << _DIGIT_BITS)

    # Small tensors are gathered, as each batch costs a whole histogram.
    ranges = ((tensor, *span) for tensor in tensors for span in tensor.ranges())
    batches = batched(ranges, lambda each: each[2] - each[1], _BATCH_VALUES)
    return sum(ordered_map(count, batches, threads), np.zeros(1 << _DIGIT_BITS, np.int64))
