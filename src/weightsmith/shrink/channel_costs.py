"""Ranking a layer's input channels by what losing each would cost, given those that rank higher."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.shrink.least_squares import LinearFit


@dataclass(frozen=True, kw_only=True)
class ChannelGroup:
    """Layers that must lose the same channels. If they lost none, `reason` says why."""

    layers: list[str]  # the nodes that make, normalise or read the channels, in the graph's order
    width_before: int  # of the widest layer that makes them
    width_after: int
    reason: str | None


@dataclass(frozen=True)
class Reading:
    """What one layer takes from some channels."""

    channels: Array  # distinct indices, in ascending order
    stakes: Array  # the cost of losing each, if nothing stood in for it
    correlation: Array  # between them

    @staticmethod
    def of(layer: LinearFit, channel_of: Array) -> "Reading":
        """Group the inputs by `channel_of`, which is -1 for none. A kernel reads a channel many times."""
        correlation, deviations = layer.whitened
        stakes = np.einsum("go,goi->i", layer.importance, np.square(layer.matrices * deviations))
        inputs = np.flatnonzero(channel_of >= 0)
        inputs = inputs[np.argsort(channel_of[inputs], kind="stable")]
        channels, starts, counts = np.unique(channel_of[inputs], return_index=True, return_counts=True)
        places = [inputs[starts + place] for place in range(counts.min())]
        blocks = (correlation[:, place[:, None], place].mean(axis=0) for place in places)
        mean = sum(blocks, np.zeros((len(channels),) * 2, np.float32)) / len(places)
        return Reading(channels, np.add.reduceat(stakes[inputs], starts), mean)


def channel_costs(readings: Sequence[Reading], width: int) -> Array:
    """Return the cost of losing each channel, if only the dearer ones are left to stand in for it.

    This is a pivoted Cholesky factorisation of every reader's correlation at once. Of two copies of a
    channel, one is dear and the other costs nothing.
    """
    unexplained = [np.ones(len(each.channels), np.float32) for each in readings]
    factors = [np.zeros_like(each.correlation) for each in readings]
    ranks = [0] * len(readings)
    costs = np.zeros(width)
    waiting = np.ones(width, bool)
    for _ in range(width):
        worth = np.where(waiting, 0.0, -np.inf)
        for each, left in zip(readings, unexplained, strict=True):
            worth[each.channels] += each.stakes * np.maximum(left, 0)
        best = int(worth.argmax())
        costs[best], waiting[best] = worth[best], False
        for index, (each, left, factor) in enumerate(zip(readings, unexplained, factors, strict=True)):
            at, rank = int(np.searchsorted(each.channels, best)), ranks[index]
            if best in each.channels[at : at + 1] and left[at] > 1e-4:
                factor[rank] = (each.correlation[at] - factor[:rank, at] @ factor[:rank]) / np.sqrt(left[at])
                left -= np.square(factor[rank])
                ranks[index] += 1
    return costs
