"""Fixed point: a value x becomes the integer round(x * scale), and comes back as that integer / scale.

The arithmetic is float64 whatever the stored dtype, ties go to even, and the result is rounded once.
"""

import decimal
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from weightsmith.core.dtypes import Array, DType, name_of, round_to
from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.parallel import ordered_map
from weightsmith.core.tensor import Tensor

_INT32_MIN, _INT32_MAX = -(2**31), 2**31 - 1


def check_scale(scale: float | str) -> float:
    """Return `scale` as a float, if it is positive and finite."""
    try:
        number = float(scale)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 < number < math.inf:
        raise UsageError(f"A scale must be a positive, finite number such as 256 or 1e6, not {scale!r}.")
    return number


def to_integers(values: Array, scale: float) -> Array:
    """Return round(values * scale), as float64 so that NaN and infinity survive."""
    with np.errstate(over="ignore", invalid="ignore"):
        products = values.astype(np.float64)
        products *= scale
        np.rint(products, out=products)
    return products


def from_integers(integers: Array, scale: float, dtype: DType) -> Array:
    """Return integers / scale, rounded once to `dtype`."""
    with np.errstate(over="ignore", invalid="ignore"):
        return round_to(np.divide(integers, scale, dtype=np.float64), dtype)


def quantize_values(values: Array, scale: float) -> Array:
    """Return round(values * scale) / scale in the same dtype. NaN and infinity keep their very bits."""
    result = from_integers(to_integers(values, scale) + 0.0, scale, values.dtype)  # integers have one zero
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(values)
    return result if finite.all() else np.where(finite, result, values)


@dataclass(frozen=True, slots=True)
class Extent:
    """The least and greatest finite values of a tensor (0 if it has none), and how many are not finite."""

    dtype: DType
    low: float
    high: float
    non_finite: int

    @property
    def peak(self) -> float:
        return self.low if -self.low > self.high else self.high


def extent_of(tensor: Tensor) -> Extent:
    low, high, non_finite = math.inf, -math.inf, 0
    for chunk in tensor.chunks():
        with np.errstate(invalid="ignore"):
            values = chunk.astype(np.float32) if chunk.itemsize < 4 else chunk  # narrow types reduce slowly
            if not (finite := np.isfinite(values)).all():
                values = values[finite]
        non_finite += chunk.size - values.size
        if values.size:
            low, high = min(low, float(values.min())), max(high, float(values.max()))
    return Extent(tensor.dtype, *((low, high) if low <= high else (0.0, 0.0)), non_finite)


def extents_of(tensors: Mapping[str, Tensor], threads: int | None = None) -> dict[str, Extent]:
    return dict(zip(tensors, ordered_map(extent_of, tensors.values(), threads), strict=True))


def check_extents(extents: Mapping[str, Extent], scale: float, label: str = "") -> None:
    """Refuse a scale at which a value of the file `label` overflows int32, or later its own dtype."""
    where = f"{label}: " if label else ""
    for name, extent in sorted(extents.items(), key=lambda item: -abs(item[1].peak)):
        low, high = ends = to_integers(np.array([extent.low, extent.high]), scale)
        if low < _INT32_MIN or high > _INT32_MAX:
            largest = _rounded_down(_INT32_MAX / abs(extent.peak))
            raise InputError(
                f"{where}tensor {name!r} holds {extent.peak:g}, which overflows int32 at scale {scale:g}. "
                f"The largest scale that fits is {largest}. Use that, or --exclude the tensor."
            )
        for value, end in zip((extent.low, extent.high), ends, strict=True):
            if not np.isfinite(from_integers(np.array([end]), scale, extent.dtype)).all():
                raise InputError(
                    f"{where}tensor {name!r} holds {value:g}, which at scale {scale:g} rounds to "
                    f"{float(end) / scale:g}, and {name_of(extent.dtype)} cannot hold that. "
                    "Use a larger scale, or --exclude the tensor."
                )


def _rounded_down(scale: float) -> str:
    """Return a short number that is never more than `scale`, to be pasted into the command."""
    if 1e4 <= scale < 1e15:
        return str(math.floor(scale))
    return f"{decimal.Context(prec=5, rounding=decimal.ROUND_DOWN).create_decimal(scale):g}"
