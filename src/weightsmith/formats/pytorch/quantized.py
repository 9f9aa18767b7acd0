"""torch's quantised tensors, read as float32 with the arithmetic of its `dequantize`."""

import math
from functools import partial

import numpy as np

from weightsmith.core.dtypes import DTYPES, Array
from weightsmith.core.tensor import ComputedTensor, Role, Tensor, Usage

# Channel numbers and float64 products take several times the room of the values.
_CHUNK_BYTES = 1 << 20


def per_tensor(codes: Tensor, scale: float, zero_point: int) -> Tensor:
    return _dequantized(codes, partial(_read_per_tensor, codes, scale, zero_point))


def per_channel(codes: Tensor, scales: Tensor, zero_points: Tensor, axis: int) -> Tensor:
    return _dequantized(codes, partial(_read_per_channel, codes, scales, zero_points, axis))


def _read_per_tensor(codes: Tensor, scale: float, zero_point: int, start: int, stop: int) -> Array:
    steps = (codes.read(start, stop).astype(np.int64) - zero_point).astype(np.float32)
    with np.errstate(all="ignore"):
        return steps * np.float32(scale)


def _read_per_channel(
    codes: Tensor, scales: Tensor, zero_points: Tensor, axis: int, start: int, stop: int
) -> Array:
    channels = np.arange(start, stop) // math.prod(codes.shape[axis + 1 :]) % codes.shape[axis]
    with np.errstate(all="ignore"):
        zeros = zero_points.numpy().astype(np.float32)[channels]
        steps = codes.read(start, stop).astype(np.float32) - zeros
        values: Array = (steps * scales.numpy()[channels]).astype(np.float32)
    return values


def _dequantized(codes: Tensor, read: "partial[Array]") -> Tensor:
    """Return the float32 tensor that `read` computes. It is a partial, so that the tensor can be pickled."""
    tensor = ComputedTensor(DTYPES["float32"], codes.shape, read)
    tensor.usage = Usage(role=Role.QUANTIZED)
    tensor.chunk_bytes = _CHUNK_BYTES
    return tensor
