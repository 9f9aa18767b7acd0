import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.quant.layers import cost, layer_for
from weightsmith.quant.feedback import damp, factorise, round_with_feedback
from weightsmith.quant.statistics import Layout, Moments


def test_it_rounds_as_gptq_does():
    rng = np.random.default_rng(0)
    layer = layer_for(Layout((5, 150)), rng)
    weights = 3 * rng.normal(size=(5, 150))
    upper = np.linalg.cholesky(np.linalg.inv(damp(layer.hessian)[0])).T
    expected = weights.copy()
    for j in range(150):
        expected[:, j:] -= np.outer((expected[:, j] - np.rint(expected[:, j])) / upper[j, j], upper[j, j:])
    rounded = round_with_feedback(
        weights[None], factorise(layer.hessian, order=np.arange(weights.shape[1])), 1
    )
    np.testing.assert_allclose(rounded[0], expected, atol=1e-9)


def test_feedback_lowers_the_error_of_each_groups_outputs_even_with_clipping():
    rng = np.random.default_rng(1)
    layer = layer_for(Layout((60, 48), groups=3), rng)
    weights = 3 * rng.normal(size=(3, 20, 48))
    rounded = round_with_feedback(weights, factorise(layer.hessian), 1, -8, 7)
    assert set(np.unique(rounded)) <= set(range(-8, 8))
    assert cost(layer, rounded - weights) < 0.4 * cost(layer, np.rint(weights).clip(-8, 7) - weights)


def test_each_weight_has_its_own_step_and_a_step_of_zero_holds_it_at_zero():
    rng = np.random.default_rng(2)
    layer = layer_for(Layout((3, 40)), rng)
    weights, steps = rng.normal(size=(1, 3, 40)), rng.choice([0, 1e-4, -2e-4], size=(1, 3, 40))
    weights[steps == 0] = 0
    integers = round_with_feedback(weights, factorise(layer.hessian), steps)
    np.testing.assert_allclose(integers * steps, weights, atol=2e-3)
    assert not integers[steps == 0].any()


@pytest.mark.parametrize("width", [1, 95, 97, 300])
def test_the_factors_multiply_back_to_the_damped_covariance(width):
    hessian = layer_for(Layout((4, width), groups=2), np.random.default_rng(width)).hessian
    feedback = factorise(hessian)
    order, shares = feedback.order, feedback.shares
    product = shares.mT @ (feedback.pivots[:, order, None] * shares)
    expected = damp(hessian)[:, order][:, :, order]
    np.testing.assert_allclose(1.005 * product, expected, atol=1e-4 * expected.max())


@given(st.integers(1, 40), st.integers(1, 12), st.floats(0, 1), st.integers(-15, 15))
def test_singular_covariances_and_dead_inputs_give_values_near_the_weights(width, count, dead, exponent):
    rng = np.random.default_rng(width)
    inputs = rng.normal(size=(1, count, width)) * (rng.random(width) >= dead) * 10.0**exponent
    feedback = factorise(np.float32(inputs.transpose(0, 2, 1) @ inputs / count), count)
    weights = 5 * rng.normal(size=(1, 6, width))
    assert (feedback.pivots > 0).all()
    assert np.abs(round_with_feedback(weights, feedback, 1) - weights).max() < 4


@pytest.mark.parametrize("matrix", [[[1, 9], [9, 1]], [[np.nan, 0], [0, np.inf]], [[-1, 0], [0, 0]]])
def test_what_is_no_covariance_gives_plain_rounding(matrix):
    rounded = round_with_feedback(np.array([[[0.4, 1.6]]]), factorise(np.float32([matrix])), 1)
    assert rounded.tolist() == [[[0, 2]]]


def test_moments_do_not_depend_on_how_the_vectors_are_batched():
    vectors = np.random.default_rng(3).normal(1, 1, size=(2, 37, 20))
    moments = Moments(2, 20)
    for part in np.array_split(vectors, [1, 3, 30, 36], axis=1):
        moments.add(part)
    hessian, mean = moments.averages()
    np.testing.assert_allclose(hessian, np.einsum("gti,gtj->gij", vectors, vectors) / 37, atol=1e-5)
    np.testing.assert_allclose(mean, vectors.mean(axis=1), atol=1e-5)
