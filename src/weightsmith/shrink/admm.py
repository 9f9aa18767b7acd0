"""Zeroing the weights that matter least to a model's output, while the others move to make up for them.

Each layer is solved by ADMM, which alternates between a dense least-squares fit and its sparse projection.
The zeros grow over the rounds, so each choice sees what the earlier ones did.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.shrink.least_squares import LinearFit

# Takes the scores of a layer's weights, and marks those that may not be zeroed.
Guard: TypeAlias = Callable[[Array], Array]

_PENALTY = 0.5  # how hard the fit is drawn to the projection. Much less, and the choice never settles.
_CHOOSING_ROUNDS, _SETTLING_ROUNDS = 12, 4
_SLICES = 1000


@dataclass(frozen=True)
class Costs:
    """A layer's weights from the cheapest to lose to the dearest, in slices."""

    counts: Array
    costs: Array  # of the last weight of each slice


def costs_of(layer: LinearFit) -> Costs:
    """Return estimates that compare between layers, made without solving any."""
    correlation, deviations = layer.whitened
    # The determinant's root is the typical share of an input's variance that the others cannot stand in for.
    unique = np.exp(np.minimum(np.linalg.slogdet(correlation).logabsdet / correlation.shape[1], 0))
    costs = np.square(layer.matrices * deviations, dtype=np.float64)
    costs *= (layer.importance * unique[:, None])[..., None]
    ends = np.unique(np.linspace(0, costs.size, _SLICES + 1).astype(np.int64))
    return Costs(np.diff(ends), np.sort(costs, axis=None)[ends[1:] - 1])


def most_for_one(share: float) -> float:
    # Estimates hold for small changes, so a layer keeps at least a third of what the mean one keeps.
    return 1 - (1 - share) / 3


def share_zeros(layers: Mapping[str, Costs], sparsity: float) -> dict[str, int]:
    """Return how many zeros each layer gets, so that the share of all is `sparsity` at the least cost."""
    if not layers:
        return {}
    counts = np.concatenate([each.counts for each in layers.values()])
    costs = np.concatenate([each.costs for each in layers.values()])
    depths = np.concatenate([each.counts.cumsum() / each.counts.sum() for each in layers.values()])
    owners = np.repeat(np.arange(len(layers)), [len(each.counts) for each in layers.values()])
    order = np.lexsort((depths, costs, np.maximum(depths, most_for_one(sparsity))))
    earlier = counts[order].cumsum() - counts[order]
    taken = np.clip(int(counts.sum() * sparsity) - earlier, 0, counts[order])
    return dict(zip(layers, map(int, np.bincount(owners[order], taken, len(layers))), strict=True))


def largest_of_runs(kept: int, run: int, stride: int) -> Guard:
    """Guard the best `kept` of each `run` inputs that lie `stride` apart, as a kernel's channels do."""

    def guard(scores: Array) -> Array:
        runs = scores.reshape(-1, run, stride)
        guarded = np.zeros(runs.shape, bool)
        np.put_along_axis(guarded, np.argsort(-runs, axis=1, kind="stable")[:, :kept], True, axis=1)
        return guarded.reshape(scores.shape)

    return guard


def sparsify(layer: LinearFit, zeros: int, guard: Guard | None = None) -> Array:
    """Return the layer's matrices with `zeros` weights zero. Those that were zero stay so, and count."""
    live = layer.matrices != 0
    if zeros <= live.size - np.count_nonzero(live) and guard is None:
        return layer.matrices
    correlation, deviations = layer.whitened
    inputs = correlation.shape[1]
    pull = _PENALTY * np.linalg.inv(correlation + _PENALTY * np.eye(inputs, dtype=np.float32))
    stakes = np.sqrt(layer.importance / layer.importance.max()).astype(np.float32)[..., None]
    original = layer.matrices * deviations
    sparse, owed, kept = original, np.zeros_like(original), live
    for step in range(1, _CHOOSING_ROUNDS + _SETTLING_ROUNDS + 1):
        wanted = original + (sparse - owed - original) @ pull + owed
        if step <= _CHOOSING_ROUNDS:
            scores = np.abs(wanted) * stakes * live
            if guard:
                scores[guard(scores)] = np.inf
            kept = live & _all_but_least(scores, math.ceil(zeros * step / _CHOOSING_ROUNDS))
        sparse = wanted * kept
        owed = wanted - sparse
    return np.where(kept, layer.restore_power(sparse / deviations), np.float32(0))


def _all_but_least(scores: Array, count: int) -> Array:
    kept = np.ones(scores.size, bool)
    kept[np.argpartition(scores, count - 1, axis=None)[:count]] = False
    return kept.reshape(scores.shape)
