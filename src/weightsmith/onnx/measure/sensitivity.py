"""How much each layer of a graph matters. There are no gradients, so noise is added to each in turn."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.core.progress import announced
from weightsmith.onnx.graph.layers import Layer
from weightsmith.onnx.measure.probe import Probe
from weightsmith.onnx.runtime.outputs import loss_of
from weightsmith.onnx.runtime.samples import Batch
from weightsmith.onnx.runtime.sessions import Session
from weightsmith.quant.statistics import LayerStatistics

_NOISE = 0.03  # of an output's spread: about what rounding adds, and enough to show above float16's own error
_WIDEST_RATIO = 1e3  # between a layer and the median one, so that a few samples cannot write a layer off


def add_sensitivities(
    model: onnx.ModelProto,
    layers: Iterable[Layer],
    statistics: Mapping[str, LayerStatistics],
    batches: Sequence[Batch],
    original: Session,
) -> dict[str, LayerStatistics] | None:
    """Add sensitivities to the outputs' relative error. Each batch is run once for each layer.

    The noise measures one number for a layer, and `importance` guesses how its outputs share it. None if the
    model's outputs are random, or are not smooth functions of its layers.
    """
    guesses = {
        layer: statistics[layer.weight].importance(layer.matrices().astype(np.float32))
        for layer in layers
        if layer.products and layer.weight in statistics
    }
    spreads = {
        layer: _NOISE / np.sqrt(guess.size * guess.reshape(layer.products[0].width, -1).mean(axis=1))
        for layer, guess in guesses.items()
    }
    effects, rng = np.zeros(len(guesses)), np.random.default_rng(0)
    try:
        probe = Probe(model, guesses, original)
        for batch in announced("Probing", batches, len(batches)):
            effects += _effects(probe, batch, spreads, rng)
    except InputError:
        return None
    typical = np.median(effects)
    if not (np.isfinite(effects).all() and typical > 0):
        return None
    effects = effects.clip(typical / _WIDEST_RATIO, typical * _WIDEST_RATIO) / (len(batches) * _NOISE**2)
    return {
        layer.weight: replace(statistics[layer.weight], sensitivity=(effect * guess).astype(np.float32))
        for (layer, guess), effect in zip(guesses.items(), effects, strict=True)
    }


def _effects(
    probe: Probe, batch: Batch, spreads: Mapping[Layer, Array], rng: np.random.Generator
) -> list[float]:
    """Return the outputs' relative squared error for each layer, with noise of these spreads added."""
    values = probe.watch(batch.feeds)
    clean = {name: values[name] for name in probe.output_names}

    def loss(errors: Mapping[str, Array]) -> float:
        return loss_of(clean, probe.run(batch.feeds, errors), by_kl=False, if_reshaped=np.nan)

    def noises_of(layer: Layer) -> dict[str, Array]:
        noises = {}
        for product in layer.products if probe.reaches(layer) else ():
            name = product.node.output[0]
            noises[name] = noise = rng.standard_normal(values[name].shape, np.float32)
            np.moveaxis(noise, product.output_axis if noise.ndim > 1 else 0, -1)[...] *= spreads[layer]
        return noises

    is_random = loss({}) != 0
    return [np.nan if is_random else loss(noises_of(layer)) for layer in spreads]
