"""Bare Exp-Golomb streams: the codes one after another, first bit highest, padded with zeros to a byte."""

from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from weightsmith.codecs import _native
from weightsmith.core.dtypes import Array, as_bytes
from weightsmith.core.errors import InputError, UsageError

# "h264" codes 0, 1, -1, 2, -2 as 0, 1, 2, 3, 4. "sign-bit" codes the size and then a sign bit, for zero too.
Signed: TypeAlias = Literal["h264", "sign-bit"] | None

MAX_ORDER = 31
_FORMS = {
    None: _native.SignForm.UNSIGNED,
    "h264": _native.SignForm.H264,
    "sign-bit": _native.SignForm.SIGN_BIT,
}


def encode(values: ArrayLike, order: int = 0, signed: Signed = None) -> bytes:
    """Code integers, in C order. They must fit uint32, or int32 if `signed`."""
    return _native.golomb_encode(_words(values, signed), order, _form(order, signed))


def bit_length(values: ArrayLike, order: int = 0, signed: Signed = None) -> int:
    """Return the bits that `encode` writes before its padding."""
    return _native.golomb_bits(_words(values, signed), order, _form(order, signed))


def decode(data: bytes | Array, count: int, order: int = 0, signed: Signed = None) -> Array:
    """Return the first `count` values of a stream, as uint32, or int32 if `signed`."""
    form = _form(order, signed)
    if not 0 <= count <= 8 * len(data):
        raise InputError(f"A stream of {len(data):,} bytes cannot hold {count:,} values.")
    values = np.empty(count, np.int32 if signed else np.uint32)
    try:
        _native.golomb_decode(data, order, form, values.view(np.uint8))
    except _native.CorruptError as error:
        raise InputError(f"The stream is damaged, or of another order or signed form: {error}.") from None
    return values


def best_order(values: Array, signed: Signed) -> int:
    """Return the order that codes `values` in the fewest bits. As it rises, they fall and then climb."""
    order, bits = 0, bit_length(values, 0, signed)
    while order < MAX_ORDER and (more := bit_length(values, order + 1, signed)) < bits:
        order, bits = order + 1, more
    return order


def _form(order: int, signed: Signed) -> _native.SignForm:
    if not 0 <= order <= MAX_ORDER:
        raise UsageError(f"The Exp-Golomb order must be from 0 to {MAX_ORDER}, not {order}.")
    if signed not in _FORMS:
        raise UsageError(f"The signed form must be 'h264', 'sign-bit' or None, not {signed!r}.")
    return _FORMS[signed]


def _words(values: ArrayLike, signed: Signed) -> Array:
    array = np.asarray(values)
    dtype = np.dtype(np.int32 if signed else np.uint32)
    if array.size and not np.can_cast(array.dtype, dtype):
        if array.dtype.kind not in "iu":
            raise InputError(f"Exp-Golomb codes integers of up to 32 bits, not {array.dtype}.")
        for value in (int(array.min()), int(array.max())):
            if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
                remedy = " Choose a signed form." if value < 0 and not signed else ""
                raise InputError(f"The value {value:,} does not fit {dtype}.{remedy}")
    return as_bytes(array.astype(dtype, copy=False))
