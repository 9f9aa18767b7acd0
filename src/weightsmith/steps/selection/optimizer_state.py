"""An optimiser's moments: finding them, whatever they are called, and rounding Adam's second."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache

import ml_dtypes
import numpy as np

from weightsmith.core.dtypes import Array, is_float
from weightsmith.core.roles import WEIGHT_ROLES
from weightsmith.core.tensor import Role, Tensor

# Tensors of one shape whose names differ in one word, by that word. It is empty for a name that lacks it.
_Mirror = dict[str, str]

# The usual names of a second moment, and of the first that goes with it.
_FIRSTS = {
    "exp_avg_sq": "exp_avg",
    "max_exp_avg_sq": "exp_avg",
    "v": "m",
    "nu": "mu",
    "velocity": "momentum",
    "adam_v": "adam_m",
    "Adam_1": "Adam",
    "moment2": "moment1",
}
_SAMPLE = 1024  # values
_FEWEST_VALUES = 32  # fewer could all be positive by chance
_TRIES = 3  # a parameter that never had a gradient has moments of zero, which show nothing
_SMALL = 0.05  # a mean squared gradient is far below this
_SKEWED = 1.5  # the mean over the median, which is 2.2 for the squares of normal values


def moments_among(tensors: Mapping[str, Tensor], roles: Mapping[str, Role]) -> set[str]:
    """Return the second moments, which are never negative, and the first moments that go with them.

    What a few matrices show holds for all the tensors that are named in the same way, biases' included.
    """

    @cache
    def sample(name: str) -> Array:
        with np.errstate(invalid="ignore"):
            values = tensors[name].read(0, min(tensors[name].size, _SAMPLE)).astype(np.float64)
        return np.clip(np.nan_to_num(values), -1e100, 1e100)

    def is_telling(name: str) -> bool:
        return roles[name] in WEIGHT_ROLES and tensors[name].size >= _FEWEST_VALUES

    found: set[str] = set()
    for mirrors in _mirrors(tensors):
        telling = [mirror for mirror in mirrors if sum(map(is_telling, mirror.values())) > 1][:_TRIES]
        words = next(filter(None, (_moments_of(mirror, sample) for mirror in telling)), [])
        found.update(mirror[word] for mirror in mirrors for word in words)
    for second, first in adam_pairs(tensors).items():  # whose names leave less for the values to show
        pair = [second, first or second]
        is_pair = all(is_float(tensors[n].dtype) and tensors[n].shape == tensors[second].shape for n in pair)
        if is_pair and tensors[second].size and sample(second).min() >= 0:
            found.update(pair)
    return found


def _mirrors(tensors: Mapping[str, Tensor]) -> Iterator[list[_Mirror]]:
    """Yield the mirrors, in groups that differ by the same words."""
    mirrors: defaultdict[object, _Mirror] = defaultdict(dict)
    for name, tensor in tensors.items():
        if is_float(tensor.dtype) and tensor.size:
            words, shape = tuple(re.split(r"[._/]", name)), tuple(sorted(tensor.shape))
            mirrors[words, shape][""] = name
            for index, word in enumerate(words):
                mirrors[words[:index] + words[index + 1 :], shape][word] = name
    groups = defaultdict(list)
    for mirror in mirrors.values():
        if len(mirror) > 1:
            groups[frozenset(mirror)].append(mirror)
    return iter(groups.values())


def _moments_of(mirror: _Mirror, sample: Callable[[str], Array]) -> list[str]:
    """Return the words of a mirror's moments. It may hold the weight too, which exceeds its first moment."""
    signed = [word for word, name in mirror.items() if sample(name).min() < 0]
    second = [word for word, name in mirror.items() if signed and _is_squares(sample(name))]
    others = [word for word in signed if word not in ("", "weight")]
    first = sorted(others, key=lambda word: np.abs(sample(mirror[word])).mean())[:1]
    return second and second + first


def _is_squares(values: Array) -> bool:
    """Return whether values look like squares, and not like a mask, which is never negative either."""
    if values.size < _FEWEST_VALUES or values.min() < 0 or np.unique(values).size <= 2:
        return False
    return bool(values.mean() < _SMALL or values.mean() > _SKEWED * np.median(values))


def adam_pairs(names: Collection[str]) -> dict[str, str | None]:
    """Map each second moment of Adam and its kin to its first. AMSGrad's greatest one has none."""
    pairs: dict[str, str | None] = {}
    for name in names:
        parts = re.split(r"([./:])", name)
        for place, part in enumerate(parts):
            if (
                part in _FIRSTS
                and (first := "".join([*parts[:place], _FIRSTS[part], *parts[place + 1 :]])) in names
            ):
                pairs[name] = None if part.startswith("max_") else first
    return pairs


def keep_mantissa(values: Array, bits: int) -> Array:
    """Round floats that are finite and not negative to so many bits after the leading one.

    So the relative error is at most `2 ** -(bits + 1)`. Subnormals and the very largest stay.
    """
    limits, words = ml_dtypes.finfo(values.dtype), values.view(f"u{values.itemsize}")
    if (dropped := int(limits.nmant) - bits) <= 0:
        return values
    below_half = (1 << dropped - 1) - 1
    least, most = 1 << int(limits.nmant), np.array(limits.max).view(words.dtype)
    rounded = (words + below_half + (words >> dropped & 1)) >> dropped << dropped
    kept: Array = np.where((words < least) | (rounded > most), words, rounded)
    return kept.view(values.dtype)
