"""Matching tensors to those of a base."""

import math
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from weightsmith.codecs.grid import GRID_TYPES
from weightsmith.core.blob import Blob
from weightsmith.core.dtypes import Array, DType, as_float32, round_to
from weightsmith.core.tensor import Tensor
from weightsmith.formats.model import Model, Storage


@dataclass(frozen=True, slots=True)
class Reference:
    """Where a base holds the values that predict a tensor."""

    path: str
    blob: Blob
    offset: int
    size: int
    dtype: DType

    def read(self, dtype: DType, start: int, stop: int) -> Array | None:
        """Return values `start` to `stop` as `dtype`, unless the base has fewer."""
        width = self.dtype.itemsize
        if stop * width > self.size:
            return None
        values = self.blob.array(self.offset + start * width, (stop - start) * width).view(self.dtype)
        if dtype == self.dtype:
            return values
        with np.errstate(invalid="ignore"):  # processors differ in what they make of a NaN's bits
            wide = values if self.dtype == np.float64 else as_float32(values)
            return round_to(np.where(np.isnan(wide), 0, wide), dtype)


class BaseTensors:
    """A base's tensors by name. A match has the same shape, but for rows added to a vocabulary.

    It has the same dtype too, or else both are floats of 16 bits or more.
    """

    def __init__(self, models: Iterable[Model]) -> None:
        self._by_name: defaultdict[str, list[tuple[Storage, Reference]]] = defaultdict(list)
        self._by_tail: defaultdict[str, list[tuple[Storage, Reference]]] = defaultdict(list)
        for model in models:
            for path, storages in model.storages.items():
                for storage in storages:
                    size = math.prod(storage.shape) * storage.dtype.itemsize
                    found = (
                        storage,
                        Reference(path, model.tree.blob(path), storage.offset, size, storage.dtype),
                    )
                    self._by_name[storage.name].append(found)
                    for tail in _tails(storage.name)[1:]:
                        self._by_tail[tail].append(found)

    def matcher(self) -> "Matcher":
        return Matcher(self)

    def candidates(self, name: str, tensor: Tensor) -> list[Reference]:
        """Return tensors of the same name, else of that name less a prefix, else of it with one prefix."""
        for tail in _tails(name):
            if found := _fitting(self._by_name.get(tail, ()), tensor):
                return found
        found = _fitting(self._by_tail.get(name, ()), tensor)
        return found if len({reference.path for reference in found}) == len(found) else []


class Matcher:
    """Matches a source's tensors in order. Where several ranks' files repeat a name, each gets its own."""

    def __init__(self, base: BaseTensors) -> None:
        self._base = base
        self._seen: Counter[str] = Counter()

    def match(self, path: str, name: str, tensor: Tensor) -> Reference | None:
        found = self._base.candidates(name, tensor)
        rank = self._seen[name]
        self._seen[name] += 1
        for key in (str, posixpath.basename):
            if len(same := [reference for reference in found if key(reference.path) == key(path)]) == 1:
                return same[0]
        return found[rank % len(found)] if found else None


def _tails(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def _fitting(found: Iterable[tuple[Storage, Reference]], tensor: Tensor) -> list[Reference]:
    shaped = [
        reference for storage, reference in found if storage.shape[1:] == tensor.shape[1:] and reference.size
    ]
    same = [reference for reference in shaped if reference.dtype == tensor.dtype]
    return same or [each for each in shaped if each.dtype in GRID_TYPES and tensor.dtype in GRID_TYPES]
