"""Judging models by their outputs: ONNX models on `--inputs`, and transformers models on `--text`."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.extras import require_extra
from weightsmith.formats.model import Model
from weightsmith.shrink.budget import Budget
from weightsmith.sources.pretrained import CONFIG, Description, description_of
from weightsmith.sources.source import Source
from weightsmith.storage.locations import Location

if TYPE_CHECKING:
    from weightsmith.torch.drift import Tally


@dataclass(frozen=True, kw_only=True)
class OutputDifference:
    """If an output cannot be compared, `problem` says why and it has no figures."""

    name: str
    max_error: float | None = None
    relative_error: float | None = None
    kl: float | None = None
    top1_agreement: float | None = None
    problem: str | None = None


@dataclass(frozen=True, kw_only=True)
class Run:
    """The reference, A, and another model, B, on the same data."""

    samples: int  # for text, its windows
    tokens: int | None = None
    outputs: list[OutputDifference]
    missing: list[str]  # outputs of A that pair with none of B
    perplexity_a: float | None = None
    perplexity_b: float | None = None
    seconds_a: float
    seconds_b: float

    def spent(self, budget: Budget) -> float:
        return math.inf if self.missing else budget.spent(self.outputs)

    def is_within(self, atol: float) -> bool:
        errors = [output.max_error for output in self.outputs]
        return not self.missing and all(error is not None and error <= atol for error in errors)


@dataclass(frozen=True)
class Trial:
    """The data that models are run on, and how."""

    data: Location
    is_text: bool
    trust_remote_code: bool
    threads: int | None

    @staticmethod
    def of(
        inputs: Location | None,
        text: Location | None,
        trust_remote_code: bool,
        threads: int | None,
        *,
        needed: bool,
    ) -> "Trial | None":
        """None if there is no data and no budget has `needed` any."""
        if inputs is not None and text is not None:
            raise UsageError("--inputs is for ONNX models and --text for transformers models. Give one.")
        data = inputs if text is None else text
        if data is None and needed:
            raise UsageError("--budget is measured by running the model. Add --text FILE or --inputs X.npz.")
        return None if data is None else Trial(data, text is not None, trust_remote_code, threads)


@dataclass(frozen=True)
class Contender:
    source: Source
    model: Model

    @property
    def description(self) -> Description | None:
        return description_of(self.source, self.model)


# Runs a model against the reference. Returns the figures, and notes for the report.
Judge: TypeAlias = Callable[[Contender], tuple[Run, list[str]]]


def judge_for(
    reference: Contender, trial: Trial, other: Contender | None = None
) -> AbstractContextManager[Judge]:
    """A judge of any number of models. A reference with no config borrows that of the `other`."""
    return _by_text(reference, trial, other) if trial.is_text else _by_inputs(reference, trial)


@contextmanager
def _by_inputs(reference: Contender, trial: Trial) -> Iterator[Judge]:
    require_extra("onnx", "Comparing outputs")
    from weightsmith.onnx.drift import measure_drift
    from weightsmith.onnx.running import Session
    from weightsmith.onnx.samples import Samples

    first = Session(reference.model, threads=trial.threads)
    Samples(trial.data, first)  # refuses unfit inputs before any long work

    def judge(contender: Contender) -> tuple[Run, list[str]]:
        drift = measure_drift(first, Session(contender.model, threads=trial.threads), trial.data)
        paired = {output.name for output in drift.outputs}
        run = Run(
            samples=drift.samples,
            outputs=[OutputDifference(**vars(output)) for output in drift.outputs],
            missing=[name for name in first.output_names if name not in paired],
            seconds_a=drift.first_seconds,
            seconds_b=drift.second_seconds,
        )
        return run, drift.notes

    yield judge


@contextmanager
def _by_text(reference: Contender, trial: Trial, other: Contender | None) -> Iterator[Judge]:
    for each in filter(None, (reference, other)):
        if each.model.format == "onnx":
            raise InputError(f"{each.model.label} is ONNX. Use --inputs, not --text.")
    description = reference.description or (other and other.description)
    if not description:
        raise InputError(
            f"--text needs the model's {CONFIG} and tokenizer, and {reference.source.label} has none in it "
            "or beside it. Give the model's folder, or an archive of that folder."
        )
    require_extra("torch", "Running a model on text")
    from weightsmith.torch.drift import Reference
    from weightsmith.torch.pretrained import blueprint_of

    with (
        tempfile.TemporaryDirectory(prefix="weightsmith-") as scratch,
        blueprint_of(description, trial.trust_remote_code) as blueprint,
    ):
        first = Reference(blueprint, reference.model, trial.data, Path(scratch), trial.threads)

        def judge(contender: Contender) -> tuple[Run, list[str]]:
            with blueprint_of(contender.description or description, trial.trust_remote_code) as its_own:
                second, tally = first.compare(its_own, contender.model)
            run = Run(
                samples=len(first.windows),
                tokens=sum(window.numel() for window in first.windows),
                outputs=[_difference(first.result.output, tally)],
                missing=[],
                perplexity_a=first.result.perplexity,
                perplexity_b=second.perplexity,
                seconds_a=first.result.seconds,
                seconds_b=second.seconds,
            )
            return run, []

        yield judge


def _difference(name: str, tally: "Tally") -> OutputDifference:
    if tally.problem:
        return OutputDifference(name=name, problem=tally.problem)
    return OutputDifference(
        name=name,
        max_error=tally.max_error,
        relative_error=math.sqrt(tally.squared_error / (tally.squared_norm or tally.squared_error or 1)),
        kl=max(0.0, tally.kl / tally.rows) if tally.rows else None,
        top1_agreement=tally.agreements / tally.rows if tally.rows else None,
    )
