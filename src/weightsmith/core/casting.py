"""Lazy casts between floating-point types that never turn a number into something else."""

import ml_dtypes
import numpy as np

from weightsmith.core.dtypes import Array, DType, name_of, round_to
from weightsmith.core.errors import InputError
from weightsmith.core.tensor import Tensor, map_values

_REMEDY = "Choose a dtype with more range, or leave the tensor out."


def cast(name: str, tensor: Tensor, dtype: DType, remedy: str = _REMEDY) -> Tensor:
    """`tensor` rounded once to a signed float type of 8 bits or more.

    Reading it raises at a finite value that overflows, and at an infinity if the type has none.
    """

    def rounded(values: Array) -> Array:
        result = round_to(values, dtype)
        with np.errstate(invalid="ignore"):
            if not np.isfinite(result).all():
                lost = np.where(np.isnan(result), ~np.isnan(values), np.isinf(result) & np.isfinite(values))
                if lost.any():
                    raise _overflow(name, float(values[lost][0]), dtype, remedy)
        return result

    return tensor if tensor.dtype == dtype else map_values(tensor, rounded, dtype)


def _overflow(name: str, value: float, dtype: DType, remedy: str) -> InputError:
    return InputError(
        f"Tensor {name!r} holds {value:g}, which overflows {name_of(dtype)}: its largest value is "
        f"{float(ml_dtypes.finfo(dtype).max):g}. {remedy}"
    )
