"""How much harm each layer does to the outputs when it alone is lowered.

One session serves for all: it adds an input to each layer's output. A run feeds one layer's error there, and
zero to the others.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from weightsmith.core.dtypes import Array
from weightsmith.core.progress import progress
from weightsmith.onnx.precision.editing import Draft
from weightsmith.onnx.precision.feeding import Split, shortened
from weightsmith.onnx.precision.judging import Harm
from weightsmith.onnx.precision.layers import Layer, Product, site_of
from weightsmith.onnx.precision.plan import Plan
from weightsmith.onnx.precision.rounding import Form
from weightsmith.onnx.running import Session

_MOST_MACS = 8e11  # for all the runs together, which is some twenty seconds of one core, but one batch is run
_MOST_BATCHES = 8
_TOKENS = 48  # each position is a sample of the noise, so a short sequence tells enough


@dataclass(frozen=True)
class Fragility:
    harm: float  # as `Harm` measures it, with the layer in its narrowest form
    macs: int  # in one run
    outputs: int  # the values that it makes in one run


def probe(
    plan: Plan, split: Split, original: Session, caution: float, threads: int
) -> dict[Layer, Fragility]:
    """The fragility of each layer that can be lowered."""
    layers = [layer for layer in plan.layers if plan.ladders[layer][0] is not Form.FLOAT]
    errors = _Errors(plan, caution, threads)
    draft, ports = _with_ports(plan.model, layers)
    watched = {name for layer in layers for node in layer.nodes for name in _watched(node)}
    watched -= {each.name for each in original.inputs}
    tapped = Session(draft.finish(watched), threads=threads, label=original.label)
    silence = dict.fromkeys(ports.values(), np.zeros((), np.float32))
    harms: dict[Layer, list[float]] = {layer: [] for layer in layers}
    outputs: dict[Layer, int] = {}
    work = 0
    for whole in list(split.calibration("Sampling", _MOST_BATCHES)):
        batch = shortened(whole, original, _TOKENS)
        feeds = batch.feeds | silence
        values = batch.feeds | tapped.run(feeds)
        harm = Harm({name: values[name] for name in original.output_names}, batch)
        with progress("Probing layers", len(layers)) as advance:
            for layer in layers:
                injected = {ports[name]: error for name, error in errors.of(layer, values).items()}
                harms[layer].append(harm.of(tapped.run(feeds | injected)))
                advance(1)
        outputs = {
            layer: sum(values[each.node.output[0]].size for each in layer.products) for layer in layers
        }
        run = sum(count * layer.layout.inputs for layer, count in outputs.items()) * len(layers)
        if (work := work + run) + run > _MOST_MACS:
            break
    return {
        layer: Fragility(float(np.mean(harms[layer])), count * layer.layout.inputs, count)
        for layer, count in outputs.items()
    }


def _watched(node: onnx.NodeProto) -> list[str]:
    return [node.input[1]] if node.op_type == "Gather" else [node.input[0], node.output[0]]


def _with_ports(model: onnx.ModelProto, layers: list[Layer]) -> tuple[Draft, dict[str, str]]:
    """The model with an input added to each output of the layers, and the names of those inputs."""
    draft = Draft(model)
    ports = {node.output[0]: draft.input("error") for layer in layers for node in layer.nodes}
    for node in model.graph.node:
        if (name := next(iter(node.output), "")) in ports:
            exact = draft.keep(node, output=draft.fresh(f"{name}/exact"))
            draft.add("Sum", exact, ports[name], output=name)  # an Add might be fused as a bias
        else:
            draft.keep(node)
    return draft, ports


class _Errors:
    """What a layer's narrowest form adds to the outputs of its nodes."""

    def __init__(self, plan: Plan, caution: float, threads: int) -> None:
        self._plan, self._caution, self._threads = plan, caution, threads
        self._carried = plan.carried({layer: ladder[0] for layer, ladder in plan.ladders.items()})

    def of(self, layer: Layer, values: Mapping[str, Any]) -> dict[str, Array]:
        form = self._plan.ladders[layer][0]
        rounded = self._plan.codes(layer, form).values()
        change = rounded - layer.matrices()
        errors = {node.output[0]: change[0][values[node.input[1]]] for node in layer.lookups}
        for product in layer.products:
            name, exact = product.node.output[0], values[product.input].astype(np.float32, copy=False)
            with np.errstate(all="ignore"):
                errors[name] = self._apply(layer, product, exact, change)
                if form is Form.INT8:
                    noise = self._input_error(layer, product, exact)
                    errors[name] = errors[name] + self._apply(layer, product, noise, rounded)
                if name in self._carried:
                    grid = self._plan.grid((name, 1), self._caution)
                    errors[name] = grid.round(values[name] + errors[name]) - values[name]
        return errors

    def _input_error(self, layer: Layer, product: Product, exact: Array) -> Array:
        site = site_of(layer, product)
        site = (self._carried[site[0]], 1) if site[0] in self._carried else site
        divisors = self._plan.divisors.get(site, np.float32(1))
        error: Array = self._plan.grid(site, self._caution).round(exact / divisors) * divisors - exact
        return error

    def _apply(self, layer: Layer, product: Product, values: Array, matrices: Array) -> Array:
        """The product with other weights, and with no bias."""
        if not layer.is_conv:
            return np.asarray(values @ matrices[0].T)
        node = helper.make_node("Conv", ["x", "w"], ["y"])
        node.attribute.extend(product.node.attribute)
        x, w, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xwy")
        graph = helper.make_graph([node], "one layer", [x, w], [y])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
        feeds = {"x": values, "w": layer.as_read_by(node, matrices)}
        return np.asarray(Session(model, threads=self._threads).run(feeds)["y"])
