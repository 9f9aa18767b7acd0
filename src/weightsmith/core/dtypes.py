"""Element types. A dtype is NumPy's, in native byte order; types under 8 bits take a byte each in memory."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from weightsmith.core.errors import UsageError

Array: TypeAlias = np.ndarray[Any, Any]
DType: TypeAlias = np.dtype[Any]

_FLOATS = (
    "float64 float32 float16 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz "
    "float8_e8m0fnu float6_e2m3fn float6_e3m2fn float4_e2m1fn"
)
_INTEGERS = "int64 int32 int16 int8 int4 int2 uint64 uint32 uint16 uint8 uint4 uint2"

DTYPES: dict[str, DType] = {
    name: np.dtype(getattr(ml_dtypes, name, name))
    for name in f"{_FLOATS} {_INTEGERS} complex128 complex64 bool".split()
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_FLOAT_TYPES = frozenset(DTYPES[name] for name in _FLOATS.split())
_INTEGER_TYPES = frozenset(DTYPES[name] for name in _INTEGERS.split())
_SHORT_NAMES = {
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
}


def dtype_named(name: str) -> DType:
    """Return the dtype that a user means by `name`."""
    key = name.strip().lower().removeprefix("torch.")
    try:
        return DTYPES[_SHORT_NAMES.get(key, key)]
    except KeyError:
        raise UsageError(f"Unknown dtype {name!r}. Choose one of: {', '.join(DTYPES)}.") from None


def name_of(dtype: DType) -> str:
    """Return `dtype.name` from a table, as it is slow enough to show when a file has many tensors."""
    return _NAMES.get(dtype) or dtype.name


def is_supported(dtype: DType) -> bool:
    return dtype in _NAMES


def is_float(dtype: DType) -> bool:
    """Return whether `dtype` is a real float type. `dtype.kind` does not tell for ml_dtypes' types."""
    return dtype in _FLOAT_TYPES


def is_integer(dtype: DType) -> bool:
    return dtype in _INTEGER_TYPES


def bits_of(dtype: DType) -> int:
    """Return the bits that one element takes in a file."""
    if dtype.itemsize > 1 or dtype == np.bool_:
        return 8 * dtype.itemsize
    return int(ml_dtypes.finfo(dtype).bits if is_float(dtype) else ml_dtypes.iinfo(dtype).bits)


def as_bytes(array: Array) -> Array:
    """Return the C-order bytes of `array` as a flat uint8 array, with no copy if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def as_float32(values: Array) -> Array:
    """Return the values as float32, with no copy if none is needed, and by a quick way for bfloat16."""
    if values.dtype == DTYPES["bfloat16"]:
        widened: Array = np.left_shift(values.view(np.uint16), 16, dtype=np.uint32)
        return widened.view(np.float32)
    return values.astype(np.float32, copy=False)


def round_to(values: Array, dtype: DType) -> Array:
    """Round real `values` once, ties to even, to a float type. Overflow is as in `astype`, but quiet."""
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype.itemsize >= 4 or dtype == np.float16 or np.can_cast(values.dtype, np.float32):
            return values.astype(dtype, copy=False)
        # ml_dtypes narrows through float32, which rounds twice. Rounding to odd there makes that harmless.
        narrow = values.astype(np.float32)
        inexact = (narrow != values) & ~np.isnan(narrow)
        bits = narrow.view(np.uint32)
        bits -= inexact & (np.abs(narrow) > np.abs(values))
        bits |= inexact
        return narrow.astype(dtype)


def pack_bits(values: Array) -> Array:
    """Return elements of under 8 bits as uint8, packed from the lowest bit up."""
    planes = np.unpackbits(as_bytes(values)[:, None], axis=1, count=bits_of(values.dtype), bitorder="little")
    return np.packbits(planes, bitorder="little")


def unpack_bits(data: Array, dtype: DType, skip_bits: int, count: int) -> Array:
    """Invert `pack_bits`, for `count` elements that start `skip_bits` into `data`."""
    bits = bits_of(dtype)
    planes = np.unpackbits(data, bitorder="little")[skip_bits : skip_bits + count * bits]
    return np.packbits(planes.reshape(count, bits), axis=1, bitorder="little").reshape(count).view(dtype)
