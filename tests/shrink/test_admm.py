import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from weightsmith.quant.statistics import LayerStatistics, Layout
from weightsmith.shrink.admm import costs_of, largest_of_runs, share_zeros, sparsify
from weightsmith.shrink.channel_costs import Reading, channel_costs
from weightsmith.shrink.least_squares import LinearFit

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.normal(size=(24, 32))
CORRELATED = RANDOM.normal(size=(4000, 32)) @ (RANDOM.normal(size=(32, 32)) * 0.85 ** np.arange(32)[:, None])


def layer_of(weight, inputs, *, has_bias=False, sensitivity=None):
    hessian, mean = np.float32(inputs.T @ inputs / len(inputs)), np.float32(inputs.mean(0))
    known = None if sensitivity is None else np.full((1, len(weight)), sensitivity)
    statistics = LayerStatistics(Layout(weight.shape), hessian[None], mean[None], len(inputs), known)
    return LinearFit.of(weight, statistics, has_bias)


def loss(pruned, inputs=CORRELATED):
    return np.square(inputs @ (pruned - WEIGHT).T).mean()


def test_refitting_loses_a_fraction_of_what_magnitude_does():
    by_magnitude = WEIGHT * (np.abs(WEIGHT) > np.median(np.abs(WEIGHT)))
    (sparse,) = sparsify(layer_of(WEIGHT, CORRELATED), WEIGHT.size // 2)
    assert loss(sparse) < loss(by_magnitude) / 5


def test_a_small_weight_on_a_loud_input_outlasts_a_large_one_on_a_quiet_input():
    inputs = np.random.default_rng(1).normal(size=(500, 3)) * [100, 1, 1]
    assert (sparsify(layer_of(np.array([[0.1, 1, 2]]), inputs), 1) != 0).tolist() == [[[True, False, True]]]


def test_a_bias_takes_up_the_change_in_the_mean():
    inputs = CORRELATED + 5
    layer = layer_of(WEIGHT, inputs, has_bias=True)
    sparse = sparsify(layer, WEIGHT.size // 2)
    assert (inputs @ sparse[0].T + layer.bias_shift(sparse)).mean(0) == pytest.approx(
        (inputs @ WEIGHT.T).mean(0), abs=1e-3
    )


@given(
    st.integers(0, 48),
    st.integers(1, 12),
    st.sampled_from([0, 1e-6, 1, 1e6]),
    st.booleans(),
    st.integers(0, 99),
)
def test_any_data_gives_the_zeros_asked_for_and_revives_none(zeros, count, scale, has_bias, seed):
    random = np.random.default_rng(seed)
    weight = random.normal(size=(6, 8)) * (random.random((6, 8)) < 0.8)
    inputs = scale * (random.normal(size=(count, 8)) * (random.random(8) < 0.7) + random.integers(2, size=8))
    layer = layer_of(weight, inputs, has_bias=has_bias)
    (sparse,) = sparsify(layer, zeros)
    assert np.isfinite(sparse).all()
    assert not sparse[weight == 0].any()
    assert np.count_nonzero(sparse == 0) == max(zeros, np.count_nonzero(weight == 0))
    assert np.isfinite(costs_of(layer).costs).all()
    assert np.isfinite(layer.refit(np.arange(8) < 3)).all()


@pytest.mark.parametrize(("kept", "run", "stride"), [(2, 4, 1), (1, 4, 2), (3, 8, 4)])
def test_a_guard_gives_the_pattern(kept, run, stride):
    zeros = WEIGHT.size * (run - kept) // run
    sparse = sparsify(layer_of(WEIGHT, CORRELATED), zeros, largest_of_runs(kept, run, stride))
    assert (np.count_nonzero(sparse.reshape(-1, run, stride), axis=1) == kept).all()


@given(st.floats(0.05, 0.95))
def test_a_sensitive_layer_gets_fewer_of_an_exact_total(sparsity):
    costs = {
        n: costs_of(layer_of(WEIGHT, CORRELATED, sensitivity=s)) for n, s in (("firm", 1), ("frail", 1e6))
    }
    zeros = share_zeros(costs, sparsity)
    assert sum(zeros.values()) == int(2 * WEIGHT.size * sparsity)
    assert zeros["frail"] < zeros["firm"] < WEIGHT.size


def test_of_two_copies_of_a_channel_only_one_is_dear():
    inputs = np.random.default_rng(2).normal(size=(5000, 3))[:, [0, 0, 1, 2]]
    layer = layer_of(np.array([[3.1, 3, 2, 1.5]]), inputs)
    assert np.argsort(channel_costs([Reading.of(layer, np.arange(4))], 4)).tolist() == [1, 3, 2, 0]
    assert layer.refit(np.arange(4) != 1)[0, 0] == pytest.approx([6.1, 0, 2, 1.5], abs=0.1)
