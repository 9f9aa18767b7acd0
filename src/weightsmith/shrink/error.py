"""How far one tensor's values lie from another's, summed block by block."""

import math
from dataclasses import dataclass

import numpy as np

from weightsmith.core.dtypes import Array, as_float32
from weightsmith.core.parallel import ordered_map
from weightsmith.core.strided import stored_order, transpose
from weightsmith.core.tensor import Tensor

_BLOCK = 1 << 16  # the float64 temporaries of a block stay in the cache


@dataclass(frozen=True, slots=True)
class Error:
    """The error of some values against their reference. `+` joins the errors of two runs of values.

    A NaN equals a NaN, and an infinity equals itself. Against anything else, either is an infinite error.
    """

    count: int = 0
    differing: int = 0
    max_abs: float = 0.0
    norm: float = 0.0  # Euclidean, of the differences
    reference_norm: float = 0.0  # of the reference's finite values
    is_signed: bool = False  # whether the reference has a negative value
    vanished: int = 0  # values that became zero, counted only where none is negative

    @property
    def rms(self) -> float:
        return self.norm / math.sqrt(self.count) if self.count else 0.0

    @property
    def relative_error(self) -> float:
        """The RMS of the differences over that of the reference."""
        if self.norm == 0:
            return 0.0
        return self.norm / self.reference_norm if self.reference_norm and self.norm < math.inf else math.inf

    def __add__(self, other: "Error") -> "Error":
        return Error(
            self.count + other.count,
            self.differing + other.differing,
            max(self.max_abs, other.max_abs),
            math.hypot(self.norm, other.norm),
            math.hypot(self.reference_norm, other.reference_norm),
            self.is_signed or other.is_signed,
            self.vanished + other.vanished,
        )


def tensor_error(reference: Tensor, other: Tensor, threads: int | None = 1, *, quick: bool = False) -> Error:
    """Return the error between two tensors of one size and any dtypes, in bounded memory."""
    if reference.shape == other.shape and (order := stored_order(reference)) == stored_order(other):
        reference, other = transpose(reference, order), transpose(other, order)
    leader = max(reference, other, key=lambda tensor: (tensor.chunk_bytes, tensor.dtype.itemsize))
    parts = ordered_map(
        lambda span: array_error(reference.read(*span), other.read(*span), quick=quick),
        leader.ranges(),
        threads,
    )
    return sum(parts, Error())


def array_error(reference: Array, other: Array, *, quick: bool = False) -> Error:
    """Return the error between two arrays of one size and any dtypes. Integers are subtracted exactly.

    With `quick`, for floats only, the figures may be right to no more than six digits.
    """
    reference, other = reference.reshape(-1), other.reshape(-1)
    quick = quick and max(reference.itemsize, other.itemsize) <= 4
    pairs = ((reference[i : i + _BLOCK], other[i : i + _BLOCK]) for i in range(0, reference.size, _BLOCK))
    with np.errstate(all="ignore"):
        return sum(((quick and _quick_error(a, b)) or _block_error(a, b) for a, b in pairs), Error())


def _quick_error(reference: Array, other: Array) -> Error | None:
    """Measure in float32, several times as fast, for narrow floats whose squares stay in range."""
    a, b = as_float32(reference), as_float32(other)
    distance = np.abs(a - b)
    largest, squares = float(distance.max()), float(np.square(a).sum())
    if not (1e-15 < largest < 1e15 and 1e-25 < squares < 1e35):
        return None
    differing = int(np.count_nonzero(distance.view(np.uint32)))
    norm = math.sqrt(np.square(distance).sum())
    return Error(a.size, differing, largest, norm, math.sqrt(squares), *_vanishing(a, b))


def _block_error(reference: Array, other: Array) -> Error:
    (a, a_rest), (b, b_rest) = _widen(reference), _widen(other)
    distance = np.abs((a - b) + (a_rest - b_rest))
    magnitude = np.abs(a + a_rest)
    if not math.isfinite(distance.max()):
        distance[np.isnan(distance)] = np.inf
        distance[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
        magnitude[~np.isfinite(magnitude)] = 0
    differing = int(np.count_nonzero(distance))
    return Error(
        a.size, differing, float(distance.max()), _norm(distance), _norm(magnitude), *_vanishing(a, b)
    )


def _vanishing(reference: Array, other: Array) -> tuple[bool, int]:
    if reference.real.min() < 0:
        return True, 0
    return False, int(np.count_nonzero((other == 0) & (reference != 0)))


def _widen(values: Array) -> tuple[Array, Array | float]:
    """Return the values in double precision, and for 64-bit integers, the low bits that it cannot hold."""
    if values.dtype.kind == "c":
        return values.astype(np.complex128), 0.0
    if values.dtype.kind in "iu" and values.itemsize == 8:
        rest = np.where(np.abs(values.astype(np.float64)) < 2.0**53, 0, values & 0x7FF)
        return (values - rest).astype(np.float64), rest.astype(np.float64)
    return values.astype(np.float64), 0.0


def _norm(magnitudes: Array) -> float:
    """Return the norm, scaling first so that no square overflows or vanishes."""
    largest = float(magnitudes.max())
    if largest in (0, math.inf):
        return largest
    return largest * math.sqrt(np.square(magnitudes / largest).sum())
