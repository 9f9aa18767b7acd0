"""`--budget`: how far a model's outputs may lie from the original's."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.notes import note
from weightsmith.evaluation.accuracy import Accuracy, samples_to_show
from weightsmith.evaluation.outputs import CHECK_LABELS, OutputDifference, Run

# Given the original's outputs and the result's, each by name, it says whether the result is good enough.
Rule: TypeAlias = Callable[[dict[str, Any], dict[str, Any]], bool]

_USAGE = (
    "Give kl=0.02 for logits or probabilities, error=0.01 for other outputs, top1=0.01 for labelled samples, "
    "or several with commas."
)


@dataclass(frozen=True)
class Budget:
    """Limits that every output must keep to.

    `kl` bounds the mean KL divergence, in nats, of the outputs that are distributions. `error` bounds the
    relative error of those that `kl` does not cover. `top1` bounds the share of labelled samples that
    is lost, at the far end of its confidence interval. A `rule` stands in for them all.
    """

    kl: float | None = None
    error: float | None = None
    top1: float | None = None
    rule: Rule | None = None

    @staticmethod
    def of(given: str | Rule | None) -> "Budget | None":
        """Return the budget of a job that runs ONNX models, which may be a function."""
        return None if given is None else Budget(rule=given) if callable(given) else Budget.parse(given, True)

    @staticmethod
    def parse(text: str | Rule, has_labels: bool = False) -> "Budget":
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
            if measure not in ("kl", "error", "top1") or measure in limits or math.isnan(limit):
                raise UsageError(f"--budget {text!r} is not a budget. {_USAGE}")
            if not 0 < limit < math.inf:
                raise UsageError(f"--budget {measure} must be finite and above zero, not {number}.")
            limits[measure] = limit
        if "top1" in limits and not has_labels:
            raise UsageError(
                f"--budget top1 is for ONNX classifiers, in prune, quantize and compare. {_USAGE}"
            )
        if limits.get("top1", 0) >= 1:
            raise UsageError("--budget top1 is a share of the samples: for one point, give top1=0.01.")
        return Budget(limits.get("kl"), limits.get("error"), limits.get("top1"))

    def spent(self, run: Run) -> float:
        """Return the share of the budget that the worst output uses: 1 or less meets it.

        Relative error counts squared, so that the share follows the power of the noise for both measures.
        """
        if self.rule:
            return 0 if run.accepted else math.inf
        if run.missing:
            return math.inf
        shares = [share for output in run.outputs if (share := self._share(output)) is not None]
        shares += [max(0, -self._accuracy(run).top1.low) / self.top1] if self.top1 else []
        if not shares:
            raise UsageError(
                "No output of the model is logits or probabilities, so there is no KL to bound. "
                "Bound the relative error instead, as in --budget error=0.01."
            )
        return max(math.inf if math.isnan(share) else share for share in shares)

    def require_enough(self, unchanged: Run, given: int) -> None:
        """Refuse samples on which not even the original itself could be shown to meet `top1`."""
        assert self.top1
        if (own := self._accuracy(unchanged).samples) < (needed := samples_to_show(self.top1) or 0):
            raise InputError(
                f"{own:,} of the {given:,} samples are held out, which is too few to tell a loss of "
                f"{100 * self.top1:g}%. It takes {needed:,} held out if no answer changes, and about "
                f"{samples_to_show(self.top1, self.top1, self.top1):,} if twice that share does. Half are "
                "held out, or all but about 256. Give more, or allow more."
            )

    def note_doubt(self, run: Run) -> None:
        """Note it if `top1` fails only for want of samples."""
        if self.top1 and -(accuracy := self._accuracy(run)).top1.low > self.top1:
            needed = accuracy.samples_to_show(self.top1)
            if needed and accuracy.top1.a - accuracy.top1.b < self.top1:
                note(
                    f"{accuracy.samples:,} samples are too few to tell whether the loss is within "
                    f"{100 * self.top1:g}%. If more went alike, it would take about {needed:,}."
                )

    def halved(self) -> "Budget":
        """Return the budget for one of two sources of noise. A rule cannot be shared out."""
        return replace(self, kl=self.kl and self.kl / 2, error=self.error and self.error / math.sqrt(2))

    def is_met(self, run: Run) -> bool:
        return self.spent(run) <= 1

    def unbounded(self, run: Run) -> list[OutputDifference]:
        """Return the outputs that the budget says nothing of, such as boxes under a limit on KL alone."""
        counted = run.accuracy.output if self.top1 and run.accuracy else None
        return [] if self.rule else [x for x in run.outputs if self._share(x) is None and x.name != counted]

    def __str__(self) -> str:
        if self.rule:
            return getattr(self.rule, "__name__", "a function")
        return ",".join(f"{measure}={limit:g}" for measure, limit in vars(self).items() if limit is not None)

    def _accuracy(self, run: Run) -> Accuracy:
        if run.accuracy is None:
            raise UsageError(
                "--budget top1 needs a classifier, and --inputs with labels: a folder for each class, or an "
                "npz with an array named labels."
            )
        if run.accuracy.is_near_chance:
            raise InputError(
                f"The original is right on only {run.accuracy.top1.a:.1%} of {run.data}, so a loss of "
                f"accuracy cannot show. {CHECK_LABELS}"
            )
        return run.accuracy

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
