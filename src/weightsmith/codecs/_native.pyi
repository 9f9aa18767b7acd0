import enum
from typing import TypeAlias

from weightsmith.core.dtypes import Array

# Flat uint8 data. What is written to must be an array.
_Bytes: TypeAlias = bytes | memoryview | Array

class CorruptError(Exception): ...

class Kind(enum.Enum):
    UNSIGNED = 0
    SIGNED = 1
    FLOAT = 2

class SignForm(enum.Enum):
    UNSIGNED = 0
    H264 = 1
    SIGN_BIT = 2

class FloatType(enum.Enum):
    FLOAT16 = 0
    BFLOAT16 = 1
    FLOAT32 = 2
    FLOAT64 = 3

def encode_block(
    values: _Bytes,
    width: int,
    kind: Kind,
    mantissa_bits: int,
    row_length: int,
    base: _Bytes | None,
) -> bytes: ...
def decode_block(data: _Bytes, width: int, row_length: int, base: _Bytes | None, values: Array) -> None: ...
def decode_checked(data: _Bytes, records: Array, shapes: Array, values: Array) -> list[int]: ...
def encode_frames(
    prefix: _Bytes,
    values: _Bytes,
    width: int,
    kind: Kind,
    mantissa_bits: int,
    row_length: int,
    block_values: int,
    threads: int,
    /,
) -> bytes: ...
def decode_frames(
    data: _Bytes, width: int, row_length: int, block_values: int, threads: int, values: Array
) -> None: ...
def has_repeats(data: _Bytes, width: int, row_length: int, /) -> bool: ...
def crc32c(data: _Bytes, /) -> int: ...

class Plane:
    def __init__(self, offset: int, size: int, bits: int, stride: int, shift: int, /) -> None: ...

def unpack_plane(data: _Bytes, size: int, order: Array, plane: Plane, numbers: Array) -> None: ...
def pack_plane(numbers: _Bytes, size: int, order: Array, plane: Plane, data: Array) -> None: ...
def flip_negatives(numbers: Array) -> None: ...
def order_by_class(scales: _Bytes, per_row: int, order: Array) -> list[int]: ...
def golomb_bits(values: _Bytes, order: int, form: SignForm, /) -> int: ...
def golomb_encode(values: _Bytes, order: int, form: SignForm, /) -> bytes: ...
def golomb_decode(data: _Bytes, order: int, form: SignForm, values: Array) -> int: ...
def snap_to_grid(
    values: _Bytes, type: FloatType, rows: Array, columns: Array, divisor: float, integers: Array
) -> int: ...
def read_off_grid(
    integers: Array, type: FloatType, rows: Array, columns: Array, divisor: float, values: Array
) -> None: ...
def round_inputs(
    targets: Array, errors: Array, steps: Array, shares: Array, start: int, stop: int, low: float, high: float
) -> None: ...

class Storable:
    def __init__(self, low: float, high: float, digits: int, /) -> None: ...

class BlockGrid:
    def __init__(
        self,
        levels: list[float],
        scale: Storable,
        offset: Storable | None,
        firsts: list[float],
        seconds: list[float],
    ) -> None: ...

class Codebook:
    def __init__(self, entries: list[float], length: int, has_parity: bool) -> None: ...

def search_scales(
    grid: BlockGrid | Codebook,
    targets: Array,
    errors: Array,
    sides: Array,
    costs: Array,
    shares: Array | None,
    start: int,
    stop: int,
) -> None: ...
def usable_kernels() -> list[str]: ...
def choose_kernels(name: str, /) -> None: ...
