"""`--budget`: how far a model's outputs may lie from the original's."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from weightsmith.core.errors import UsageError
from weightsmith.evaluation.outputs import OutputDifference, Run

# Given the original's outputs and the result's, each by name, it says whether the result is good enough.
Rule: TypeAlias = Callable[[dict[str, Any], dict[str, Any]], bool]

_USAGE = "Give kl=0.02 for logits or probabilities, error=0.01 for other outputs, or both with a comma."


@dataclass(frozen=True)
class Budget:
    """Limits that every output must keep to.

    `kl` bounds the mean KL divergence, in nats, of the outputs that are distributions. `error` bounds the
    relative error of those that `kl` does not cover. A `rule` stands in for both.
    """

    kl: float | None = None
    error: float | None = None
    rule: Rule | None = None

    @staticmethod
    def of(given: str | Rule | None) -> "Budget | None":
        """Return the budget of a job that runs ONNX models, which may be a function."""
        return None if given is None else Budget(rule=given) if callable(given) else Budget.parse(given)

    @staticmethod
    def parse(text: str | Rule) -> "Budget":
        if callable(text):
            raise UsageError(
                f"Only prune, quantize and compare take a function as the budget, for ONNX. {_USAGE}"
            )
        limits: dict[str, float] = {}
        for part in str(text).split(","):
            measure, _, number = (word.strip() for word in part.lower().partition("="))
            try:
                limit = float(number)
            except ValueError:
                limit = math.nan
            if measure not in ("kl", "error") or measure in limits or math.isnan(limit):
                raise UsageError(f"--budget {text!r} is not a budget. {_USAGE}")
            if not 0 < limit < math.inf:
                raise UsageError(f"--budget {measure} must be finite and above zero, not {number}.")
            limits[measure] = limit
        return Budget(limits.get("kl"), limits.get("error"))

    def spent(self, run: Run) -> float:
        """Return the share of the budget that the worst output uses: 1 or less meets it.

        Relative error counts squared, so that the share follows the power of the noise for both measures.
        """
        if self.rule:
            return 0 if run.accepted else math.inf
        if run.missing:
            return math.inf
        shares = [share for output in run.outputs if (share := self._share(output)) is not None]
        if not shares:
            raise UsageError(
                "No output of the model is logits or probabilities, so there is no KL to bound. "
                "Bound the relative error instead, as in --budget error=0.01."
            )
        return max(math.inf if math.isnan(share) else share for share in shares)

    def halved(self) -> "Budget":
        """Return the budget for one of two sources of noise. A rule cannot be shared out."""
        return replace(self, kl=self.kl and self.kl / 2, error=self.error and self.error / math.sqrt(2))

    def is_met(self, run: Run) -> bool:
        return self.spent(run) <= 1

    def unbounded(self, run: Run) -> list[OutputDifference]:
        """Return the outputs that the budget says nothing of, such as boxes under a limit on KL alone."""
        return [] if self.rule else [output for output in run.outputs if self._share(output) is None]

    def __str__(self) -> str:
        if self.rule:
            return getattr(self.rule, "__name__", "a function")
        return ",".join(f"{measure}={limit:g}" for measure, limit in vars(self).items() if limit is not None)

    def _share(self, output: OutputDifference) -> float | None:
        if self.kl is not None and output.kl is not None:
            return output.kl / self.kl
        if output.relative_error is None:
            return math.inf
        if self.error is None:
            return None
        share = output.relative_error / self.error
        return share * share


def is_accepted(rule: Rule, first: Mapping[str, list[Any]], second: Mapping[str, list[Any]]) -> bool:
    """Ask the rule about each output's batches, joined along their first axis if their shapes allow."""

    def joined(batches: list[Any]) -> Any:
        shapes = {each.shape[1:] if getattr(each, "ndim", 0) else None for each in batches}
        return np.concatenate(batches) if len(shapes) == 1 and None not in shapes else batches

    verdict = rule(*({name: joined(each) for name, each in outputs.items()} for outputs in (first, second)))
    if not isinstance(verdict, bool | np.bool_):
        raise UsageError(
            f"The budget's function must return True or False, not {verdict!r}. Compare it with a limit."
        )
    return bool(verdict)
