"""Schemes whose codes are narrow floats, such as FP8 and FP4."""

import math
from dataclasses import dataclass, replace
from functools import cache

import ml_dtypes
import numpy as np

from weightsmith.codecs import _native
from weightsmith.core.dtypes import Array, DType, bits_of
from weightsmith.quant.feedback import Feedback, in_turn
from weightsmith.quant.schemes.scheme import Quantized, Scheme
from weightsmith.quant.schemes.search import least_unit, search_scales, storable_floats

_RUN = 32  # inputs that pass their errors on one by one
# Where a trial puts a group's largest weight, as a share of the largest code. They span a factor of two,
# after which the codes repeat.
_REACHES = np.geomspace(0.6, 1.2, 31)


@dataclass(frozen=True)
class FloatingScheme(Scheme):
    """Scales are positive. With 4 bits each is searched, and with more it just fits the largest weight."""

    code_type: DType

    @property
    def code_bits(self) -> int:
        return bits_of(self.code_type)

    @property
    def largest_weight(self) -> float:
        return super().largest_weight * self._largest_code

    @property
    def _largest_code(self) -> float:
        return float(ml_dtypes.finfo(self.code_type).max)

    def reaching(self, largest: float) -> "FloatingScheme":
        """Return the scheme with a global scale for weights up to this. A power of two adds no error."""
        ratio = _REACHES[0] * self.largest_weight / largest if 0 < largest < math.inf else 1
        return replace(self, global_scale=2.0 ** min(math.floor(math.log2(ratio)), 30))

    def round(self, targets: Array, feedback: Feedback) -> Quantized:
        if self.code_bits == 4 and self.group_size:
            return self._search_scales(targets, feedback)
        largest, limits = self._largest_code, ml_dtypes.finfo(self.scale_type)
        scales = np.abs(self.in_groups(targets)).max(axis=3) / largest
        scales = scales.clip(float(limits.tiny), float(limits.max)).astype(self.scale_type).astype(np.float32)
        groups = feedback.order // (self.group_size or targets.shape[2])

        def round_run(wanted: Array, errors: Array, start: int, stop: int) -> None:
            for j in range(start, stop):
                if feedback.shares.size:
                    wanted[:, j] += (feedback.shares[:, j, None, start:j] @ errors[:, start:j])[:, 0]
                steps = scales[:, :, groups[j]]
                wanted[:, j] = (wanted[:, j] / steps).clip(-largest, largest).astype(self.code_type)
                errors[:, j] -= wanted[:, j] * steps

        return Quantized(self, in_turn(targets, feedback, round_run, _RUN).astype(self.code_type), scales)

    def _search_scales(self, targets: Array, feedback: Feedback) -> Quantized:
        units = np.full((1, 1, 1, 1), least_unit(self))
        codes, scales, _ = search_scales(self, _grid_of(self), targets, feedback, units)
        codes = self.in_groups(codes) * np.copysign(1, scales)[..., None]
        codes = codes.reshape(*targets.shape[:2], -1)[..., : targets.shape[2]]
        return Quantized(self, codes.astype(self.code_type), np.abs(scales))


@cache
def _grid_of(scheme: FloatingScheme) -> _native.BlockGrid:
    codes = np.sort(np.arange(16, dtype=np.uint8).view(scheme.code_type).astype(float))
    reaches = codes[-1] * np.append(1, _REACHES)
    return _native.BlockGrid(
        codes.tolist(), storable_floats(scheme), None, [0.0] * len(reaches), reaches.tolist()
    )
