from dataclasses import replace

import numpy as np
import pytest

from tests.quant.layers import correlated, cost, layer_for
from weightsmith.codecs.grid import Snapped
from weightsmith.quant.statistics import Layout
from weightsmith.shrink.calibrated_grid import can_plan, plan_rounding, round_weight

LAYOUTS = [
    Layout((96, 40)),
    Layout((40, 96), transposed=True),
    Layout((48, 4, 3, 3), groups=3),
    Layout((200, 1, 3, 3), groups=200),
    Layout((1, 300)),
    Layout((1, 30, 3, 3)),
    Layout((300, 1), transposed=True),
    Layout((300, 1)),
]


def quantised(weight, layer, coarseness):
    plan = plan_rounding(weight, layer)
    integers = round_weight(weight, plan, coarseness)
    values = Snapped(plan.grid(coarseness), weight.dtype, integers.reshape(-1)).values()
    return values.reshape(weight.shape), integers


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_every_value_costs_what_the_coarseness_says(layout):
    rng = np.random.default_rng(0)
    layer = layer_for(layout, rng, sensitivity=np.exp(rng.normal(size=(layout.groups, layout.outputs))))
    weight = np.float32(rng.normal(size=layout.shape))
    values, _ = quantised(weight, layer, 0.01)
    assert 0.15 < cost(layer, layout.to_matrices(values - weight)) / (weight.size * 0.01**2 / 12) < 1.6


def test_coupled_outputs_make_up_for_each_other():
    rng = np.random.default_rng(1)
    gradients = correlated(rng, 4000, 128)
    curvature = gradients.T @ gradients / 4000
    coupling = 0.95 * np.corrcoef(gradients.T) + 0.05 * np.eye(128)
    layer = layer_for(Layout((128, 32)), rng, sensitivity=curvature.diagonal()[None], coupling=coupling)
    weight = np.float32(rng.normal(size=(128, 32)))

    def loss_at_equal_size(layer):
        values, integers = quantised(weight, layer, 0.001)
        errors = values - weight
        bits = np.log2(np.abs(integers) + 0.5).mean()
        return np.trace(curvature @ errors @ layer.hessian[0] @ errors.T) * 4**bits

    assert loss_at_equal_size(layer) < 0.5 * loss_at_equal_size(replace(layer, coupling=None))


@pytest.mark.parametrize("layout", LAYOUTS[:3], ids=str)
def test_zeros_stay_zero(layout):
    rng = np.random.default_rng(2)
    weight = np.float32(rng.normal(size=layout.shape) * (rng.random(layout.shape) < 0.5))
    values, _ = quantised(weight, layer_for(layout, rng), 0.001)
    assert not values[weight == 0].any()
    assert np.abs(values - weight).mean() < 0.3 * np.abs(weight).mean()


@pytest.mark.parametrize("coarseness", [1e-30, 1e30])
def test_an_extreme_coarseness_gives_the_weights_or_zeros(coarseness):
    rng = np.random.default_rng(3)
    weight = np.float32(rng.normal(size=(20, 30)))
    values, _ = quantised(weight, layer_for(Layout((20, 30)), rng), coarseness)
    np.testing.assert_allclose(values, weight * (coarseness < 1), atol=1e-2)


@pytest.mark.parametrize("values", [[1, np.nan], [1, np.inf], [0, 0], [1, 60000]])
def test_weights_that_cannot_be_rounded_safely_are_declined(values):
    assert not can_plan(np.float16(values))
    assert can_plan(np.float16([1, 0]))
