"""Coding one array in memory."""

import numpy as np
from numpy.typing import ArrayLike

from weightsmith.codecs.arrays import encode_at_scale, encode_lossless, native_array
from weightsmith.codecs.grid import GRID_TYPES
from weightsmith.core.dtypes import is_float
from weightsmith.core.tensor import ArrayTensor
from weightsmith.shrink.fixed_point import check_extents, check_scale, extent_of, quantize_values
from weightsmith.steps.tensors import without_torch


def encode(array: ArrayLike, *, scale: float | None = None, threads: int | None = None) -> bytes:
    """Return an array or torch tensor as bytes, which `decode` turns into an array like it.

    With `scale`, floats come back as round(x * scale) / scale. The bytes do not depend on `threads`.
    """
    array = without_torch("array", array)
    if scale is None:
        return encode_lossless(array, threads)
    scale, values = check_scale(scale), native_array(array)
    if not is_float(values.dtype):
        return encode_lossless(values, threads)
    check_extents({"array": extent_of(ArrayTensor(values))}, scale)
    if values.dtype in GRID_TYPES:
        return encode_at_scale(values, scale, threads)
    return encode_lossless(quantize_values(np.ravel(values), scale).reshape(values.shape), threads)
