"""The exact entropy of a stream of integers, in bounded memory."""

import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import OutputError

_BIN = np.dtype([("value", np.int32), ("count", np.int64)])
_PARTS = 256


def bins_of(integers: Array) -> Array:
    """Each distinct value with its count, in order."""
    return _bins(*np.unique(integers, return_counts=True))


class Histogram:
    """Counts of int32 values.

    At a fine scale nearly every value is distinct. So past `most_bins`, bins go to a temporary file, which
    `cleanup` closes, grouped by their low bits so that each group can be summed on its own.
    """

    def __init__(self, cleanup: ExitStack, most_bins: int = 1 << 19) -> None:
        self._cleanup = cleanup
        self._most_bins = most_bins
        self._held = [np.empty(0, _BIN)]
        self._held_bins = 0
        self._file: IO[bytes] | None = None
        self._spills: list[Array] = []  # for each, the offsets that bound its groups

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
        """Bits for each value, given that `total` were added."""
        shares = (bins["count"] / total for bins in self._groups())
        return math.fsum(float((share * np.log2(1 / share)).sum()) for share in shares)

    def _spill(self, bins: Array) -> None:
        groups = bins["value"].astype(np.uint8)
        sizes = np.bincount(groups, minlength=_PARTS) * _BIN.itemsize
        try:
            self._file = self._file or self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._spills.append(self._file.seek(0, os.SEEK_END) + np.append(0, sizes.cumsum()))
            self._file.write(bins[groups.argsort(kind="stable")].tobytes())
            self._file.flush()
        except OSError as error:
            raise OutputError(
                f"A temporary file cannot be written: {error.strerror}. Set TMPDIR to a folder with room."
            ) from None

    def _groups(self) -> Iterator[Array]:
        """All the bins, merged, a part at a time."""
        held = _merge(self._held)
        if self._file is None:
            yield held
            return
        groups = held["value"].astype(np.uint8)
        for group in range(_PARTS):
            pieces = [held[groups == group]]
            for offsets in self._spills:
                self._file.seek(offsets[group])
                pieces.append(np.frombuffer(self._file.read(offsets[group + 1] - offsets[group]), _BIN))
            yield _merge(pieces)


def _bins(values: Array, counts: Array) -> Array:
    bins = np.empty(values.size, _BIN)
    bins["value"], bins["count"] = values, counts
    return bins


def _merge(pieces: list[Array]) -> Array:
    values = np.concatenate([piece["value"] for piece in pieces])
    counts = np.concatenate([piece["count"] for piece in pieces])
    distinct, places = np.unique(values, return_inverse=True)
    return _bins(distinct, np.bincount(places, counts, distinct.size))
