"""The exact entropy of a stream of integers, in bounded memory."""

import math
from collections.abc import Iterator

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.tensor import Tensor
from weightsmith.storage.spill import Spill

_BIN = np.dtype([("value", np.int32), ("count", np.int64)])
_PARTS = 256


def bins_of(integers: Array) -> Array:
    """Return each distinct value with its count, in order."""
    return _bins(*np.unique(integers, return_counts=True))


class Histogram:
    """Counts of int32 values.

    At a fine scale nearly every value is distinct. So past `most_bins`, bins go to a temporary file,
    grouped by their low bits so that each group can be summed on its own.
    """

    def __init__(self, most_bins: int = 1 << 19) -> None:
        self._most_bins = most_bins
        self._held = [np.empty(0, _BIN)]
        self._held_bins = 0
        self._file = Spill()
        self._spills: list[tuple[Tensor, Array]] = []  # each with the offsets that bound its groups

    def add(self, bins: Array) -> None:
        self._held.append(bins)
        self._held_bins += bins.size
        if self._held_bins > 2 * self._most_bins:
            merged = _merge(self._held)
            if merged.size > self._most_bins:
                self._spill(merged)
                merged = np.empty(0, _BIN)
            self._held, self._held_bins = [merged], merged.size

    def entropy(self, total: int) -> float:
        """Return bits for each value, given that `total` were added."""
        shares = (bins["count"] / total for bins in self._groups())
        return math.fsum(float((share * np.log2(1 / share)).sum()) for share in shares)

    def _spill(self, bins: Array) -> None:
        groups = bins["value"].astype(np.uint8)
        bounds = np.append(0, np.bincount(groups, minlength=_PARTS).cumsum()) * _BIN.itemsize
        self._spills.append((self._file.keep(bins[groups.argsort(kind="stable")].view(np.uint8)), bounds))

    def _groups(self) -> Iterator[Array]:
        """Yield all the bins, merged, a part at a time."""
        held = _merge(self._held)
        groups = held["value"].astype(np.uint8)
        for group in range(_PARTS) if self._spills else ():
            kept = (
                data.read(*bounds[group : group + 2].tolist()).view(_BIN) for data, bounds in self._spills
            )
            yield _merge([held[groups == group], *kept])
        if not self._spills:
            yield held


def _bins(values: Array, counts: Array) -> Array:
    bins = np.empty(values.size, _BIN)
    bins["value"], bins["count"] = values, counts
    return bins


def _merge(pieces: list[Array]) -> Array:
    values = np.concatenate([piece["value"] for piece in pieces])
    counts = np.concatenate([piece["count"] for piece in pieces])
    distinct, places = np.unique(values, return_inverse=True)
    return _bins(distinct, np.bincount(places, counts, distinct.size))
