"""How much each layer of a graph matters. There are no gradients, so noise is added to each in turn."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from weightsmith.core.dtypes import Array, is_float
from weightsmith.core.errors import InputError
from weightsmith.core.progress import progress
from weightsmith.onnx.calibration import Layer, find_layers
from weightsmith.onnx.graphs import constant_tensors
from weightsmith.onnx.running import Session
from weightsmith.onnx.samples import Batch
from weightsmith.shrink.statistics import LayerStatistics

_NOISE = 0.03  # of an output's spread: about what rounding adds, and enough to show above float16's own error
_WIDEST_RATIO = 1e3  # between a layer and the median one, so that a few samples cannot write a layer off


def add_sensitivities(
    proto: onnx.ModelProto,
    layers: Mapping[str, LayerStatistics],
    batches: Sequence[Batch],
    *,
    threads: int | None = None,
) -> dict[str, LayerStatistics] | None:
    """The layers with sensitivities to the outputs' relative error. Each batch is run once for each layer.

    The noise measures one number for a layer, and `importance` guesses how its outputs share it. None if the
    model's outputs are random, or are not smooth functions of its layers.
    """
    uses = {name: found for name, found in find_layers(proto.graph).items() if name in layers}
    constants = constant_tensors(proto.graph)
    guesses = {
        name: layer.importance(layer.layout.to_matrices(numpy_helper.to_array(constants[name])).astype("f4"))
        for name, layer in layers.items()
    }
    try:
        probe = _Probe(proto, uses, threads)
        spreads = {name: _NOISE / np.sqrt(guess.size * guess.reshape(-1)) for name, guess in guesses.items()}
        with progress("Probing", len(batches)) as advance:
            effects = np.zeros(len(layers))
            for batch in batches:
                effects += probe.effects(batch, spreads)
                advance(1)
    except InputError:
        return None
    typical = np.median(effects)
    if not (np.isfinite(effects).all() and typical > 0):
        return None
    effects = effects.clip(typical / _WIDEST_RATIO, typical * _WIDEST_RATIO) / (len(batches) * _NOISE**2)
    return {
        name: replace(layer, sensitivity=(effect * guesses[name]).astype(np.float32))
        for (name, layer), effect in zip(layers.items(), effects, strict=True)
    }


class _Probe:
    """The model with one more input for each layer, which is added to that layer's output."""

    def __init__(self, proto: onnx.ModelProto, uses: Mapping[str, list[Layer]], threads: int | None) -> None:
        self._uses = uses
        self._outputs = [output.name for output in proto.graph.output]
        self._rng = np.random.default_rng(0)
        constants = constant_tensors(proto.graph)
        types = {layer.node.output[0]: constants[name].data_type for name in uses for layer in uses[name]}
        self._silence = {f"{value}/noise": np.zeros(()) for value in types}
        noisy = onnx.ModelProto()
        noisy.CopyFrom(proto)
        graph = noisy.graph
        for index in reversed(range(len(graph.node))):
            if (value := next(iter(graph.node[index].output), "")) in types:
                graph.node[index].output[0] = clean = f"{value}/clean"
                graph.node.insert(index + 1, helper.make_node("Add", [clean, f"{value}/noise"], [value]))
                graph.node.insert(index + 1, helper.make_node("Shape", [clean], [f"{value}/shape"]))
                graph.input.append(helper.make_tensor_value_info(f"{value}/noise", types[value], None))
                graph.output.append(onnx.ValueInfoProto(name=f"{value}/shape"))
        self._session = Session(noisy, threads=threads)

    def effects(self, batch: Batch, spreads: Mapping[str, Array]) -> list[float]:
        """The outputs' relative squared error for each weight, with noise of this spread at each output."""
        feeds = batch.feeds | self._silence
        clean = self._session.run(feeds)
        if self._error(clean, self._session.run(feeds)):
            return [np.nan] * len(spreads)
        effects = []
        for name, spread in spreads.items():
            noises = {}
            for layer in self._uses[name]:
                shape = clean[f"{layer.node.output[0]}/shape"]
                noise = self._rng.standard_normal(shape, np.float32)
                np.moveaxis(noise, layer.output_axis if noise.ndim > 1 else 0, -1)[...] *= spread
                noises[f"{layer.node.output[0]}/noise"] = noise
            effects.append(self._error(clean, self._session.run(feeds | noises)))
        return effects

    def _error(self, clean: Mapping[str, Any], noisy: Mapping[str, Any]) -> float:
        total = 0.0
        for name in self._outputs:
            if isinstance(clean[name], np.ndarray) and is_float(clean[name].dtype) and clean[name].size:
                if clean[name].shape != noisy[name].shape:
                    return np.nan
                expected, actual = clean[name].astype(np.float64), noisy[name].astype(np.float64)
                with np.errstate(all="ignore"):
                    total += float(np.sum((actual - expected) ** 2) / (np.sum(expected**2) or 1))
        return total
