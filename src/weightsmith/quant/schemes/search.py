"""Choosing each group's scale by its effect on the output.

A scale is chosen only when error feedback reaches its group. One that was fitted beforehand would fit values
that have since moved.
"""

import ml_dtypes
import numpy as np

from weightsmith.codecs import _native
from weightsmith.core.dtypes import Array
from weightsmith.quant.feedback import Feedback, in_turn
from weightsmith.quant.schemes.scheme import Scheme


def search_scales(
    scheme: Scheme,
    grid: _native.BlockGrid | _native.Codebook,
    targets: Array,
    feedback: Feedback,
    units: Array,
) -> tuple[Array, Array, Array]:
    """Return the codes, the scales and the offsets. The last two are multiples of their `units`.

    Those are [2, matrices, outputs, super-blocks], where an axis of one serves all.
    """
    assert scheme.group_size
    (matrices, outputs, inputs), size, order = targets.shape, scheme.group_size, feedback.order
    # Only ratios of costs matter, and float32 must hold their products with squared weights.
    costs = feedback.pivots / feedback.pivots.mean(axis=1, keepdims=True)
    costs = np.ascontiguousarray(costs[None][..., order], np.float32)
    found = np.empty((-(-inputs // size), matrices, 2, outputs), np.float32)
    found[:] = np.repeat(units, len(found) // units.shape[3], axis=3).transpose(3, 1, 0, 2)
    shares = feedback.shares if feedback.shares.size else None

    def round_group(targets: Array, errors: Array, start: int, stop: int) -> None:
        _native.search_scales(grid, targets, errors, found[order[start] // size], costs, shares, start, stop)

    codes = in_turn(targets, feedback, round_group, size)
    scales, offsets = found.transpose(2, 1, 3, 0)
    return codes, scales, offsets


def least_unit(scheme: Scheme) -> float:
    """Return the number of which every useful scale is a multiple."""
    return max(float(ml_dtypes.finfo(scheme.scale_type).smallest_subnormal), 2.0**-64) / scheme.global_scale


def storable_floats(scheme: Scheme) -> _native.Storable:
    """Return what a scale of the scheme's own type can be, in its least units."""
    facts = ml_dtypes.finfo(scheme.scale_type)
    most = min(float(facts.max) / scheme.global_scale / least_unit(scheme), 2.0**126)
    return _native.Storable(-most, most, facts.nmant + 1)


def stored_units(scheme: Scheme, wanted: Array) -> Array:
    """Return the nearest positive numbers that the scheme can store, as float32."""
    limits = least_unit(scheme), float(ml_dtypes.finfo(scheme.scale_type).max)
    return np.asarray(np.clip(wanted, *limits).astype(scheme.scale_type), np.float32)
