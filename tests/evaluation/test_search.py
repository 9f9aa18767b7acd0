import math
from functools import partial

from hypothesis import given
from hypothesis import strategies as st

from weightsmith.evaluation.budget import Budget
from weightsmith.evaluation.outputs import OutputDifference, Run
from weightsmith.evaluation.search import by_bisection, by_secant, search_budget

SECANT = partial(by_secant, 0.0, -15.0, 15.0)


def search(explore, kl_at, budget=None, **hooks):
    """Each result is its setting."""

    def attempt(setting):
        output = OutputDifference(name="y", kl=kl_at(setting))
        figures = {"samples": 1, "missing": [], "seconds_a": 1, "seconds_b": 1, "accepted": output.kl <= 1}
        return setting, Run(data="x", shapes={}, machine="", outputs=[output], **figures)

    return search_budget(budget or Budget(kl=1), explore, attempt, **hooks)


@given(st.floats(-6, 4), st.floats(2.5, 6))
def test_a_smooth_loss_takes_three_runs_at_most(edge, growth):
    found = search(SECANT, lambda log_step: growth ** (log_step - edge))
    assert len(found.trials) <= 3
    assert 0.9 <= found.best.spent <= 1


@given(st.floats(-14, 10), st.sampled_from([0, 0.5]), st.sampled_from([1.01, 50, math.inf]))
def test_any_loss_that_can_be_met_is_met_at_the_coarsest_step_that_passed(edge, below, above):
    found = search(SECANT, lambda log_step: below if log_step <= edge else above)
    assert (len(found.trials) <= 8, found.is_met) == (True, True)
    assert found.best.result == max(trial.result for trial in found.trials if trial.result <= edge)


@given(st.integers(0, 99), st.sampled_from([Budget(kl=1), Budget(rule=bool)]))
def test_bisection_finds_the_first_that_passes_and_discards_all_others(first, budget):
    discarded, explore = [], partial(by_bisection, range(100))
    found = search(explore, lambda setting: 2 * (setting < first), budget, discard=discarded.append)
    assert (found.best.result, found.is_met, len(found.trials) <= 8) == (first, True, True)
    assert sorted([*discarded, first]) == sorted(trial.result for trial in found.trials)


def test_if_none_passes_the_best_is_the_nearest():
    found = search(partial(by_bisection, range(3)), [4, 2, 3].__getitem__)
    assert (found.is_met, found.best.spent) == (False, min(trial.spent for trial in found.trials))


def test_of_those_that_pass_the_smallest_wins_whatever_its_setting():
    found = search(
        partial(by_bisection, range(9)), lambda setting: 2 * (setting < 1), size=lambda each: -each
    )
    assert found.best.result == 5
