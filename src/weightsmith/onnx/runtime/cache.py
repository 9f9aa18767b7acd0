"""Driving a decoder that has a key-value cache, as a client does."""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any, TypeAlias

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.sources.generators import (
    CROSS,
    IDS,
    LOGITS,
    MASK,
    PAST,
    POSITIONS,
    PRESENT,
    STATES,
    STATES_MASK,
    USES_CACHE,
)

Feeds: TypeAlias = Mapping[str, Array]

_OTHER_INPUTS = {IDS, MASK, POSITIONS, STATES, STATES_MASK, USES_CACHE}
_TIMED_TOKENS = 16


@dataclass(frozen=True)
class Cache:
    """The cache inputs of a decoder, each with its number of heads and their width."""

    heads: Mapping[str, tuple[int, int]]

    @staticmethod
    def of(inputs: Mapping[str, tuple[int | str, ...] | None], outputs: Collection[str]) -> "Cache | None":
        """Return the cache, if the graph follows Optimum's names and takes any number of tokens."""
        heads = {}
        for name, shape in inputs.items():
            match shape:
                case (_, int(count), str(), int(width)) if name.startswith(PAST):
                    heads[name] = count, width
                case (_, int()) if name == IDS:
                    return None
        is_known = IDS in inputs and inputs.keys() - heads.keys() <= _OTHER_INPUTS
        is_known = is_known and {LOGITS, *map(_present, heads)} == set(outputs)
        return Cache(heads) if heads and is_known else None

    def is_in(self, names: Collection[str]) -> bool:
        return any(name in names for name in self.heads)

    @property
    def first_inputs(self) -> set[str]:
        """The inputs that `first_step` can make."""
        return {*self.heads, MASK, POSITIONS, USES_CACHE}

    def first_step(self, feeds: Feeds) -> dict[str, Array]:
        """Return the feeds with an empty cache, and with a mask and positions if they have none."""
        rows = len(feeds[IDS])
        mask = feeds.get(MASK, np.ones_like(feeds[IDS]))
        empty = {name: np.zeros((rows, count, 0, width)) for name, (count, width) in self.heads.items()}
        positions = (mask.cumsum(1) - 1).clip(0)
        return {**empty, MASK: mask, POSITIONS: positions, USES_CACHE: np.array([False]), **feeds}


class Decoding:
    """A batch on its way through a decoder. It may take its prompt in parts, and then go on beyond it."""

    def __init__(self, run: Callable[[Feeds], Mapping[str, Any]], cache: Cache, prompt: Feeds) -> None:
        self._run, self._cache, self._feeds, self._length = run, cache, cache.first_step(prompt), 0

    def step(self, ids: Array) -> Array:
        """Return the logits for these tokens, which follow those of the steps before."""
        feeds, start, stop = self._feeds, self._length, self._length + ids.shape[1]
        beyond = np.tile(np.arange(1, stop - feeds[MASK].shape[1] + 1), (len(ids), 1))
        feeds[MASK] = np.hstack([feeds[MASK], np.ones_like(beyond)])
        feeds[POSITIONS] = np.hstack([feeds[POSITIONS], feeds[POSITIONS][:, -1:] + beyond])
        new = {IDS: ids, MASK: feeds[MASK][:, :stop], POSITIONS: feeds[POSITIONS][:, start:stop]}
        outputs = self._run(feeds | new)
        # Optimum's own decoders give the encoder's keys and values at the first step only.
        feeds |= {
            name: outputs[_present(name)] for name in self._cache.heads if not (start and CROSS in name)
        }
        feeds[USES_CACHE], self._length = np.array([True]), stop
        logits: Array = outputs[LOGITS]
        return logits

    def greedy(self, logits: Array) -> tuple[Array, Array]:
        """Return the likeliest tokens after these logits, and their own."""
        ids = logits[:, -1:].argmax(-1)
        return ids, self.step(ids)

    def timed(self, ids: Array) -> tuple[Array, float]:
        """Return the logits for these tokens, of which the last go singly, and the seconds for one such."""
        logits, seconds = [], []
        for part in np.hsplit(ids, range(max(1, ids.shape[1] - _TIMED_TOKENS), ids.shape[1])):
            start = time.perf_counter()
            logits.append(self.step(part))
            seconds.append(time.perf_counter() - start)
        return np.hstack(logits), median(seconds[1:] or seconds)


def is_cache(output: str) -> bool:
    return output.startswith(PRESENT)


def _present(past: str) -> str:
    return PRESENT + past.removeprefix(PAST)
