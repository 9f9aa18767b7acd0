"""Judging models by their outputs: ONNX models on `--inputs`, and any model of language on `--text`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.extras import require_extra
from weightsmith.formats.model import Model
from weightsmith.shrink.budget import Rule
from weightsmith.shrink.drift import Run
from weightsmith.sources.corpus import Corpus
from weightsmith.sources.inputs import Inputs
from weightsmith.sources.pretrained import CONFIG, Description, description_of, weights_of
from weightsmith.sources.source import Source
from weightsmith.steps.texts import GraphText
from weightsmith.storage.locations import Location


@dataclass(frozen=True)
class Runner:
    """How models are run."""

    trust_remote_code: bool = False
    device: str | None = None
    threads: int | None = None


@dataclass(frozen=True)
class Trial:
    """The data that models are run on: text, or the inputs of an ONNX model."""

    data: Corpus | Inputs
    runner: Runner
    rule: Rule | None = None

    @property
    def is_text(self) -> bool:
        return isinstance(self.data, Corpus)

    @property
    def file(self) -> Location | None:
        return self.data.file if isinstance(self.data, Corpus) else self.data.location

    @staticmethod
    def of(
        inputs: Inputs | None, text: Location | None, trust_remote_code: bool, threads: int | None
    ) -> "Trial | None":
        """None if there is no data."""
        if inputs is not None and text is not None:
            raise UsageError("--inputs and --text each give the data to run on. Give one.")
        data = inputs if text is None else Corpus(text)
        return None if data is None else Trial(data, Runner(trust_remote_code, threads=threads))

    def model_of(self, source: Source, member: str | None) -> Model:
        return weights_of(source, member) if self.is_text else source.model(member)


def require_trial(trial: Trial | None) -> Trial:
    if trial is None:
        raise UsageError("--budget is measured by running the model. Add --text FILE or --inputs X.npz.")
    return trial


@dataclass(frozen=True)
class Contender:
    source: Source
    model: Model

    @property
    def description(self) -> Description | None:
        return description_of(self.source, self.model)


@dataclass(frozen=True)
class Judge:
    """Runs models against the reference."""

    data: str  # a label of what they are really run on
    measure: Callable[[Contender], tuple[Run, list[str]]]
    notes: list[str]

    def __call__(self, contender: Contender) -> tuple[Run, list[str]]:
        """The figures, and notes for the report."""
        run, remarks = self.measure(contender)
        return run, list(dict.fromkeys(self.notes + remarks))


def judge_for(
    reference: Contender, trial: Trial, other: Contender | None = None
) -> AbstractContextManager[Judge]:
    """A judge of any number of models. A reference with no config borrows that of the `other`."""
    data, runner = trial.data, trial.runner
    if isinstance(data, Inputs):
        return _by_inputs(reference, data, trial, data, other)
    if not (data.file and reference.model.format.has_graph):
        return _by_text(reference, data, runner, other)
    if other:
        other.model.require_graph(f"Comparing with {reference.model.label} on --text")
    description = reference.description or (other.description if other else None)
    maker = GraphText(reference.model, description, runner.trust_remote_code, runner.threads)
    used, inputs = maker.to_evaluate(data)
    return _by_inputs(reference, inputs, trial, used, other)


def description_to_run(contender: Contender, other: Contender | None = None) -> Description:
    """The config and tokenizer with which a model runs on text: its own, or else those of the `other`."""
    if contender.model.format.has_graph:
        raise InputError(f"This runs transformers models, and {contender.model.label} is ONNX. Use --inputs.")
    description = contender.description or (other and other.description)
    if not description:
        raise InputError(
            f"Running a model on text needs its {CONFIG} and tokenizer, and {contender.source.label} has "
            "none in it or beside it. Give the model's folder, or an archive of that folder. To calibrate "
            "any other module, use weightsmith.torch.calibrate."
        )
    return description


@contextmanager
def _by_inputs(
    reference: Contender, inputs: Inputs, trial: Trial, used: Corpus | Inputs, other: Contender | None
) -> Iterator[Judge]:
    require_extra("onnx", "Comparing outputs")
    from weightsmith.onnx.runtime.chains import Chain, start
    from weightsmith.onnx.runtime.drift import measure_drift
    from weightsmith.onnx.runtime.pairs import with_decoder_ids
    from weightsmith.onnx.runtime.samples import Samples

    threads = trial.runner.threads
    first, notes = start(reference.model, threads), _made_up(trial.data, used)
    samples = Samples(inputs, first)  # unfit inputs are refused before any long work
    if other:  # a comparison chooses nothing, so one sample may serve, however often it comes
        samples.require_values()
    else:
        samples.require_variety()
    if isinstance(first, Chain):
        inputs, remarks = with_decoder_ids(inputs, first)
        notes += remarks
    yield Judge(
        str(used), lambda each: measure_drift(first, start(each.model, threads), inputs, trial.rule), notes
    )


@contextmanager
def _by_text(
    reference: Contender, corpus: Corpus, runner: Runner, other: Contender | None
) -> Iterator[Judge]:
    if other and other.model.format.has_graph:
        raise InputError(
            f"{other.model.label} is ONNX, and {reference.model.label} is not. Export that too, and compare "
            "the two graphs."
        )
    description = description_to_run(reference, other)
    require_extra("torch", "Running a model on text")
    from weightsmith.torch.drift import Reference
    from weightsmith.torch.pretrained import blueprint_of

    with blueprint_of(description, runner.trust_remote_code) as blueprint:
        first = Reference(blueprint, reference.model, corpus, runner.device, runner.threads)

        def measure(contender: Contender) -> tuple[Run, list[str]]:
            with blueprint_of(contender.description or description, runner.trust_remote_code) as its_own:
                return first.compare(its_own, contender.model), first.notes

        yield Judge(str(first.corpus), measure, _made_up(corpus, first.corpus))


def _made_up(given: Corpus | Inputs, used: Corpus | Inputs) -> list[str]:
    if str(given) == str(used):
        return []
    return [f"There is too little new text in {given}, so the outputs were compared on {used}."]
