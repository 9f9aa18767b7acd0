"""Many tensors as one vector, and back."""

from collections.abc import Iterable, Mapping

import numpy as np

from weightsmith.core.dtypes import DTYPES, Array, DType, is_float, is_integer, name_of, round_to
from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.tensor import Tensor


def flatten(tensors: Mapping[str, Tensor], dtype: DType | None = None) -> Array:
    """Return the values one after another. One that the vector's dtype cannot hold exactly is an error."""
    if dtype is None:
        dtype = _common_dtype(tensor.dtype for tensor in tensors.values() if tensor.size)
    vector = np.empty(sum(tensor.size for tensor in tensors.values()), dtype)
    done = 0
    for name, tensor in tensors.items():
        for chunk in tensor.chunks():
            converted, is_exact = _convert(chunk, dtype)
            if not is_exact.all():
                raise InputError(
                    f"Tensor {name!r} holds {chunk[is_exact.argmin()]}, which a {name_of(dtype)} vector "
                    "cannot hold exactly. Choose another dtype, or flatten the tensors of each dtype apart."
                )
            vector[done : (done := done + chunk.size)] = converted
    return vector


def unflatten(tensors: Mapping[str, Tensor], vector: Array) -> dict[str, Array]:
    """Cut `vector` into new arrays like `tensors`. Floats are rounded once; other changes are errors."""
    size = sum(tensor.size for tensor in tensors.values())
    if vector.shape != (size,):
        raise UsageError(f"These tensors need a vector of {size:,} values, not the shape {vector.shape}.")
    arrays = {}
    done = 0
    for name, tensor in tensors.items():
        values = vector[done : (done := done + tensor.size)]
        converted, is_kept = _convert(values, tensor.dtype)
        if is_float(tensor.dtype) or tensor.dtype.kind == "c":
            is_kept |= np.isfinite(converted) & (tensor.dtype.kind == "c" or np.isreal(values))
        if not is_kept.all():
            raise InputError(
                f"Tensor {name!r} is {name_of(tensor.dtype)}, which cannot hold {values[is_kept.argmin()]}. "
                "Round or clip that part of the vector."
            )
        arrays[name] = converted.reshape(tensor.shape).copy()
    return arrays


def _common_dtype(dtypes: Iterable[DType]) -> DType:
    distinct = set(dtypes) or {DTYPES["float32"]}
    return distinct.pop() if len(distinct) == 1 else np.result_type(*map(_standard, distinct))


def _standard(dtype: DType) -> DType:
    """Return one of NumPy's own dtypes that holds every value of `dtype`."""
    if dtype.type.__module__ == "numpy":
        return dtype
    return DTYPES["float32" if is_float(dtype) else "int8"]


def _convert(values: Array, dtype: DType) -> tuple[Array, Array]:
    """Return the values in `dtype`, and for each, whether it is still the same number."""
    if values.dtype == dtype:
        return values, np.ones(values.shape, bool)
    with np.errstate(all="ignore"):
        before = values.astype(_standard(values.dtype), copy=False)
        source = before if dtype.kind == "c" else before.real
        converted = round_to(source, dtype) if is_float(dtype) else source.astype(dtype)
        after = converted.astype(_standard(dtype), copy=False)
        is_same = (before == after) | ((before != before) & (after != after))
        # NumPy compares a 64-bit integer with a float by rounding it, so compare them as integers too.
        for whole, other in ((before, after), (after, before)):
            if is_integer(whole.dtype) and whole.itemsize == 8 and other.dtype.kind in "fc":
                in_range = other.real < np.float64(np.iinfo(whole.dtype).max + 1)
                is_same &= in_range & (other.real.astype(whole.dtype) == whole)
    return converted, is_same
