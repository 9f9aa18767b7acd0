"""torch's names for element types."""

from weightsmith.core.dtypes import DTYPES, DType
from weightsmith.core.errors import UnfamiliarError

# Types with a storage class of their own. Newer ones lie in an UntypedStorage, and the tensor names them.
TYPED_STORAGES = {
    "DoubleStorage": DTYPES["float64"],
    "FloatStorage": DTYPES["float32"],
    "HalfStorage": DTYPES["float16"],
    "BFloat16Storage": DTYPES["bfloat16"],
    "LongStorage": DTYPES["int64"],
    "IntStorage": DTYPES["int32"],
    "ShortStorage": DTYPES["int16"],
    "CharStorage": DTYPES["int8"],
    "ByteStorage": DTYPES["uint8"],
    "BoolStorage": DTYPES["bool"],
    "ComplexDoubleStorage": DTYPES["complex128"],
    "ComplexFloatStorage": DTYPES["complex64"],
}
UNTYPED = {
    name: DTYPES[name]
    for name in (
        *("uint16", "uint32", "uint64"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    )
}
# Quantised storages that hold several codes in a byte.
PACKED_STORAGES = {"QUInt4x2Storage": DTYPES["uint4"], "QUInt2x4Storage": DTYPES["uint2"]}
# Types that NumPy cannot express, which are read as their bits.
RAW = {
    "complex32": DTYPES["uint32"],
    "bits16": DTYPES["uint16"],
    **dict.fromkeys(("float4_e2m1fn_x2", "bits1x8", "bits2x4", "bits4x2", "bits8"), DTYPES["uint8"]),
    **{f"{kind}{bits}": DTYPES[f"{kind}8"] for kind in ("int", "uint") for bits in range(1, 8)},
}

_STORAGES = {
    **TYPED_STORAGES,
    **dict.fromkeys(
        ("UntypedStorage", "_UntypedStorage", "QUInt8Storage", *PACKED_STORAGES), DTYPES["uint8"]
    ),
    "QInt8Storage": DTYPES["int8"],
    "QInt32Storage": DTYPES["int32"],
}
_ELEMENTS = {**{dtype.name: dtype for dtype in TYPED_STORAGES.values()}, **UNTYPED, **RAW}


def storage_dtype(kind: str, label: str) -> DType:
    """Return the dtype in whose elements the storage class `kind` counts."""
    return _known(_STORAGES, kind, label)


def element_dtype(name: str, label: str) -> DType:
    return _known(_ELEMENTS, name, label)


def _known(table: dict[str, DType], name: str, label: str) -> DType:
    if name not in table:
        raise UnfamiliarError(f"{label} has a tensor of the unknown type {name!r}. Upgrade Weightsmith.")
    return table[name]
