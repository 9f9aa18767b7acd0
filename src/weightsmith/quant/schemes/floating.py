"""Schemes whose codes are narrow floats, such as FP8 and FP4."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from weightsmith.core.dtypes import Array, DType, bits_of
from weightsmith.quant.feedback import Feedback, in_turn
from weightsmith.quant.schemes.scheme import Quantized, Scheme

_RUN = 32  # inputs that pass their errors on one by one


@dataclass(frozen=True)
class FloatingScheme(Scheme):
    """A group's scale puts its largest weight on the largest code."""

    code_type: DType

    @property
    def code_bits(self) -> int:
        return bits_of(self.code_type)

    def round(self, targets: Array, feedback: Feedback) -> Quantized:
        largest, limits = float(ml_dtypes.finfo(self.code_type).max), ml_dtypes.finfo(self.scale_type)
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
