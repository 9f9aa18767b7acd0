"""Choosing a base for each new model, among the archives of a store and each other, by their sketches.

Models that are near each other share hashes of their rounded values, so each is compared with only a few.
The bases then form a maximum spanning forest of the bits saved, found by Prim's method.
"""

import heapq
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from weightsmith.core.errors import WeightsmithError
from weightsmith.core.parallel import ordered_map
from weightsmith.core.progress import announced
from weightsmith.sources.chains import MAX_DEPTH, future_chain
from weightsmith.sources.sketch import Sketch
from weightsmith.sources.source import open_source
from weightsmith.sources.store import Store
from weightsmith.storage.locations import address_of

LEAST_GAIN = 0.4  # bits for each value. Unrelated models reach about 0.1 by chance.
_HASHED_SAMPLES = 8
_SIGNS, _ROUNDED = 20, 6  # values in one hash
_FINENESS = (2, 4, 6, 9, 13)  # halvings of the step, from about the size of the values
_FROM_EACH_HASH, _MOST_COMPARED = 3, 12


@dataclass(frozen=True)
class PossibleBase:
    """An archive that may serve as a base."""

    sketch: Sketch
    depth: int  # the links behind it
    root: str  # the last of them, or itself


def packed_in(store: Store, changing: Collection[str], threads: int | None) -> dict[str, PossibleBase]:
    """Return the archives that can be read, and that need none of those that are `changing`."""
    addresses = set(map(address_of, changing))
    locations = [each.location for each in store.archives.values()]

    def packed(location: str) -> PossibleBase | None:
        with suppress(WeightsmithError):
            chain = list(future_chain(location))
            if addresses.isdisjoint(map(address_of, chain)):
                return PossibleBase(Sketch.of(open_source(location)), len(chain) - 1, address_of(chain[-1]))
        return None

    found = announced("Sketching", ordered_map(packed, locations, threads), len(locations))
    return {location: each for location, each in zip(locations, found, strict=True) if each}


def choose_bases(new: Mapping[str, Sketch], old: Mapping[str, PossibleBase]) -> dict[str, str | None]:
    """Return the key of each new model's base, with every base before its dependants.

    Wider floats go first, since they predict their casts exactly. A chain that is full starts again from its
    root if that helps, and else from no base.
    """
    sketches = {key: each.sketch for key, each in old.items()} | dict(new)
    order = {key: place for place, key in enumerate(sorted(sketches, key=_naturally))}
    near = _neighbours({key: sketches[key] for key in order}, new)
    depths, keys = {key: each.depth for key, each in old.items()}, {address_of(key): key for key in old}
    roots = {key: keys.get(each.root) for key, each in old.items()}
    # The root of a new tree waits behind every model of its width that has a base.
    offers: list[tuple[int, float, int, int, str, str]] = [
        (-sketch.width, 0, 0, order[key], key, "") for key, sketch in new.items()
    ]
    heapq.heapify(offers)
    bases: dict[str, str | None] = {}

    def offer(base: str) -> None:
        for key in (key for key in near[base] if key in new and key not in bases):
            if (gain := new[key].gain_from(sketches[base])) < LEAST_GAIN:
                continue
            # Its own gain ranks even a full base, or the rest of a run would all hang from the link before
            # it.
            usable = base if depths[base] < MAX_DEPTH else roots[base]
            usable = usable if usable and new[key].gain_from(sketches[usable]) >= LEAST_GAIN else None
            heapq.heappush(offers, (-new[key].width, -gain, depths[base], order[key], key, usable or ""))

    for key in sorted(old, key=order.__getitem__):
        offer(key)
    while offers:
        *_, key, base = heapq.heappop(offers)
        if key not in bases:
            bases[key] = base or None
            depths[key], roots[key] = (depths[base] + 1, roots[base]) if base else (0, key)
            offer(key)
    return bases


def _neighbours(sketches: Mapping[str, Sketch], new: Collection[str]) -> defaultdict[str, list[str]]:
    """Pair each model with a few of those before it that share a hash, the finest first."""
    buckets: defaultdict[int, list[str]] = defaultdict(list)
    near: defaultdict[str, list[str]] = defaultdict(list)
    for key in sorted(sketches, key=lambda key: key in new):
        found: dict[str, None] = {}
        for bucket in map(buckets.__getitem__, _hashes(sketches[key])):
            if key in new and len(found) < _MOST_COMPARED:
                found |= dict.fromkeys([*bucket[:1], *bucket[-_FROM_EACH_HASH:]])
            bucket.append(key)
        found.pop(key, None)
        for other in found:
            near[key].append(other)
            near[other].append(key)
    return near


def _hashes(sketch: Sketch) -> Iterator[int]:
    samples = [(key, each.values) for key, each in sketch.samples.items() if each.values.any()][
        :_HASHED_SAMPLES
    ]
    for fineness in reversed(_FINENESS):
        for key, values in samples:
            exponent = math.frexp(float(np.abs(values).mean()))[1] - fineness
            yield hash((key, exponent, *np.rint(np.ldexp(values[:_ROUNDED], -exponent)).tolist()))
    for key, values in samples:
        for start in range(0, len(values) - _SIGNS + 1, _SIGNS):
            yield hash((key, start, *(values[start : start + _SIGNS] > 0).tolist()))


def _naturally(name: str) -> list[tuple[int, str]]:
    """Return a sort key by which step-9 comes before step-10."""
    return [(len(part) if place % 2 else 0, part) for place, part in enumerate(re.split(r"(\d+)", name))]
