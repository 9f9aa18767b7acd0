"""Gathering the statistics of a graph's layers by running it."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx

from weightsmith.core.dtypes import Array
from weightsmith.onnx.graph.layers import Layer
from weightsmith.onnx.runtime.samples import Batch
from weightsmith.onnx.runtime.sessions import Session
from weightsmith.quant.statistics import LayerStatistics, Moments

WIDE = 4096  # inputs, whose Hessian takes 64 MB
_INPUTS_FOR_EACH_VECTOR = 32


def gather_statistics(
    model: onnx.ModelProto,
    layers: Iterable[Layer],
    batches: Iterable[Batch],
    original: Session,
) -> dict[str, LayerStatistics]:
    """Return by weight the input statistics of the layers that the batches reach with finite values."""
    operands = {layer: tuple(each.operand for each in layer.products) for layer in layers if layer.products}
    if not operands:
        return {}
    moments = {
        key: Moments(layer.layout.groups, layer.layout.inputs, caps=True) for layer, key in operands.items()
    }
    session = original.variant(model, {operand.value for key in moments for operand in key})
    rng = np.random.default_rng(0)
    for batch in batches:
        values: Mapping[str, Array] = {**batch.feeds, **session.run(batch.feeds)}
        for key, sums in moments.items():
            for operand in key:
                if values[operand.value].size:
                    sums.add(operand.vectors(batch.trim(values[operand.value]), rng))
    averages = {key: sums.averages() for key, sums in moments.items() if sums.count > _too_few(sums.inputs)}
    return {
        layer.weight: LayerStatistics(layer.layout, *averages[key], moments[key].count)
        for layer, key in operands.items()
        if key in averages and np.isfinite(averages[key][0]).all()
    }


def _too_few(inputs: int) -> int:
    # A wide Hessian takes gigabytes, and from a handful of vectors it tells nothing.
    return inputs // _INPUTS_FOR_EACH_VECTOR if inputs > WIDE else 0
