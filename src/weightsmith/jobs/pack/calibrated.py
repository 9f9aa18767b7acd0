"""Rounding with statistics. Each weight is planned once, and can then be rounded at any level."""

import math
import pickle
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from weightsmith.codecs.gridded import ChosenTensor
from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.core.progress import progress
from weightsmith.core.tensor import Tensor
from weightsmith.formats.statistics import Statistics, open_statistics
from weightsmith.jobs.pack.parts import Changes, Key
from weightsmith.jobs.pack.sizing import Rounding
from weightsmith.jobs.pack.weights import Weights
from weightsmith.shrink.calibrated import Plan, can_plan, log_spread, plan_rounding, round_weight
from weightsmith.shrink.steps import Steps, choose_steps
from weightsmith.storage.locations import Location
from weightsmith.storage.spill import Spill


@dataclass(frozen=True)
class _Planned:
    tensor: Tensor
    pickled: Tensor  # the plan, which is about as large as the layer's statistics
    log_spread: float

    def expected_bits(self, log_coarseness: float) -> float:
        """If the values were normal."""
        return (
            self.tensor.size
            * math.log2(1 + 2 * math.pi * math.e * 4 ** (self.log_spread - log_coarseness))
            / 2
        )

    def rounded(self, coarseness: float, spill: Spill) -> ChosenTensor:
        plan: Plan = pickle.loads(self.pickled.numpy().data)  # from our own nameless file
        integers = round_weight(self.tensor.numpy(), plan, coarseness)
        return ChosenTensor(self.tensor.dtype, spill.keep(_narrowed(integers)), plan.grid(coarseness))


class Calibration:
    """Statistics for the chosen weights. Making one refuses statistics that came from other weights."""

    def __init__(self, location: Location, weights: Weights, threads: int) -> None:
        self._weights, self._threads = weights, threads
        self._statistics = _open_for(location, weights)
        self._planned: dict[Key, _Planned] = {}
        self._reasons: dict[Key, str] = {}

    def rounding(self) -> Rounding:
        """As `data_free` gives, with a level that means about the same rate."""
        self._plan()
        planned, fallback = self._planned, self._fallback()
        sizes = [each.tensor.size for each in planned.values()]
        offset = sum(each.log_spread * each.tensor.size for each in planned.values()) / (sum(sizes) or 1)

        def changes(level: float) -> Changes:
            rounded: dict[Key, Tensor] = {key: steps.rounded(2**level) for key, steps in fallback.items()}
            spill = Spill()
            with progress("Rounding", sum(sizes)) as advance:
                for key, each in planned.items():
                    rounded[key] = each.rounded(2 ** (level + offset), spill)
                    advance(each.tensor.size)
            return {key: rounded[key] for key in self._weights.chosen}

        def expected_bytes(level: float) -> float:
            bits = sum(each.expected_bits(level + offset) for each in planned.values())
            return (bits + sum(steps.expected_bits(2**level) for steps in fallback.values())) / 8

        return Rounding(changes, expected_bytes)

    def uncalibrated(self) -> dict[str, str]:
        """The weights that `rounding` left to the data-free rule, with the reasons."""
        return {self._weights.label(key): reason for key, reason in self._reasons.items()}

    def _plan(self) -> None:
        chosen, spill = self._weights.chosen, Spill()
        with progress("Planning", sum(tensor.size for tensor in chosen.values())) as advance:
            for key, tensor in chosen.items():
                statistics = self._statistics.get(key.model)
                layer = None if statistics is None else statistics.get(key.name)
                axes = self._weights.models[key.model].stored_axes.get(key.name)
                if layer is None:
                    self._reasons[key] = "no statistics"
                elif axes and (layer := layer.as_stored(axes)) is None:
                    self._reasons[key] = "stored with its axes shuffled"
                elif not can_plan(weight := tensor.numpy()):
                    self._reasons[key] = "all zero, extreme or not finite"
                else:
                    plan = plan_rounding(weight, layer)
                    pickled = spill.keep(np.frombuffer(pickle.dumps(plan), np.uint8))
                    self._planned[key] = _Planned(tensor, pickled, log_spread(weight, plan))
                advance(tensor.size)

    def _fallback(self) -> dict[Key, Steps]:
        """The data-free rule judges a tensor among the others of its model, so it is shown them all."""
        steps: dict[Key, Steps] = {}
        for path in {key.model for key in self._reasons}:
            siblings = {key: tensor for key, tensor in self._weights.chosen.items() if key.model == path}
            steps |= choose_steps(siblings, self._threads)
        return {key: steps[key] for key in self._reasons}


def _open_for(location: Location, weights: Weights) -> Mapping[str, Statistics]:
    """The statistics by the path of each model that they fit, of which there must be one."""
    fitting, refusals = {}, []
    for path, model in weights.models.items():
        try:
            fitting[path] = open_statistics(location, model)
        except InputError as refusal:
            refusals.append(refusal)
    if refusals and not fitting:
        raise refusals[0]
    return fitting


def _narrowed(integers: Array) -> Array:
    return integers.astype(np.min_scalar_type(-1 - int(np.abs(integers).max())))
