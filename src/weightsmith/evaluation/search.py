"""Finding the smallest result that meets a budget, in as few evaluations as possible."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from weightsmith.evaluation.budget import Budget
from weightsmith.evaluation.outputs import Run

Setting = TypeVar("Setting")
Result = TypeVar("Result")

# The last tenth of a budget buys under a tenth of a bit, which is less than other data would move it.
_ENOUGH, _AIM = 0.9, 0.95
_CLOSE = 0.025  # log steps
_LONGEST_STRIDE = 6.0
_MOST_RUNS = 8


@dataclass(frozen=True)
class Trial(Generic[Result]):
    result: Result
    run: Run
    spent: float  # the share of the budget


@dataclass(frozen=True)
class Search(Generic[Result]):
    trials: list[Trial[Result]]
    best: Trial[Result]  # the smallest that meets the budget, or if none does, the nearest

    @property
    def is_met(self) -> bool:
        return self.best.spent <= 1


def search_budget(
    budget: Budget,
    explore: Callable[[Callable[[Setting], float]], object],
    attempt: Callable[[Setting], tuple[Result, Run]],
    size: Callable[[Result], float] = lambda result: 0,
    discard: Callable[[Result], object] = lambda result: None,
) -> Search[Result]:
    """Make and evaluate a result at each setting that `explore` asks for: see `by_secant` and `by_bisection`.

    Those go on to coarser settings only, once one has passed, so of two that pass the later is the better,
    unless `size` says otherwise. Each result is given to `discard` as soon as another has beaten it.
    """
    trials: list[Trial[Result]] = []
    standing: list[Trial[Result]] = []

    def spent_at(setting: Setting) -> float:
        result, run = attempt(setting)
        trials.append(Trial(result, run, budget.spent(run)))
        standing.insert(0, trials[-1])
        standing.sort(key=lambda trial: (max(trial.spent, 1), size(trial.result)))
        if len(standing) > 1:
            discard(standing.pop().result)
        return trials[-1].spent

    explore(spent_at)
    return Search(trials, standing[0])


def by_bisection(settings: Sequence[Setting], spent_at: Callable[[Setting], float]) -> Setting | None:
    """Return the first setting that spends at most 1, if any does. They run from the coarsest."""
    if spent_at(settings[0]) <= 1:
        return settings[0]
    index = bisect_left(settings, True, lo=1, key=lambda setting: spent_at(setting) <= 1)
    return settings[index] if index < len(settings) else None


def by_secant(first: float, finest: float, coarsest: float, spent_at: Callable[[float], float]) -> None:
    """Try log steps until one spends nearly all of the budget. If none meets it, `finest` has been tried."""
    # One more doubles the steps, and so the loss about fourfold: the slack, in bits, falls by 2.
    secant = Secant(-math.log2(_AIM), -2.0, finest, coarsest)
    log_step, passing = min(max(first, finest), coarsest), []
    for runs_left in reversed(range(_MOST_RUNS)):
        if (spent := spent_at(log_step)) <= 1:
            passing.append(log_step)
        if _ENOUGH <= spent <= 1:
            return
        guess = secant.next_after(log_step, -math.log2(min(max(spent, 1e-30), 1e30)))
        if any(abs(guess - other) < _CLOSE for other in passing):
            return
        log_step = min(max(guess, log_step - _LONGEST_STRIDE), log_step + _LONGEST_STRIDE)
        log_step = finest if runs_left == 1 and not passing else log_step
        if log_step in secant.points:
            return


@dataclass
class Secant:
    """Finds where a falling function meets a target, keeping between the nearest points on each side."""

    target: float
    slope: float  # a first guess, negative
    least: float
    most: float
    points: dict[float, float] = field(default_factory=dict)

    def next_after(self, x: float, y: float) -> float:
        """Record that the function is `y` at `x`, and return the place to try next."""
        if self.points:
            last_x, last_y = next(reversed(self.points.items()))
            if last_x != x:
                # Where the function is flat, such as when every value rounds to zero, the stride grows.
                self.slope = min((y - last_y) / (x - last_x), self.slope / 4)
        self.points[x] = y
        guess = x + (self.target - y) / self.slope
        above = max((place for place, value in self.points.items() if value > self.target), default=None)
        below = min((place for place, value in self.points.items() if value <= self.target), default=None)
        if above is not None and below is not None and not above < guess < below:
            return (above + below) / 2
        return min(max(guess, self.least), self.most)
