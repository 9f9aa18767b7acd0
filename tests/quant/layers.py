"""Layers with correlated inputs, and what an error in their weights costs."""

import numpy as np

from weightsmith.quant.round import RoundingPlan
from weightsmith.quant.statistics import LayerStatistics


def correlated(rng, count, width):
    mixing = rng.normal(size=(width, width)) / np.arange(1, width + 1)[:, None]
    return rng.normal(size=(count, width)) @ mixing * np.exp(rng.normal(size=width) / 2)


def rounded(weights, scheme, statistics=None):
    return RoundingPlan.of(weights, [scheme], statistics).round(weights, scheme)


def layer_for(layout, rng, count=4000, **known):
    inputs = np.stack([correlated(rng, count, layout.inputs) for _ in range(layout.groups)])
    hessian = inputs.transpose(0, 2, 1) @ inputs / count
    return LayerStatistics(layout, np.float32(hessian), np.float32(inputs.mean(axis=1)), count, **known)


def cost(layer, errors):
    """The sum over outputs of their mean squared error, from [groups, outputs, inputs]."""
    weights = 1 if layer.sensitivity is None else layer.sensitivity
    return float((np.einsum("goi,gij,goj->go", errors, layer.hessian, errors) * weights).sum())
