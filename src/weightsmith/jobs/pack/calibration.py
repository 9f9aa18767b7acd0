"""Rounding with statistics. Each weight is planned once, and can then be rounded at any log step."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.core.parallel import matrix_map
from weightsmith.core.progress import announced
from weightsmith.core.tensor import ArrayTensor, Tensor
from weightsmith.formats.statistics import Statistics, open_statistics
from weightsmith.jobs.pack.packer import Attempt, MeasuredTensor
from weightsmith.jobs.pack.parts import Key
from weightsmith.jobs.pack.rounding import Rounding, data_free_rounding
from weightsmith.jobs.pack.weights import Weights
from weightsmith.quant.statistics import LayerStatistics
from weightsmith.shrink.calibrated_grid import GridPlan, can_plan, log_spread, plan_rounding, round_weight
from weightsmith.shrink.error import Error, tensor_error
from weightsmith.storage.locations import Location
from weightsmith.storage.spill import Spill

_WORK_BYTES = 16  # for each weight of a tensor, while it is planned or rounded
_SAMPLED_OUTPUTS = 256
_NEGLIGIBLE = 0.1  # the relative error of a model's weights, below which its loss is not worth estimating
# By whether the model is a graph. Its loss is half the outputs' squared relative error, and another's is KL.
# The estimate is of second order, and has been as little as a third of a true KL near 1.
_MOST_LOSS = {True: 0.5**2 / 2, False: 0.3}
_MOST_OF_ERASED = 0.5**2  # at which the layers' outputs have a relative error of a half


@dataclass(frozen=True)
class _Planned:
    tensor: Tensor
    plan: Callable[[], GridPlan]  # from disk, as it is about as large as the layer's statistics
    log_spread: float
    offset: float = 0.0  # to the plan's own log step, so that one means about the data-free rate

    def expected_bits(self, log_step: float) -> float:
        """Estimate the bits as if the values were normal."""
        variance = 4 ** (self.log_spread - self.offset - log_step)
        return self.tensor.size * math.log2(1 + 2 * math.pi * math.e * variance) / 2

    def rounded(self, log_step: float, spill: Spill) -> MeasuredTensor:
        plan = self.plan()
        weight, coarseness = self.tensor.numpy(), 2 ** (log_step + self.offset)
        integers = _narrowed(round_weight(weight, plan, coarseness))
        rounded = MeasuredTensor(weight.dtype, spill.keep(integers), plan.grid(coarseness))
        rounded.error = tensor_error(ArrayTensor(weight), rounded, quick=True)
        return rounded


class Calibration:
    """Statistics for the chosen weights. Making one refuses statistics that came from other weights."""

    def __init__(self, location: Location, weights: Weights, threads: int) -> None:
        self._weights, self._threads = weights, threads
        self._statistics = _open_for(location, weights)
        self.uncalibrated: dict[str, str] = {}  # why `rounding` left each of these to the data-free rule

    def rounding(self) -> Rounding:
        chosen, spill = self._weights.chosen, Spill()
        sizes = [tensor.size for tensor in chosen.values()]
        work_bytes = _WORK_BYTES * max(sizes)
        done = zip(
            chosen,
            matrix_map(lambda key: self._plan(key, spill), chosen, self._threads, work_bytes),
            strict=True,
        )
        plans = dict(announced("Planning", done, sum(sizes), lambda item: chosen[item[0]].size))
        reasons = {key: each for key, each in plans.items() if isinstance(each, str)}
        planned = {key: each for key, each in plans.items() if isinstance(each, _Planned)}
        self.uncalibrated = {self._weights.label(key): reason for key, reason in reasons.items()}
        count = sum(each.tensor.size for each in planned.values())
        offset = sum(each.log_spread * each.tensor.size / count for each in planned.values())
        rounders = dict(data_free_rounding(self._weights, self._threads).rounders if reasons else {})
        rounders |= {key: replace(each, offset=offset) for key, each in planned.items()}
        return Rounding({key: rounders[key] for key in chosen}, self._threads, work_bytes)

    def hurt(self, attempt: Attempt) -> dict[str, str]:
        """Return the tensors that cost the most, if the statistics show that rounding has ruined their model.

        Error feedback makes large errors on purpose, so only their effect on the outputs can tell.
        """
        hurt = {}
        for path, model in self._weights.models.items():
            own = {key: tensor for key, tensor in attempt.steered.items() if key.model == path}
            if sum((attempt.errors[key] for key in own), Error()).relative_error < _NEGLIGIBLE:
                continue
            losses = {key: self._losses(key, tensor) for key, tensor in own.items()}
            loss, if_erased = map(sum, zip(*losses.values(), strict=True))
            if loss > _MOST_LOSS[model.format.has_graph] or loss > _MOST_OF_ERASED * if_erased:
                for key in sorted(losses, key=lambda key: -losses[key][0]):
                    if losses[key][0] * len(losses) >= loss:
                        hurt[self._weights.label(key)] = f"estimated loss {losses[key][0]:.2g} of {loss:.2g}"
        return hurt

    def _losses(self, key: Key, rounded: Tensor) -> tuple[float, float]:
        """Estimate from some outputs the loss that the rounded weight adds, and that zeros would add."""
        layer = self._layer(key)
        assert not isinstance(layer, str)
        before, after = (
            layer.layout.to_matrices(each.numpy()) for each in (self._weights.chosen[key], rounded)
        )
        importance = layer.importance(before)
        # The most important are few and cost the most, so a sample is spread over their order.
        stride = -(-layer.layout.outputs // _SAMPLED_OUTPUTS)
        outputs = np.argsort(importance.sum(axis=0))[stride // 2 :: stride]
        weights = before[:, outputs].astype(np.float32)
        loss, if_erased = (
            stride * float((importance[:, outputs] * ((each @ layer.hessian) * each).sum(axis=2)).sum()) / 2
            for each in (after[:, outputs].astype(np.float32) - weights, weights)
        )
        return loss, if_erased

    def _layer(self, key: Key) -> LayerStatistics | str:
        """Return the statistics of a weight as it is stored, or why it has none."""
        statistics = self._statistics.get(key.model)
        if (layer := None if statistics is None else statistics.get(key.name)) is None:
            return "no statistics"
        axes = self._weights.models[key.model].stored_axes.get(key.name)
        return (layer.as_stored(axes) if axes else layer) or "stored with its axes shuffled"

    def _plan(self, key: Key, spill: Spill) -> _Planned | str:
        """Return the weight's plan, or why there can be none."""
        tensor = self._weights.chosen[key]
        if isinstance(layer := self._layer(key), str):
            return layer
        if not can_plan(weight := tensor.numpy()):
            return "all zero, extreme or not finite"
        plan = plan_rounding(weight, layer)
        return _Planned(tensor, spill.keep_object(plan), log_spread(weight, plan))


def _open_for(location: Location, weights: Weights) -> Mapping[str, Statistics]:
    """Return the statistics by the path of each model that they fit, of which there must be one."""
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
    return integers.astype(np.min_scalar_type(-1 - max(int(integers.max()), -int(integers.min()))))
