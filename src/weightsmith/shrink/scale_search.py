"""Choosing each block's scale by its effect on the layer's output.

A block's scale is chosen only when error feedback reaches it. Each trial scale then rounds the whole block,
with feedback, and the cheapest is kept. A scale that was fitted beforehand would fit values that have since
moved.
"""

from functools import cache

import ml_dtypes
import numpy as np

from weightsmith.codecs import _native
from weightsmith.core.dtypes import Array
from weightsmith.shrink.block_format import BlockFormat, Codes
from weightsmith.shrink.feedback import Feedback, in_turn

# How far past the last level a trial puts a block's largest weight, and how far short of it, in steps. The
# finer the levels, the less it costs to leave some unused, so the second grows as the root of their number.
_BEYOND, _SHORT = 1.3, 0.8
_TRIALS, _SPANS, _SHIFTS = 32, 16, 6


def search_scales(wanted: Array, format: BlockFormat, feedback: Feedback) -> Codes:
    """Round [groups, outputs, inputs]. The feedback's order must take one block after another."""
    assert format.size
    (groups, outputs, inputs), size, order = wanted.shape, format.size, feedback.order
    # Only ratios of costs matter, and float32 must hold their products with squared weights.
    costs = feedback.pivots / feedback.pivots.mean(axis=1, keepdims=True)
    costs = np.ascontiguousarray(costs[:, order], np.float32)
    sides = np.full((-(-inputs // size), groups, 2, outputs), _least_unit(format), np.float32)
    units = None
    if format.super_block:
        units = _units(wanted, format)
        sides[:] = np.repeat(units, format.super_block.size // size, axis=3).transpose(3, 1, 0, 2)
    grid, shares = _grid_of(format), feedback.shares if feedback.shares.size else None

    def round_block(targets: Array, errors: Array, start: int, stop: int) -> None:
        _native.search_scales(
            grid, targets, errors, sides[order[start] // size], costs[None], shares, start, stop
        )

    levels = in_turn(wanted, feedback, round_block, size).astype(np.int8)
    scales, offsets = sides.transpose(2, 1, 3, 0)
    return Codes(format, levels, scales, offsets=offsets if format.has_offset else None, units=units)


def _least_unit(format: BlockFormat) -> float:
    """Every float is a multiple of this, but for those too small to be of use."""
    return max(float(ml_dtypes.finfo(format.scale_type).smallest_subnormal), 2.0**-64)


def _units(weights: Array, format: BlockFormat) -> Array:
    """In each super-block, those at which the largest scale and the largest offset just fit."""
    assert format.size
    assert format.super_block
    blocks = format.in_blocks(weights)
    least, greatest = np.minimum(blocks.min(axis=3), 0), blocks.max(axis=3)
    if format.has_offset:
        needed = np.stack([(greatest - least) / (format.high - format.low), -least])
    else:
        needed = np.stack([np.maximum(greatest, -least) / -format.low, 0 * least])
    largest = needed.reshape(*needed.shape[:3], -1, format.super_block.size // format.size).max(axis=4)
    units = largest / format.super_block.high
    limits = _least_unit(format), float(ml_dtypes.finfo(format.scale_type).max)
    return np.asarray(np.clip(units, *limits).astype(format.scale_type), np.float32)


@cache
def _grid_of(format: BlockFormat) -> _native.BlockGrid:
    if format.super_block:
        storable = _native.Storable(format.super_block.low, format.super_block.high, 24)
    else:
        facts = ml_dtypes.finfo(format.scale_type)
        most = min(float(facts.max) / _least_unit(format), 2.0**126)
        storable = _native.Storable(-most, most, facts.nmant + 1)
    firsts, seconds = _trials(format)
    levels = list(map(float, format.table or (format.low, format.high)))
    return _native.BlockGrid(
        levels, storable, storable if format.has_offset else None, firsts.tolist(), seconds.tolist()
    )


def _trials(format: BlockFormat) -> tuple[Array, Array]:
    """The levels that each trial puts its two anchors on. See native/kernels/search.hpp."""

    def reaches(end: float, step: float, count: int) -> Array:
        """The first is the end itself, which keeps a block that is already on the grid as it is."""
        steps = np.linspace(-_SHORT * np.sqrt(end / step), _BEYOND, count - 1)
        return np.append(end, end + step * steps)

    if format.has_offset:
        shifts = (np.arange(_SHIFTS) / _SHIFTS + 0.5) % 1 - 0.5
        spans, shifts = np.meshgrid(reaches(format.high - format.low, 1, _SPANS), shifts)
        middles = (format.low + format.high) / 2 + shifts
        return (middles - spans / 2).ravel(), (middles + spans / 2).ravel()
    if table := format.table:
        ends = (table[0], table[0] - table[1]), (table[-1], table[-1] - table[-2])
        return np.zeros(_TRIALS), np.concatenate([reaches(*end, _TRIALS // 2) for end in ends])
    return np.zeros(_TRIALS), reaches(format.low, -1, _TRIALS)
