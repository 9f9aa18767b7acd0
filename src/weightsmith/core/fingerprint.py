"""Telling whether two sets of data overlap, from a few hashes of each."""

import heapq
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import xxhash

from weightsmith.core.dtypes import Array

_KEPT = 1024
_SHINGLE_BYTES = 64
_MOST_SHARED = 0.2  # unrelated files share some too, such as licences and system prompts


@dataclass(frozen=True)
class Fingerprint:
    """A bottom-k MinHash: the smallest hashes of a set's items. docs/calibration.md specifies it."""

    hashes: tuple[int, ...] = ()

    @staticmethod
    def of(hashes: Iterable[int]) -> "Fingerprint":
        return Fingerprint(tuple(heapq.nsmallest(_KEPT, set(hashes))))

    @staticmethod
    def of_text(text: str) -> "Fingerprint":
        """Return the fingerprint of a text's shingles, whatever its spacing and line ends."""
        data = "".join(unicodedata.normalize("NFC", text).split()).encode()
        starts = range(max(1, len(data) - _SHINGLE_BYTES + 1))
        return Fingerprint.of(xxhash.xxh32_intdigest(data[at : at + _SHINGLE_BYTES]) for at in starts)

    def is_in(self, other: "Fingerprint") -> bool:
        """Return whether enough of this data is in the `other` that it cannot pass for held out."""
        limit = other.hashes[-1] if len(other.hashes) >= _KEPT else np.inf
        comparable = {each for each in self.hashes if each <= limit}
        return len(comparable.intersection(other.hashes)) > _MOST_SHARED * len(comparable)


def hash_sample(arrays: Iterable[Array]) -> int:
    """Return the hash of one sample's values, whatever the names, order and dtypes of its arrays."""
    with np.errstate(over="ignore", invalid="ignore"):
        digests = sorted(xxhash.xxh3_64_digest(each.astype("<f4").tobytes()) for each in arrays)
    return xxhash.xxh32_intdigest(b"".join(digests))
