import math
from types import SimpleNamespace

import pytest

from weightsmith.core.errors import UsageError
from weightsmith.evaluation.budget import Budget


def run(*outputs):
    return SimpleNamespace(outputs=outputs, missing=[])


def output(kl=None, relative_error=None):
    return SimpleNamespace(kl=kl, relative_error=relative_error)


@pytest.mark.parametrize(
    ("text", "budget"),
    [
        ("kl=0.02", Budget(kl=0.02)),
        (" KL = 2e-2 ", Budget(kl=0.02)),
        ("error=0.01", Budget(error=0.01)),
        ("error=1,kl=3", Budget(kl=3, error=1)),
    ],
)
def test_a_budget_is_read_and_written_back(text, budget):
    assert Budget.parse(text) == budget
    assert Budget.parse(str(budget)) == budget


@pytest.mark.parametrize(
    "text", ["", "0.02", 0.02, "kl", "kl=", "kl=x", "kl=nan", "kl=0", "kl=-1", "kl=inf", "ppl=3", "kl=1,kl=2"]
)
def test_anything_else_is_wrong_usage(text):
    with pytest.raises(UsageError, match="--budget"):
        Budget.parse(text)


def test_the_worst_output_decides():
    outputs = run(output(0.01, 0.5), output(0.03, 0.1), output(None, 0.2))
    assert Budget(kl=0.02).spent(outputs) == pytest.approx(1.5)
    assert Budget(error=0.25).spent(outputs) == pytest.approx(4)
    assert Budget(kl=0.03, error=0.2).is_met(outputs)
    assert not Budget(kl=0.03, error=0.19).is_met(outputs)


@pytest.mark.parametrize("broken", [output(), output(math.nan, math.nan)])
def test_an_output_that_cannot_be_compared_never_passes(broken):
    assert not Budget(kl=1).is_met(run(output(0, 0), broken))
    assert not Budget(error=1).is_met(run(output(0, 0), broken))


def test_kl_needs_a_distribution():
    with pytest.raises(UsageError, match="error="):
        Budget(kl=1).spent(run(output(None, 0.1)))
