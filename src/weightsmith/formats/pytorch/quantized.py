"""torch's quantised tensors, read as float32 with the arithmetic of its `dequantize`."""

import math

import numpy as np

from weightsmith.core.dtypes import DTYPES, Array
from weightsmith.core.tensor import ComputedTensor, Role, Tensor, Usage

# Channel numbers and float64 products take several times the room of the values.
_CHUNK_BYTES = 1 << 20


def per_tensor(codes: Tensor, scale: float, zero_point: int) -> Tensor:
    def compute(start: int, stop: int) -> Array:
        steps = (codes.read(start, stop).astype(np.int64) - zero_point).astype(np.float32)
        with np.errstate(all="ignore"):
            return steps * np.float32(scale)

    return _marked(ComputedTensor(DTYPES["float32"], codes.shape, compute))


def per_channel(codes: Tensor, scales: Tensor, zero_points: Tensor, axis: int) -> Tensor:
    run = math.prod(codes.shape[axis + 1 :])

    def compute(start: int, stop: int) -> Array:
        channels = np.arange(start, stop) // run % codes.shape[axis]
        with np.errstate(all="ignore"):
            zeros = zero_points.numpy().astype(np.float32)[channels]
            steps = codes.read(start, stop).astype(np.float32) - zeros
            values: Array = (steps * scales.numpy()[channels]).astype(np.float32)
        return values

    return _marked(ComputedTensor(DTYPES["float32"], codes.shape, compute))


def _marked(tensor: Tensor) -> Tensor:
    tensor.usage = Usage(role=Role.QUANTIZED)
    tensor.chunk_bytes = _CHUNK_BYTES
    return tensor
