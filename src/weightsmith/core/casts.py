"""Lazy casts between floating-point types that never turn a number into something else."""

import ml_dtypes
import numpy as np

from weightsmith.core.dtypes import Array, DType, as_float32, name_of, round_to
from weightsmith.core.errors import InputError
from weightsmith.core.tensor import Tensor, map_values

_REMEDY = "Choose a dtype with more range, or leave the tensor out."


def cast(name: str, tensor: Tensor, dtype: DType, remedy: str = _REMEDY) -> Tensor:
    """Return a lazy tensor whose values are `narrowed` when they are read."""
    if tensor.dtype == dtype:
        return tensor
    return map_values(tensor, lambda values: narrowed(name, values, dtype, remedy), dtype)


def narrowed(name: str, values: Array, dtype: DType, remedy: str = _REMEDY) -> Array:
    """Return `values` rounded once to a signed float type of 8 bits or more.

    Raises at a finite value that overflows, and at an infinity if the type has none.
    """
    result = round_to(values, dtype)
    with np.errstate(invalid="ignore"):
        if not np.isfinite(as_float32(result) if dtype == ml_dtypes.bfloat16 else result).all():
            lost = np.where(np.isnan(result), ~np.isnan(values), np.isinf(result) & np.isfinite(values))
            if lost.any():
                raise _overflow(name, float(values[lost][0]), dtype, remedy)
    return result


def _overflow(name: str, value: float, dtype: DType, remedy: str) -> InputError:
    return InputError(
        f"Tensor {name!r} holds {value:g}, which overflows {name_of(dtype)}: its largest value is "
        f"{float(ml_dtypes.finfo(dtype).max):g}. {remedy}"
    )
