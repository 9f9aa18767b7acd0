"""The lossy codec: values are rounded to a grid, and its steps and their integers are coded.

A step is a constant, times a factor for the row, times one for the column. Each factor is stored as a small
integer, its *log scale*: four more make a doubling.
"""

import enum
import struct
from dataclasses import dataclass, replace

import numpy as np

from weightsmith.codecs import _native, golomb
from weightsmith.codecs.blocks import CorruptError, decode_block, encode_block
from weightsmith.core.dtypes import DTYPES, Array, DType, as_bytes
from weightsmith.core.log_scales import MAX_LOG_SCALE, factor_of

GRID_TYPES = {DTYPES[name.lower()]: member for name, member in _native.FloatType.__members__.items()}

_HEADER = struct.Struct("<Bdd")
_LOG_SCALE = DTYPES["int16"]
_INTEGER = DTYPES["int32"]
_PART_ROW_LENGTH = 4096  # for the parts of a block other than its integers


class _Has(enum.IntFlag):
    ROWS = 1
    COLUMNS = 2
    EXCEPTIONS = 4
    BASE = 8
    GOLOMB = 16


@dataclass(frozen=True)
class Grid:
    """The points `integer * step * factor(rows[row]) * factor(columns[column]) / divisor`.

    Without `rows` or `columns`, those factors are 1.
    """

    row_length: int
    step: float = 1.0
    divisor: float = 1.0
    rows: Array | None = None
    columns: Array | None = None

    def part(self, start: int, stop: int) -> "Grid":
        """Return the grid of values `start` to `stop`, of which the first begins a row."""
        if self.rows is None:
            return self
        return replace(self, rows=self.rows[start // self.row_length : -(-stop // self.row_length)])

    def steps(self, count: int) -> tuple[Array, Array, float]:
        rows = np.ones(-(-count // self.row_length)) if self.rows is None else factor_of(self.rows)
        columns = np.ones(self.row_length) if self.columns is None else factor_of(self.columns)
        return self.step * rows, columns, self.divisor


@dataclass(frozen=True)
class Snapped:
    """A block on a grid. Where `exceptions` is not zero, it holds a value that no integer stands for."""

    grid: Grid
    dtype: DType
    integers: Array
    exceptions: Array | None = None
    original: Array | None = None  # what was rounded, if that has only just been done

    def values(self) -> Array:
        values = np.empty(self.integers.size, self.dtype)
        steps = self.grid.steps(values.size)
        _native.read_off_grid(self.integers, GRID_TYPES[self.dtype], *steps, values.view(np.uint8))
        if self.exceptions is not None:
            np.copyto(values, self.exceptions, where=self.exceptions.view(f"u{self.dtype.itemsize}") != 0)
        return values


def snap(values: Array, grid: Grid) -> Snapped:
    """Round flat values to the nearest points. NaN, infinity and what is beyond int32 are kept exact."""
    integers, misfits = _nearest(values, grid)
    if not misfits:
        return Snapped(grid, values.dtype, integers, original=values)
    rows, columns, divisor = grid.steps(values.size)
    with np.errstate(all="ignore"):
        places = values.astype(np.float64) * divisor / np.outer(rows, columns).reshape(-1)[: values.size]
        fits = (integers != 0) | (np.abs(places) < 1)
    return Snapped(grid, values.dtype, integers, np.where(fits, np.zeros_like(values), values), values)


def encode_snapped(block: Snapped, base: Array | None = None, *, use_golomb: bool = False) -> bytes:
    """Code a block, predicting its integers from the values of `base` where that helps."""
    grid = block.grid
    predicted = None if base is None else _nearest(base, grid)[0]
    if use_golomb:
        body, uses_base = _encode_golomb(block.integers, predicted)
    else:
        body, uses_base = encode_block(block.integers, grid.row_length, predicted), base is not None
    flags = _Has.BASE * uses_base | _Has.GOLOMB * use_golomb
    parts = []
    optional = {_Has.ROWS: grid.rows, _Has.COLUMNS: grid.columns, _Has.EXCEPTIONS: block.exceptions}
    for flag, array in optional.items():
        if array is not None:
            flags |= flag
            coded = encode_block(
                array if flag is _Has.EXCEPTIONS else array.astype(_LOG_SCALE), _PART_ROW_LENGTH
            )
            parts += [len(coded).to_bytes(4, "little"), coded]
    return b"".join([_HEADER.pack(flags, grid.step, grid.divisor), *parts, body])


def decode_snapped(
    data: Array, dtype: DType, count: int, row_length: int, base: Array | None = None
) -> Array:
    return read_snapped(data, dtype, count, row_length, base).values()


def read_snapped(
    data: Array, dtype: DType, count: int, row_length: int, base: Array | None = None
) -> Snapped:
    """Return the block that `encode_snapped` wrote. Raises `CorruptError`."""
    if len(data) < _HEADER.size or dtype not in GRID_TYPES:
        raise CorruptError("a lossy block is malformed")
    flags, step, divisor = _HEADER.unpack_from(data.data)
    if flags >= 2 * _Has.GOLOMB or not (0 < step < np.inf and 0 < divisor < np.inf):
        raise CorruptError("a lossy block's steps are out of range")
    data = data[_HEADER.size :]

    def take(flag: _Has, dtype: DType, count: int) -> Array | None:
        nonlocal data
        if not flags & flag:
            return None
        stop = 4 + int.from_bytes(data[:4].data, "little")
        part, data = data[4:stop], data[stop:]
        return decode_block(part, dtype, count, _PART_ROW_LENGTH)

    rows = take(_Has.ROWS, _LOG_SCALE, -(-count // row_length))
    columns = take(_Has.COLUMNS, _LOG_SCALE, row_length)
    exceptions = take(_Has.EXCEPTIONS, dtype, count)
    if any(n is not None and (n.min() < -MAX_LOG_SCALE or n.max() > MAX_LOG_SCALE) for n in (rows, columns)):
        raise CorruptError("a lossy block's steps are out of range")
    grid = Grid(row_length, step, divisor, rows, columns)
    predicted = None
    if flags & _Has.BASE:
        if base is None:
            raise CorruptError("a block needs a base")
        predicted = _nearest(base, grid)[0]
    if flags & _Has.GOLOMB:
        integers = _decode_golomb(data, count, predicted)
    else:
        integers = decode_block(data, _INTEGER, count, row_length, predicted)
    return Snapped(grid, dtype, integers, exceptions)


def _nearest(values: Array, grid: Grid) -> tuple[Array, int]:
    integers = np.empty(values.size, _INTEGER)
    with np.errstate(over="ignore"):
        steps = grid.steps(values.size)
    return integers, _native.snap_to_grid(as_bytes(values), GRID_TYPES[values.dtype], *steps, integers)


def _encode_golomb(integers: Array, predicted: Array | None) -> tuple[bytes, bool]:
    choices = [integers] if predicted is None else [integers, integers - predicted]
    orders = [golomb.best_order(choice, "h264") for choice in choices]
    streams = [
        bytes([k]) + golomb.encode(choice, k, "h264") for choice, k in zip(choices, orders, strict=True)
    ]
    best = min(streams, key=len)
    return best, best is not streams[0]


def _decode_golomb(data: Array, count: int, predicted: Array | None) -> Array:
    integers = np.empty(count, _INTEGER)
    if not len(data) or data[0] > golomb.MAX_ORDER:
        raise CorruptError("an Exp-Golomb order is out of range")
    read = _native.golomb_decode(data[1:], int(data[0]), _native.SignForm.H264, integers.view(np.uint8))
    if 1 + read != len(data):
        raise CorruptError("a block has trailing bytes")
    return integers if predicted is None else integers + predicted
