from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from weightsmith.quant.allocate import (
    Candidate,
    Candidates,
    affordable_upgrades,
    choices_after,
    least_loss_in_time,
    least_loss_within,
    shrunk_by_kind,
    upgrade_steps,
)


def ladders_with(**losses):
    return {
        name: Candidates(
            [Candidate("narrow", 4, loss), Candidate("wide", 8, loss / 100), Candidate("exact", 32, 0)],
            100,
            100,
        )
        for name, loss in losses.items()
    }


def test_the_bits_to_spare_go_to_the_most_sensitive():
    candidates = ladders_with(a=0.01, b=0.2, c=0.3, d=0.01)
    upgrades = affordable_upgrades(candidates, spare_bits=500, spare_work=1, ruinous=1)
    assert choices_after(candidates, upgrades) == {"a": "narrow", "b": "narrow", "c": "wide", "d": "narrow"}


def test_a_ruinous_tensor_is_widened_with_nothing_to_spare():
    candidates = ladders_with(a=0.01, b=5)
    upgrades = affordable_upgrades(candidates, spare_bits=1, spare_work=1, ruinous=1)
    assert choices_after(candidates, upgrades) == {"a": "narrow", "b": "wide"}


def test_a_search_steps_through_the_largest_gains_and_never_takes_all():
    steps = upgrade_steps(ladders_with(a=1, b=4, c=2))
    assert ["".join(each.key for each in step) for step in steps] == ["", "b", "bc", "bca", "bcab", "bcabc"]


@given(st.integers(0, 2**32), st.floats(0, 1))
def test_the_least_harm_within_a_size_is_that_of_trying_every_choice(seed, share):
    rng = np.random.default_rng(seed)
    candidates = {
        key: Candidates(
            [Candidate(bits, bits, rng.random() * 4.0**-bits) for bits in (2, 3, 4.5)],
            2 * int(rng.integers(1, 99)),
        )
        for key in "abcde"
    }
    weights = [each.weights for each in candidates.values()]
    room = (2 + 2.5 * share) * sum(weights)
    fitting = (
        each
        for each in product(*(each.options for each in candidates.values()))
        if np.dot([r.bits for r in each], weights) <= room
    )
    best = min(fitting, key=lambda options: sum(option.loss for option in options))
    assert list(least_loss_within(candidates, room).values()) == [option.choice for option in best]


def test_a_limit_on_time_gives_up_the_slow_form_where_it_gains_least():
    def options(loss):
        return Candidates([Candidate("fast", 4, loss), Candidate("slow", 5, 0.1)], 10)

    candidates, times = {"a": options(9), "b": options(1), "c": options(3)}, {"fast": 1, "slow": 2}
    chosen = [least_loss_in_time(candidates, 150, lambda key, form: times[form], most) for most in (6, 5, 4)]
    assert [[key for key in forms if forms[key] == "slow"] for forms in chosen] == [
        ["a", "b", "c"],
        ["a", "c"],
        ["a"],
    ]


def test_a_loss_moves_halfway_to_the_median_of_its_kind():
    layers = ladders_with(faint=1, usual=4, loud=100, exact=0, alone=900, guessed=7)
    kinds = dict.fromkeys(("faint", "usual", "loud", "exact"), "values") | {"alone": "head"}
    losses = {name: each.options[0].loss for name, each in shrunk_by_kind(layers, kinds).items()}
    assert losses == pytest.approx(
        {"faint": 2, "usual": 4, "loud": 20, "exact": 0, "alone": 900, "guessed": 7}
    )


def test_layers_of_a_kind_are_compared_weight_for_weight():
    (small,) = ladders_with(small=1).values()
    layers = {"small": small, "large": Candidates(small.scaled(4).options, 4 * small.weights)}
    assert shrunk_by_kind(layers, dict.fromkeys(layers, "values")) == layers


def test_dead_layers_do_not_starve_the_live_ones_of_their_kind():
    layers = ladders_with(a=1e-30, b=1e-30, live=8)
    assert shrunk_by_kind(layers, dict.fromkeys(layers, "values"))["live"].options[0].loss == pytest.approx(1)
