"""Mixed precision: choosing for each layer among candidates that trade size and speed against loss."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Generic, TypeVar

import numpy as np

Key = TypeVar("Key", bound=Hashable)
Choice = TypeVar("Choice")

_NEGLIGIBLE_SHARE = 0.002  # of the loss
_CAUTION = 16  # times the loss of a typical layer, which calls for two bits more
_MOST_SHRINKAGE = 8  # so that a kind that is mostly dead does not starve its live layers
_MOST_CELLS = 1 << 16
_PRICES = 2 ** np.linspace(-8, 8, 255)  # of time, where 1 makes all of it as dear as all the loss


@dataclass(frozen=True)
class Candidate(Generic[Choice]):
    choice: Choice  # a scheme, or whatever else a container calls a precision
    bits: float  # for each weight
    loss: float  # estimated, in the model's outputs, if this layer alone is changed
    slowdown: float = 0.0  # the work that it adds over the candidate before it


@dataclass(frozen=True)
class Candidates(Generic[Choice]):
    """What one layer may take, from the fewest bits to the most."""

    options: Sequence[Candidate[Choice]]
    weights: int
    work: float = 0.0  # that the layer does in one run, with its first option

    @property
    def loss_at_no_bits(self) -> float:
        """One figure for all the options, as each bit more leaves a quarter of the loss."""
        return float(np.mean([each.loss * 4**each.bits for each in self.options]))

    def scaled(self, factor: float) -> "Candidates[Choice]":
        return replace(self, options=[replace(each, loss=factor * each.loss) for each in self.options])


@dataclass(frozen=True)
class Upgrade(Generic[Key]):
    """Moving a layer to its next option."""

    key: Key
    option: int  # the number of the one that it moves to
    gain: float  # the loss that this removes
    bits: float
    slowdown: float


@dataclass(frozen=True, kw_only=True)
class LayerChoice:
    """What became of one layer, for a report."""

    name: str
    weights: int
    precision: str
    reason: str | None  # given if it was kept in a higher precision than was asked for


def with_guesses(
    layers: Mapping[Key, Candidates[Choice]], unknown: Collection[Key]
) -> dict[Key, Candidates[Choice]]:
    """Give the `unknown` layers a cautious guess at their loss, on the scale of the others'."""
    known = [layer for key, layer in layers.items() if key not in unknown]
    total = sum(layer.loss_at_no_bits for layer in known)
    density = _CAUTION * float(total / sum(layer.weights for layer in known) if total else 1)

    def guessed(layer: Candidates[Choice]) -> Candidates[Choice]:
        options = [replace(each, loss=density * layer.weights / 4**each.bits) for each in layer.options]
        return replace(layer, options=options)

    return {key: guessed(layer) if key in unknown else layer for key, layer in layers.items()}


def shrunk_by_kind(
    layers: Mapping[Key, Candidates[Choice]], kinds: Mapping[Key, Hashable]
) -> dict[Key, Candidates[Choice]]:
    """Move the loss of each layer that has a kind halfway to that kind's median, on a log scale.

    One layer's estimate can be 20 times too high, as for the values of a token that attention rests on. The
    median of many is steadier.
    """
    members = defaultdict[Hashable, dict[Key, float]](dict)
    for key, kind in kinds.items():
        if loss := layers[key].loss_at_no_bits:
            members[kind][key] = loss / layers[key].weights
    shrunk = dict(layers)
    for losses in members.values():
        logs = np.log(list(losses.values()))
        factors = np.exp((np.median(logs) - logs) / 2).clip(1 / _MOST_SHRINKAGE, _MOST_SHRINKAGE)
        shrunk |= {key: layers[key].scaled(x) for key, x in zip(losses, factors.tolist(), strict=True)}
    return shrunk


def choices_after(
    layers: Mapping[Key, Candidates[Choice]], upgrades: Sequence[Upgrade[Key]]
) -> dict[Key, Choice]:
    options = {upgrade.key: upgrade.option for upgrade in upgrades}
    return {key: layer.options[options.get(key, 0)].choice for key, layer in layers.items()}


def all_upgrades(layers: Mapping[Key, Candidates[Choice]]) -> list[Upgrade[Key]]:
    """Return every upgrade of every layer, the largest gain first."""
    upgrades = [
        Upgrade(key, option, low.loss - high.loss, layer.weights * (high.bits - low.bits), high.slowdown)
        for key, layer in layers.items()
        for option, (low, high) in enumerate(pairwise(layer.options), 1)
    ]
    return sorted(upgrades, key=lambda upgrade: -upgrade.gain)


def affordable_upgrades(
    layers: Mapping[Key, Candidates[Choice]], *, spare_bits: float, spare_work: float, ruinous: float
) -> list[Upgrade[Key]]:
    """Return those that remove more than their layer's share of the loss, within the bits and work to spare.

    `spare_work` is a share of all the work. A `ruinous` loss is removed at any cost, unless that would leave
    the model as it was.
    """
    upgrades = all_upgrades(layers)
    taken = [upgrade for upgrade in upgrades if upgrade.gain > ruinous]
    taken = taken if len(taken) < len(upgrades) else []
    rest = upgrades[len(taken) :]
    loss = sum(upgrade.gain for upgrade in rest)
    weights = sum(layer.weights for layer in layers.values())
    work = sum(layer.work for layer in layers.values()) or 1

    def cost(upgrade: Upgrade[Key]) -> float:
        return max(upgrade.bits / spare_bits, upgrade.slowdown / (spare_work * work), 1e-9)

    options, bits, slowdown = {upgrade.key: upgrade.option for upgrade in taken}, 0.0, 0.0
    for upgrade in sorted(rest, key=lambda upgrade: -upgrade.gain / cost(upgrade)):
        layer = layers[upgrade.key]
        share = layer.weights / weights if upgrade.bits else layer.work / work
        is_sensitive = upgrade.gain > loss * max(share, upgrade.slowdown / work, _NEGLIGIBLE_SHARE)
        fits = bits + upgrade.bits <= spare_bits and slowdown + upgrade.slowdown <= spare_work * work
        if is_sensitive and fits and options.get(upgrade.key, 0) == upgrade.option - 1:
            taken.append(upgrade)
            options[upgrade.key] = upgrade.option
            bits, slowdown = bits + upgrade.bits, slowdown + upgrade.slowdown
    return taken


def upgrade_steps(layers: Mapping[Key, Candidates[Choice]]) -> list[Sequence[Upgrade[Key]]]:
    """Return ever longer starts of `all_upgrades`, for a search. To take them all would be to do nothing."""
    upgrades = all_upgrades(layers)
    return [upgrades[:count] for count in range(len(upgrades) or 1)]


def least_loss_within(layers: Mapping[Key, Candidates[Choice]], bits: float) -> dict[Key, Choice]:
    """Return the choices of the least total loss in at most `bits`, or else those of the fewest bits.

    It is a knapsack, solved by dynamic programming. Taking the best upgrade each time can miss widely, since
    an embedding may be half of a model.
    """
    extras = [
        np.array([round(layer.weights * (each.bits - layer.options[0].bits)) for each in layer.options])
        for layer in layers.values()
    ]
    spare = bits - sum(layer.weights * layer.options[0].bits for layer in layers.values())
    spare = min(max(spare, 0), sum(each[-1] for each in extras))
    unit = max(int(np.gcd.reduce(np.concatenate([[0], *extras]))), spare / _MOST_CELLS, 1)
    costs, cells = [np.ceil(each / unit).astype(int) for each in extras], int(spare / unit)
    if spare == sum(each[-1] for each in extras):
        cells = sum(each[-1] for each in costs)
    least, best = np.zeros(cells + 1), []  # for each room, the least loss of the layers so far
    for layer, cost in zip(layers.values(), costs, strict=True):
        losses = np.full((len(cost), cells + 1), np.inf)
        for row, option, start in zip(losses, layer.options, cost, strict=True):
            row[start:] = least[: len(row[start:])] + option.loss
        least = losses.min(axis=0)
        best.append(losses.argmin(axis=0).astype(np.uint8))
    choices = {}
    for (key, layer), cost, option in reversed(list(zip(layers.items(), costs, best, strict=True))):
        choices[key] = layer.options[option[cells]].choice
        cells -= cost[option[cells]]
    return dict(reversed(choices.items()))


def least_loss_in_time(
    layers: Mapping[Key, Candidates[Choice]],
    bits: float,
    time_of: Callable[[Key, Choice], float],
    most: float,
) -> dict[Key, Choice]:
    """Do as `least_loss_within`, at the lowest price on time that keeps the total to `most`, if any does."""

    def at(price: float) -> dict[Key, Choice]:
        def priced(key: Key, layer: Candidates[Choice]) -> Candidates[Choice]:
            options = [replace(o, loss=o.loss + price * time_of(key, o.choice)) for o in layer.options]
            return replace(layer, options=options)

        return least_loss_within({key: priced(key, layer) for key, layer in layers.items()}, bits)

    def is_quick(choices: Mapping[Key, Choice]) -> bool:
        return sum(time_of(key, choice) for key, choice in choices.items()) <= most

    if is_quick(free := at(0)):
        return free
    loss = sum(
        each.loss for key, layer in layers.items() for each in layer.options if each.choice == free[key]
    )
    prices = (_PRICES * loss / most).tolist()

    def cheapest() -> float:
        found = bisect_left(prices, True, key=lambda price: is_quick(at(price)))
        return prices[found] if found < len(prices) else 0

    # The price that turns the largest layer may be far more than the others need, so it is set again.
    largest = max(layers, key=lambda key: time_of(key, free[key]))
    choice = at(cheapest())[largest]
    fixed = replace(
        layers[largest], options=[each for each in layers[largest].options if each.choice == choice]
    )
    layers = {**layers, largest: fixed}
    return at(cheapest())
