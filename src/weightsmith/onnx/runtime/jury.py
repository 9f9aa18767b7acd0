"""An original model with the user's samples: some to make choices by, and the rest to judge the result."""

from collections.abc import Callable
from statistics import median
from typing import TypeAlias

from weightsmith.core.errors import InputError
from weightsmith.onnx.runtime.drift import loss_of, run_both
from weightsmith.onnx.runtime.samples import Samples
from weightsmith.onnx.runtime.sessions import Session
from weightsmith.onnx.runtime.split import Split
from weightsmith.shrink.budget import Budget
from weightsmith.shrink.drift import Run
from weightsmith.sources.inputs import Inputs

MOST_LOSS = 1e30  # stands for NaN or infinity in an output, and can still be summed and compared

# Judges one graph of a model that has several, by the outputs of the whole.
Hearing: TypeAlias = Callable[[Session], Run]


class Jury:
    def __init__(
        self,
        original: Session,
        inputs: Inputs,
        budget: Budget | None,
        narrowed: Session | None = None,
        hearing: Hearing | None = None,
    ) -> None:
        """A `narrowed` model is the original for inputs of fixed shapes. The samples must suit that."""
        self._hearing = hearing
        self.original, self.narrowed, self._rule = (
            original,
            narrowed or original,
            budget.rule if budget else None,
        )
        samples = Samples(inputs, self.narrowed)
        self.split, self.notes = Split(samples), list(samples.notes)
        if not self.split.holds_out:
            if budget:
                raise InputError(
                    f"{inputs} holds one batch, and --budget needs others to hold out. Give more samples."
                )
            self.notes.append(
                "With one batch of inputs none is held out, so expect more drift on others. Give more."
            )
        # This raises if the budget bounds none of the outputs, which is better known before the long work.
        if budget and not (budget.rule or hearing):
            budget.spent(run_both(original, original, self.split.calibration("Checking", 1)))

    def judge(self, other: Session) -> Run:
        """On the held-out samples. The times are the median for one run."""
        if self._hearing:
            return self._hearing(other)
        return run_both(self.original, other, self.split.held_out(), self._rule, median)

    def loss(self, other: Session, activity: str, most: int) -> float:
        """The mean over at `most` so many of the batches that choices may rest on."""
        batches = self.split.calibration(activity, most)
        losses = [min(loss_of(self.original.run(b.feeds), other.run(b.feeds)), MOST_LOSS) for b in batches]
        return sum(losses) / len(losses)
