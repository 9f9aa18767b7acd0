"""How much loss each layer does to the outputs when it alone is lowered."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.core.progress import announced
from weightsmith.onnx.graph.layers import Layer, Product
from weightsmith.onnx.measure.probe import Probe
from weightsmith.onnx.precision.activations import site_of
from weightsmith.onnx.precision.plan import Part, Plan
from weightsmith.onnx.precision.precisions import Precision
from weightsmith.onnx.runtime.evaluators import MOST_LOSS, HeldOutEvaluator
from weightsmith.onnx.runtime.outputs import loss_of
from weightsmith.onnx.runtime.sessions import Session
from weightsmith.onnx.runtime.split import shortened

_MOST_MACS = 8e11  # for all the runs together, which is some twenty seconds of one core, but one batch is run
_MACS_FOR_A_VALUE = 30  # the time that it takes to write one out and read it again
_MOST_BATCHES = 8
_TOKENS = 48  # each position is a sample of the noise, so a short sequence tells enough


@dataclass(frozen=True)
class LayerLoss:
    loss: float  # as `loss_of` measures it, with the layer in its lowest precision
    macs: int  # in one run
    outputs: int  # the values that it makes in one run
    reshapes: bool = False  # whether it changed the shape of an output, such as the length of speech


def measure_losses(plan: Plan, evaluator: HeldOutEvaluator, clip_cost: float) -> dict[Part, LayerLoss]:
    """Measure each part that can be lowered, by adding its true error to the float model."""
    layers = [layer for layer in plan.layers if plan.lowest[layer] is not Precision.FLOAT]
    errors = _Errors(plan, clip_cost, evaluator.original.threads)
    probe = Probe(plan.model, layers, evaluator.original, plan.values)
    parts: list[Part] = [*layers, *plan.values]
    losses: dict[Part, list[float]] = {part: [] for part in parts if probe.reaches(part)}
    costs: dict[Part, tuple[int, int]] = {}
    work, reshaping = 0, set[Part]()

    def loss(feeds: Mapping[str, Array], values: Mapping[str, Any], part: Part) -> float:
        clean = {name: values[name] for name in probe.output_names}
        try:
            changed = probe.run(feeds, errors.of(part, values))
        except InputError:  # the error changed a length, which a later error or node no longer fits
            reshaping.add(part)
            return MOST_LOSS
        if any(getattr(clean[name], "shape", ()) != getattr(changed[name], "shape", ()) for name in clean):
            reshaping.add(part)
        return min(loss_of(clean, changed), MOST_LOSS)

    for whole in list(evaluator.split.calibration("Sampling", _MOST_BATCHES)):
        feeds = shortened(whole, evaluator.narrowed, _TOKENS).feeds
        values = probe.watch(feeds)
        for part in announced("Probing layers", losses, len(losses)):
            losses[part].append(loss(feeds, values, part))
        costs = {part: _cost(part, values) for part in losses}
        run = sum(macs + _MACS_FOR_A_VALUE * outputs for macs, outputs in costs.values()) * len(losses)
        if (work := work + run) + run > _MOST_MACS:
            break
    return {
        part: LayerLoss(float(np.mean(losses[part])), *cost, part in reshaping)
        for part, cost in costs.items()
    }


def estimate_losses(plan: Plan) -> dict[Part, LayerLoss]:
    """Estimate the loss of each layer that can be lowered from its statistics, for one input vector."""
    return {
        layer: LayerLoss(known.loss(layer.matrices(), plan.values_of(layer, precision)), layer.size, 0)
        for layer in plan.layers
        if (precision := plan.lowest[layer]) is not Precision.FLOAT and (known := plan.statistics_of(layer))
    }


def _cost(part: Part, values: Mapping[str, Any]) -> tuple[int, int]:
    """Return the layer's multiply-accumulates in one run, and the values that it makes."""
    if isinstance(part, str):
        return 0, values[part].size
    outputs = sum(values[each.node.output[0]].size for each in part.products)
    return outputs * part.layout.inputs, outputs


class _Errors:
    """What a part's lowest precision adds to the values that the probe has for it."""

    def __init__(self, plan: Plan, clip_cost: float, threads: int) -> None:
        self._plan, self._clip_cost, self._threads = plan, clip_cost, threads
        self._carried = plan.carried(plan.lowest)

    def of(self, layer: Part, values: Mapping[str, Any]) -> dict[str, Array]:
        if isinstance(layer, str):
            return {
                layer: self._plan.grid_of(self._carried[layer], self._clip_cost).round(values[layer])
                - values[layer]
            }
        precision = self._plan.lowest[layer]
        rounded = self._plan.values_of(layer, precision)
        change = rounded - layer.matrices()
        if layer.others:
            return {layer.weight: layer.layout.from_matrices(change)}
        errors = {node.output[0]: change[0][values[node.input[1]]] for node in layer.lookups}
        for product in layer.products:
            name, exact = product.node.output[0], values[product.input].astype(np.float32, copy=False)
            with np.errstate(all="ignore"):
                errors[name] = self._apply(layer, product, exact, change)
                if precision is Precision.INT8:
                    noise = self._input_error(layer, product, exact)
                    errors[name] = errors[name] + self._apply(layer, product, noise, rounded)
                if name in self._carried and not self._plan.symmetric:
                    grid = self._plan.grid((name, 1), self._clip_cost)
                    errors[name] = grid.round(values[name] + errors[name]) - values[name]
        return errors

    def _input_error(self, layer: Layer, product: Product, exact: Array) -> Array:
        site = site_of(layer, product)
        divisors, carried = self._plan.divisors.get(site), self._carried.get(product.input)
        if divisors is None and carried:
            rounded = self._plan.grid_of(carried, self._clip_cost).round(exact)
            # In symmetric int8, that rounding is the value's own loss.
            return np.zeros_like(exact) if self._plan.symmetric else np.asarray(rounded - exact)
        factors = np.float32(1) if divisors is None else divisors
        error: Array = self._plan.grid(site, self._clip_cost).round(exact / factors) * factors - exact
        return error

    def _apply(self, layer: Layer, product: Product, values: Array, matrices: Array) -> Array:
        """Return the product with other weights, and with no bias."""
        if not layer.is_conv:
            return np.asarray(values @ matrices[0].T)
        node = helper.make_node(product.node.op_type, ["x", "w"], ["y"])
        node.attribute.extend(product.node.attribute)
        x, w, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xwy")
        graph = helper.make_graph([node], "one layer", [x, w], [y])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
        feeds = {"x": values, "w": layer.as_read_by(node, matrices)}
        return np.asarray(Session(model, threads=self._threads).run(feeds)["y"])
