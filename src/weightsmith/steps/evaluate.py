"""Evaluating models by their outputs: ONNX models on `--inputs`, and any model of language on `--text`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from weightsmith.core.context import setting
from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.extras import require_extra
from weightsmith.core.parallel import core_count, thread_count
from weightsmith.evaluation.budget import Rule
from weightsmith.evaluation.evaluator import Evaluator
from weightsmith.formats.configs import CONFIG, WEIGHTS
from weightsmith.formats.model import Model
from weightsmith.formats.table import GGUF
from weightsmith.sources.inputs import Inputs
from weightsmith.sources.pretrained import Pretrained
from weightsmith.sources.source import Source
from weightsmith.steps.texts import GraphText
from weightsmith.storage.locations import Location
from weightsmith.text.corpus import Corpus

NO_DEVICE_FOR_ONNX = "--device is for transformers models and GGUF files. ONNX models run on the CPU."
_shared: ContextVar[dict[object, Evaluator[Pretrained]]] = ContextVar("shared")


@dataclass(frozen=True)
class Runner:
    """How models are run."""

    trust_remote_code: bool = False
    device: str | None = None
    threads: int | None = None


@dataclass(frozen=True)
class EvaluationData:
    """The data that models are run on: text, or the inputs of an ONNX model."""

    data: Corpus | Inputs
    runner: Runner
    rule: Rule | None = None

    @staticmethod
    def of(
        inputs: Inputs | None, text: Location | None, trust_remote_code: bool, threads: int | None
    ) -> "EvaluationData | None":
        if inputs is not None and text is not None:
            raise UsageError("--inputs and --text each give the data to run on. Give one.")
        data = inputs if text is None else Corpus(text)
        return None if data is None else EvaluationData(data, Runner(trust_remote_code, threads=threads))

    def model_of(self, source: Source, member: str | None) -> Model:
        return source.model(member, usual=WEIGHTS if isinstance(self.data, Corpus) else ())


def require_data(given: EvaluationData | None) -> EvaluationData:
    if given is None:
        raise UsageError("--budget is measured by running the model. Add --text FILE or --inputs X.npz.")
    return given


def evaluator_for(
    original: Pretrained, given: EvaluationData, other: Pretrained | None = None
) -> Evaluator[Pretrained]:
    """Return an evaluator in the engine that suits the model and the data.

    For a mere comparison, `other` is the second model. It lends its config to an original that has none.
    """
    data, runner, model, original = given.data, given.runner, original.model, original.or_files_of(other)
    if isinstance(data, Corpus) and GGUF in (model.format, other and other.model.format):
        return _llama_evaluator(original, data, runner, other)
    if isinstance(data, Corpus) and not (data.file and model.format.has_graph):
        return _text_evaluator(original, data, runner, other)
    label = str(data)
    if isinstance(data, Corpus):
        if other:
            other.model.require_graph(f"Comparing with {model.label} on --text")
        maker = GraphText(original, runner.trust_remote_code, runner.threads)
        used, inputs = maker.to_evaluate(data)
        data.note_shortfall(used)
        label, data = str(used), inputs
    require_extra("onnx", "Comparing outputs")
    from weightsmith.onnx.runtime.evaluators import GraphEvaluator

    return GraphEvaluator(model, data, label, given.rule, thread_count(runner.threads), chooses=not other)


@contextmanager
def sharing_originals() -> Iterator[None]:
    """Have llama.cpp run each original once meanwhile, however many files are compared with it."""
    with setting(_shared, {}):
        yield


def require_llama(purpose: str, runner: Runner, otherwise: str = "") -> None:
    if not re.fullmatch(r"cpu|cuda(:\d{1,3})?", runner.device or "cpu"):
        raise UsageError(f"--device is cpu, cuda or cuda:N, not {runner.device!r}.")
    require_extra("llama", purpose, otherwise=otherwise)


def require_runs_on_text(pretrained: Pretrained) -> None:
    if pretrained.model.format.has_graph:
        raise InputError(
            f"This runs transformers models, and {pretrained.model.label} is ONNX. Use --inputs."
        )
    if not pretrained.has_config:
        raise InputError(
            f"Running a model on text needs its {CONFIG} and tokenizer, and {pretrained.label} has "
            "none in it or beside it. Give the model's folder, or an archive of that folder. To calibrate "
            "any other module, use weightsmith.torch.calibrate."
        )


def _llama_evaluator(
    original: Pretrained, corpus: Corpus, runner: Runner, other: Pretrained | None
) -> Evaluator[Pretrained]:
    if other and other.model.format is not original.model.format:
        gguf, rest = (original, other) if original.model.format is GGUF else (other, original)
        raise InputError(
            f"{gguf.model.label} is GGUF, and {rest.model.label} is not. Convert that too, and compare the "
            "two files."
        )
    require_llama("Running a GGUF file", runner)
    from weightsmith.llama.evaluator import LlamaEvaluator

    known, key = _shared.get({}), (original.model.label, corpus)
    if key not in known:
        known[key] = LlamaEvaluator(original, corpus, runner.device, core_count(runner.threads))
    return known[key]


def _text_evaluator(
    original: Pretrained, corpus: Corpus, runner: Runner, other: Pretrained | None
) -> Evaluator[Pretrained]:
    if other and other.model.format.has_graph:
        raise InputError(
            f"{other.model.label} is ONNX, and {original.model.label} is not. Export that too, and compare "
            "the two graphs."
        )
    require_runs_on_text(original)
    require_extra("torch", "Running a model on text")
    from weightsmith.torch.evaluator import TextEvaluator

    return TextEvaluator(original, corpus, runner.trust_remote_code, runner.device, runner.threads)
