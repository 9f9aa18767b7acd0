"""Packing to a number of bits for each value."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass

from weightsmith.archive.writer import Packed
from weightsmith.codecs.grid import GRID_TYPES
from weightsmith.core.errors import InputError
from weightsmith.core.patterns import Patterns
from weightsmith.formats.model import Model
from weightsmith.jobs.pack.packer import Attempt, Packer
from weightsmith.jobs.pack.parts import Changes, Key
from weightsmith.jobs.pack.search import Search
from weightsmith.jobs.pack.weights import Weights
from weightsmith.shrink.selection import Selection, select_weights
from weightsmith.shrink.steps import Steps, choose_steps

# A level is the binary logarithm of the coarseness. At the ends, integers fill 32 bits, or are all zero.
FINEST, COARSEST = -26.0, 16.0

_TOLERANCE = 0.01
_AIM = 0.998  # of the limit; estimates are usually good to a part in a thousand
_NEAR = 0.1  # from an estimate this close, one more step lands within the tolerance
_MOST_ESTIMATES, _MOST_WRITES = 12, 8


@dataclass(frozen=True)
class Rounding:
    """A way to round the chosen weights at any level. One level up saves about a bit for each."""

    changes: Callable[[float], Changes]
    expected_bytes: Callable[[float], float]  # a rough figure that is quick to get

    def level_for(self, size: float) -> float:
        """The finest level, to a hundredth, that is expected to take at most `size` bytes."""
        levels = range(round(100 * FINEST), round(100 * COARSEST))
        return (
            FINEST + bisect.bisect(levels, -size, key=lambda level: -self.expected_bytes(level / 100)) / 100
        )


def choose_weights(
    model: Model, include: Patterns | None, exclude: Patterns | None, also: Patterns | None
) -> Selection:
    dtypes = {name: tensor.dtype for name, tensor in model.checkpoint.items()}
    narrow = {name: "already quantised" for name, dtype in dtypes.items() if dtype not in GRID_TYPES}
    return select_weights(
        model.checkpoint, {**narrow, **model.fixed}, include=include, exclude=exclude, also=also
    )


def data_free(weights: Weights, threads: int) -> Rounding:
    steps: dict[Key, Steps] = {}
    for path in weights.models:
        steps |= choose_steps({key: t for key, t in weights.chosen.items() if key.model == path}, threads)
    return Rounding(
        lambda level: {key: own.rounded(2**level) for key, own in steps.items()},
        lambda level: sum(own.expected_bits(2**level) for own in steps.values()) / 8,
    )


def pack_to_size(packer: Packer, weights: Weights, bits: float, rounding: Callable[[], Rounding]) -> Attempt:
    """The archive of at most `bits` a value: lossless if that fits, else within 1% of that if possible."""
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

    chosen = rounding()
    slope = -sum(tensor.size for tensor in weights.chosen.values()) / 8
    level, slope = _estimate_level(packer, chosen, Search(_AIM * limit - exact, slope, FINEST, COARSEST))
    search = Search((1 - _TOLERANCE / 2) * limit, slope, FINEST, COARSEST)
    for _ in range(_MOST_WRITES):
        attempt = packer.write(
            chosen.changes(level),
            weights.chosen,
            lambda packed: fits(packed) and weights.model_bytes(packed) >= (1 - _TOLERANCE) * limit,
        )
        if attempt.kept:
            return attempt
        if (level := search.next_after(level, weights.model_bytes(attempt.packed))) in search.points:
            break
    # A tiny model's size moves in jumps, so settle for the finest steps that were seen to fit.
    level = min((level for level, size in search.points.items() if size <= limit), default=COARSEST)
    attempt = packer.write(chosen.changes(level), weights.chosen, fits)
    if not attempt.kept:
        raise _too_small(packer, weights, bits, attempt.packed)
    return attempt


def _may_fit_losslessly(packer: Packer, weights: Weights, room: float) -> bool:
    """An estimate counts a repeated tensor each time, so the margin widens where shapes suggest a tie."""
    largest = sorted((tensor.size for tensor in weights.chosen.values()), reverse=True)
    repeated = largest[1] / sum(largest) if largest[1:2] == largest[:1] else 0
    return packer.estimate(weights.chosen) * (0.97 - repeated) <= room


def _estimate_level(packer: Packer, rounding: Rounding, search: Search) -> tuple[float, float]:
    """The level that should meet the search's target, and the slope there."""
    level = rounding.level_for(search.target)
    for _ in range(_MOST_ESTIMATES):
        size = packer.estimate(rounding.changes(level))
        level = search.next_after(level, size)
        if abs(size - search.target) < _NEAR * search.target or level in search.points:
            break
    return level, search.slope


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
