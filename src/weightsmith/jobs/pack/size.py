"""Packing to a number of bits for each value."""

import math
from collections.abc import Callable

from weightsmith.archive.writer import Packed
from weightsmith.core.errors import InputError
from weightsmith.evaluation.search import Secant
from weightsmith.jobs.pack.packer import Attempt, Packer
from weightsmith.jobs.pack.rounding import COARSEST, FINEST, Rounding
from weightsmith.jobs.pack.weights import Weights

_TOLERANCE = 0.01
_AIM = 0.998  # of the limit; estimates are usually good to a part in a thousand
_ENTRY_BYTES = 64  # for each tensor, in its file's header and the archive's index, both compressed
_NEAR = 0.1  # from an estimate this close, one more step lands within the tolerance
_MOST_ESTIMATES, _MOST_WRITES = 12, 8


def pack_to_size(packer: Packer, weights: Weights, bits: float, planned: Callable[[], Rounding]) -> Attempt:
    """Write at most `bits` a value: lossless if that fits, else within 1% of that if possible."""
    limit = bits * weights.values / 8
    exact = packer.estimate(weights.exact)

    def fits(packed: Packed) -> bool:
        return weights.model_bytes(packed) <= limit or not weights.values

    if not weights.chosen or _may_fit_losslessly(packer, weights, limit - exact):
        attempt = packer.write({}, {}, fits)
        if attempt.kept:
            return attempt
        if not weights.chosen:
            raise _too_small(packer, weights, bits, attempt.packed)

    rounding, size = planned(), _AIM * limit - exact
    slope = -sum(tensor.size for tensor in weights.chosen.values()) / 8
    log_step, slope = _estimate_log_step(packer, rounding, Secant(size, slope, FINEST, COARSEST))
    overhead = _ENTRY_BYTES * (len(weights.chosen) + len(weights.left))
    changes, log_step = rounding.steered(log_step, size - overhead, packer.estimate)
    search = Secant((1 - _TOLERANCE / 2) * limit, slope, FINEST, COARSEST)
    finest = None  # of the changes that fit
    for _ in range(_MOST_WRITES):
        attempt = packer.write(
            changes,
            weights.chosen,
            lambda packed: fits(packed) and weights.model_bytes(packed) >= (1 - _TOLERANCE) * limit,
        )
        if attempt.kept:
            return attempt
        if fits(attempt.packed) and (finest is None or log_step < finest[0]):
            finest = log_step, changes
        if (log_step := search.next_after(log_step, weights.model_bytes(attempt.packed))) in search.points:
            break
        changes = rounding.changes(log_step)
    # A tiny model's size moves in jumps, so settle for the finest steps that were seen to fit.
    attempt = packer.write(finest[1] if finest else rounding.changes(COARSEST), weights.chosen, fits)
    if not attempt.kept:
        raise _too_small(packer, weights, bits, attempt.packed)
    return attempt


def _may_fit_losslessly(packer: Packer, weights: Weights, room: float) -> bool:
    # An estimate counts a repeated tensor each time, so the margin widens where shapes suggest a tie.
    largest = sorted((tensor.size for tensor in weights.chosen.values()), reverse=True)
    repeated = largest[1] / sum(largest) if largest[1:2] == largest[:1] else 0
    return packer.estimate(weights.chosen) * (0.97 - repeated) <= room


def _estimate_log_step(packer: Packer, rounding: Rounding, search: Secant) -> tuple[float, float]:
    """Return the log step that should meet the search's target, and the slope there."""
    log_step = rounding.log_step_for(search.target)
    for _ in range(_MOST_ESTIMATES):
        size = rounding.size_at(log_step, packer.estimate)
        log_step = search.next_after(log_step, size)
        if abs(size - search.target) < _NEAR * search.target or log_step in search.points:
            break
    return log_step, search.slope


def _too_small(packer: Packer, weights: Weights, bits: float, smallest: Packed) -> InputError:
    least = math.ceil(8000 * weights.model_bytes(smallest) / weights.values) / 1000
    cause = (
        "what stays exact takes that with every weight zero"
        if weights.chosen
        else "it has no weight to round"
    )
    return InputError(
        f"{packer.source.label} cannot be packed in {bits:g} bits a value. The smallest size is {least:g} "
        f"bits, as {cause}. Ask for more, or name more tensors to round with --also."
    )
