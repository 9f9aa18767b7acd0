"""A quantisation scheme, and a matrix in one. Writing a model and reading a release both go through these."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import ml_dtypes
import numpy as np

from weightsmith.core.dtypes import DTYPES, Array, DType, bits_of
from weightsmith.quant.feedback import Feedback

_BAND_WEIGHTS = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Scheme(ABC):
    """A weight is its code times a scale, which a group of neighbouring inputs share."""

    group_size: int | None = None  # up to 128 for rounding; None for a whole row
    scale_type: DType = DTYPES["float32"]
    global_scale: float = 1.0  # a stored scale is this times the true one
    together: ClassVar[int] = 1  # neighbouring inputs that are rounded at once, and so keep their order

    @property
    @abstractmethod
    def code_bits(self) -> int: ...

    @property
    def bits(self) -> float:
        """The bits for each weight, with its share of a group's scale."""
        return self.code_bits + (bits_of(self.scale_type) / self.group_size if self.group_size else 0)

    @property
    def largest_weight(self) -> float:
        """Any weight up to this is within the reach of a scale."""
        return float(ml_dtypes.finfo(self.scale_type).max) / self.global_scale

    @abstractmethod
    def round(self, targets: Array, feedback: Feedback) -> "Quantized":
        """Round [matrices, outputs, inputs]. The feedback's order takes one group after another."""

    def code_words(self, codes: Array) -> Array:
        """Return the bits that stand for each code, as uint8. By default they are those of its own type."""
        return codes.view(np.uint8)

    def in_groups(self, rows: Array) -> Array:
        """Return [..., inputs] as [..., groups, size], with the last group filled out with zeros."""
        size = self.group_size or rows.shape[-1]
        padded = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % size)])
        return padded.reshape(*rows.shape[:-1], -1, size)


@dataclass(frozen=True)
class Quantized:
    """Matrices whose weights are `(codes - zero_points) * scales - offsets`."""

    scheme: Scheme
    codes: Array  # [..., outputs, inputs], as the numbers that they stand for, in a type that holds them
    scales: Array  # float32 [..., outputs, groups], exact as the scheme stores them
    zero_points: Array | None = None  # as the scales
    offsets: Array | None = None  # as the scales
    super_scales: Array | None = None  # [1 or 2, ..., outputs, super-blocks]: of scales, and of any offsets
    group_index: Array | None = None  # [inputs]: the group of each input, if they were reordered

    def values(self) -> Array:
        """Return the weights, in float32."""
        values = self.codes.astype(np.float32)
        if self.zero_points is not None:
            values -= self._by_input(self.zero_points)
        values *= self._by_input(self.scales)
        return values if self.offsets is None else values - self._by_input(self.offsets)

    def in_bands(self) -> "Iterator[tuple[slice, Quantized]]":
        """Yield a few outputs at a time, since an embedding may take gigabytes in float32."""
        outputs, inputs = self.codes.shape[-2:]
        for start in range(0, outputs, step := max(1, _BAND_WEIGHTS // inputs)):
            rows = slice(start, start + step)
            yield rows, self.of_outputs(rows)

    def of_outputs(self, rows: slice | Array) -> "Quantized":
        return replace(self, **{name: each[..., rows, :] for name, each in self._by_output().items()})

    @staticmethod
    def joined(parts: "Iterable[Quantized]", outputs: list[Array]) -> "Quantized":
        """Return whole matrices, from parts that each hold some of their outputs."""
        count, whole = sum(map(len, outputs)), dict[str, Any]()
        for part, rows in zip(parts, outputs, strict=True):
            for name, array in part._by_output().items():
                if name not in whole:
                    whole[name] = np.empty((*array.shape[:-2], count, array.shape[-1]), array.dtype)
                whole[name][..., rows, :] = array
        return replace(part, **whole)

    def _by_output(self) -> dict[str, Any]:
        names = "codes", "scales", "zero_points", "offsets", "super_scales"
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    def _by_input(self, by_group: Array) -> Array:
        if self.group_index is not None:
            return by_group.take(self.group_index, axis=-1)
        size = self.scheme.group_size
        return np.repeat(by_group, size, axis=-1)[..., : self.codes.shape[-1]] if size else by_group
