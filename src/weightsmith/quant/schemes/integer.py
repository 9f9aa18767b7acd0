"""Schemes whose codes are integers. Each trial scale rounds its whole group, and the cheapest is kept."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from weightsmith.codecs import _native
from weightsmith.core.dtypes import Array, bits_of
from weightsmith.quant.feedback import Feedback, round_with_feedback
from weightsmith.quant.schemes.scheme import Quantized, Scheme
from weightsmith.quant.schemes.search import least_unit, search_scales, storable_floats, stored_units

# How far past the last code a trial puts a group's largest weight, and how far short of it, in steps. The
# finer the codes, the less it costs to leave some unused, so the second grows as the root of their number.
_BEYOND, _SHORT = 1.3, 0.8
_TRIALS, _SPANS, _SHIFTS = 32, 16, 6
_LEAST_SCALE = 1e-20  # so that the product of two scales is still a normal float32


@dataclass(frozen=True)
class SuperBlock:
    """A run of groups whose scales and offsets are integers, from `low` to `high`, times one float."""

    size: int  # in weights
    low: int
    high: int


@dataclass(frozen=True)
class IntegerScheme(Scheme):
    """Codes run from `low` to `high`.

    A whole row's scale is positive. A group's takes the sign that suits it, if the codes reach further to
    one side of zero, which does most of what an offset would.
    """

    low: int
    high: int
    table: tuple[int, ...] = ()  # 16 codes, if they are not all the integers between
    has_offset: bool = False
    super_block: SuperBlock | None = None

    @property
    def code_bits(self) -> int:
        return (len(self.table) - 1 if self.table else self.high - self.low).bit_length()

    @property
    def bits(self) -> float:
        if self.group_size is None:
            return self.code_bits
        scale_bits = bits_of(self.scale_type) / self.group_size
        if block := self.super_block:
            scale_bits = bits_of(self.scale_type) / block.size
            scale_bits += (block.high - block.low).bit_length() / self.group_size
        return self.code_bits + scale_bits * (1 + self.has_offset)

    def round(self, targets: Array, feedback: Feedback) -> Quantized:
        rule = self._search_scales if self.group_size else self.round_rows
        return rule(targets, feedback)

    def code_words(self, codes: Array) -> Array:
        """Return each code's place, counted from the lowest."""
        places, every = np.zeros(256, np.uint8), list(self.table or range(self.low, self.high + 1))
        places[every] = range(len(every))
        return places[codes.view(np.uint8)]

    def round_rows(
        self, targets: Array, feedback: Feedback, gains: Array | float = 1, least_scales: Array | float = 0
    ) -> Quantized:
        """Round the targets times their inputs' `gains`, with one scale of at least so much a row."""
        largest = np.abs(targets * gains).max(axis=2, keepdims=True)
        scales = np.maximum(largest / self.high, np.maximum(least_scales, _LEAST_SCALE))
        scales = scales.astype(self.scale_type).astype(np.float32)
        if feedback.shares.size:
            codes = round_with_feedback(targets, feedback, scales / gains, self.low, self.high)
        else:
            codes = np.clip(np.rint(targets / (scales / gains)), self.low, self.high)
        return Quantized(self, self._stored(codes), scales)

    def _search_scales(self, targets: Array, feedback: Feedback) -> Quantized:
        assert self.group_size
        super_scales = None
        if self.super_block:
            groups = self.super_block.size // self.group_size
            super_scales = self._super_scales(targets, groups, self.super_block.high)
        units = np.full((1, 1, 1, 1), least_unit(self)) if super_scales is None else super_scales
        codes, scales, offsets = search_scales(self, _grid_of(self), targets, feedback, units)
        return Quantized(
            self, self._stored(codes), scales, None, offsets if self.has_offset else None, super_scales
        )

    def _super_scales(self, weights: Array, groups: int, highest: int) -> Array:
        """Return those at which the largest scale and the largest offset of each super-block just fit."""
        grouped = self.in_groups(weights)
        least, greatest = np.minimum(grouped.min(axis=3), 0), grouped.max(axis=3)
        if self.has_offset:
            needed = np.stack([(greatest - least) / (self.high - self.low), -least])
        else:
            needed = np.stack([np.maximum(greatest, -least) / -self.low, 0 * least])
        return stored_units(self, needed.reshape(*needed.shape[:3], -1, groups).max(axis=4) / highest)

    def _stored(self, codes: Array) -> Array:
        return codes.astype(np.int8 if self.low < 0 else np.uint8)


@cache
def _grid_of(scheme: IntegerScheme) -> _native.BlockGrid:
    if scheme.super_block:
        storable = _native.Storable(scheme.super_block.low, scheme.super_block.high, 24)
    else:
        storable = storable_floats(scheme)
    firsts, seconds = _trials(scheme)
    codes = list(map(float, scheme.table or (scheme.low, scheme.high)))
    return _native.BlockGrid(
        codes, storable, storable if scheme.has_offset else None, firsts.tolist(), seconds.tolist()
    )


def _trials(scheme: IntegerScheme) -> tuple[Array, Array]:
    """Return the codes that each trial puts its two anchors on. See native/kernels/search.hpp."""

    def reaches(end: float, step: float, count: int) -> Array:
        # The first is the end itself, which keeps a group that is already on the grid as it is.
        steps = np.linspace(-_SHORT * np.sqrt(end / step), _BEYOND, count - 1)
        return np.append(end, end + step * steps)

    if scheme.has_offset:
        shifts = (np.arange(_SHIFTS) / _SHIFTS + 0.5) % 1 - 0.5
        spans, shifts = np.meshgrid(reaches(scheme.high - scheme.low, 1, _SPANS), shifts)
        middles = (scheme.low + scheme.high) / 2 + shifts
        return (middles - spans / 2).ravel(), (middles + spans / 2).ravel()
    if table := scheme.table:
        ends = (table[0], table[0] - table[1]), (table[-1], table[-1] - table[-2])
        return np.zeros(_TRIALS), np.concatenate([reaches(*end, _TRIALS // 2) for end in ends])
    return np.zeros(_TRIALS), reaches(scheme.low, -1, _TRIALS)
