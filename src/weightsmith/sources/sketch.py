"""A few of a model's values, which tell how well another model would predict it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import xxhash

from weightsmith.codecs.grid import GRID_TYPES
from weightsmith.core.dtypes import Array, DType, round_to
from weightsmith.core.roles import WEIGHT_ROLES, role_of
from weightsmith.core.tensor import StoredTensor
from weightsmith.sources.folders import is_training_state
from weightsmith.sources.source import Source

_TENSORS, _VALUES = 16, 64
_NAME_PARTS = 4  # from the end, since a fine-tune often gains a prefix
_FURTHEST_START = 1 << 15  # not in the first row, which may be padding, nor moved by rows that are added


@dataclass(frozen=True)
class Sample:
    values: Array  # float64, finite
    dtype: DType
    unit: float  # about the last place of a typical value
    bits: float  # to tell the values from zeros, but for a constant
    weight: float  # the root of its tensor's size, so that an embedding does not decide alone


@dataclass(frozen=True)
class Sketch:
    """The same for a model and for its lossless archive."""

    samples: dict[int, Sample]  # by a hash of the tensor's name and of its shape but for the rows

    @staticmethod
    def of(source: Source) -> "Sketch":
        tensors = sorted(_tensors_in(source), key=lambda each: each[:2])
        least_rank = tensors[0][0] if tensors else 0
        chosen: dict[int, StoredTensor] = {}
        for rank, key, tensor in tensors:
            if rank == least_rank and len(chosen) < _TENSORS:
                chosen.setdefault(key, tensor)
        return Sketch({key: _sample(tensor) for key, tensor in chosen.items()})

    @property
    def width(self) -> int:
        """The bytes of its widest values."""
        return max((each.dtype.itemsize for each in self.samples.values()), default=0)

    def gain_from(self, base: "Sketch") -> float:
        """Estimate the bits that each value saves if it is coded against `base`."""
        saved = 0.0
        for key in sorted(self.samples.keys() & base.samples.keys()):
            own, other = self.samples[key], base.samples[key].values
            errors = np.abs(own.values - round_to(other, own.dtype).astype(np.float64))
            saved += own.weight * max(0.0, own.bits - float(np.log2(own.unit + errors).sum())) / _VALUES
        return saved / (sum(each.weight for each in self.samples.values()) or 1)


def _tensors_in(source: Source) -> Iterator[tuple[int, int, StoredTensor]]:
    """Yield each tensor's rank, by which weights go before all other floats, its key, and itself."""
    for model in source.own_models:
        is_state = is_training_state(model.path)
        for path, storages in sorted(model.storages.items()):
            for each in storages:
                tensor = StoredTensor(model.tree.blob(path), each.offset, each.dtype, each.shape)
                if each.dtype in GRID_TYPES and tensor.size >= _VALUES:
                    is_weight = not is_state and role_of(each.name, tensor) in WEIGHT_ROLES
                    key = repr((each.name.split(".")[-_NAME_PARTS:], each.shape[1:])).encode(errors="replace")
                    yield int(not is_weight), xxhash.xxh3_64_intdigest(key), tensor


def _sample(tensor: StoredTensor) -> Sample:
    start = min((tensor.size - _VALUES) // 2, _FURTHEST_START)
    with np.errstate(invalid="ignore"):
        values = np.nan_to_num(tensor.read(start, start + _VALUES).astype(np.float64), posinf=0, neginf=0)
    values, limits = values.clip(-1e150, 1e150), ml_dtypes.finfo(tensor.dtype)
    unit = max(float(np.abs(values).mean()) * float(limits.eps), float(limits.tiny))
    return Sample(
        values, tensor.dtype, unit, float(np.log2(unit + np.abs(values)).sum()), math.sqrt(tensor.size)
    )
