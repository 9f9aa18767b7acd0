"""Measuring a quantised model for GGUF: as its file in llama.cpp, or else as its weights in torch."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.extras import has_extra, require_extra
from weightsmith.core.notes import note
from weightsmith.evaluation.outputs import Run
from weightsmith.formats.table import GGUF
from weightsmith.jobs.quantize.language import WITHOUT_ENGINE
from weightsmith.quant.model import QuantizedModel
from weightsmith.sources.pretrained import Pretrained, open_pretrained
from weightsmith.sources.source import open_source
from weightsmith.steps.calibration import CalibrationSource
from weightsmith.steps.evaluate import EvaluationData, Runner, evaluator_for, require_llama
from weightsmith.storage.rules import Chunks
from weightsmith.storage.workspace import temporary_workspace

if TYPE_CHECKING:
    from weightsmith.formats.gguf.conversion import Conversion

Evaluation: TypeAlias = Callable[[QuantizedModel, Chunks], Run | None]  # given the model, and its file

LLAMA, TORCH = "llama.cpp", "torch"
RISKY_BITS = 4  # for the whole model, and one fewer for any one matrix
_WITHOUT = WITHOUT_ENGINE.format("--imatrix, ")


def engine_for(original: Pretrained, data: CalibrationSource, runner: Runner, has_budget: bool) -> str | None:
    """Return the engine that is to run the result, if any. Raises if one is needed and missing."""
    is_gguf, is_asked = original.model.format is GGUF, has_budget or data.text is not None
    if data.calibrates:
        require_extra("llama" if is_gguf else "torch", "Calibrating", otherwise=_WITHOUT)
    elif not is_asked and data.calibration is None:
        if runner.device:
            flag = "--no-calibration" if data.no_calibration else "--imatrix"
            raise UsageError(f"With {flag} the model is not run, so --device has no use. Drop it.")
        return None
    if not has_extra("llama") and not is_gguf and has_extra("torch"):
        return TORCH
    if has_extra("llama") or is_asked or runner.device:
        require_llama("Running the model on --text or for --budget", runner, _WITHOUT)
        return LLAMA
    return None  # with a statistics file, the run is only a check and changes no byte


def late_engine(result: QuantizedModel) -> str | None:
    """Return an engine for a result that was not to be run, if it is so small that it may be ruined."""
    if result.bits >= RISKY_BITS and min(each.bits for each in result.schemes.values()) >= RISKY_BITS - 1:
        return None
    if not has_extra("llama"):
        note("At this size a model may be ruined, which only a run would show. Try the file before use.")
    return LLAMA if has_extra("llama") else None


def evaluation_in(
    original: Pretrained,
    conversion: "Conversion",
    data: CalibrationSource,
    runner: Runner,
    has_budget: bool,
    engine: str | None,
) -> Evaluation:
    """Run the original, and return a function that compares a result with it."""
    model, given = original.model, EvaluationData(data.to_evaluate(has_budget), runner)
    if engine is None:
        return lambda quantized, file: None
    try:
        with nullcontext(original) if engine == TORCH else as_gguf(original, conversion) as floats:
            evaluator = evaluator_for(floats, given)
    except InputError as error:
        if has_budget or data.text is not None or data.calibrates:
            raise
        note(f"The result was not run. {error}")  # what is installed must not decide whether it is written
        return lambda quantized, file: None

    def evaluate(quantized: QuantizedModel, file: Chunks) -> Run:
        if engine == TORCH:
            rounded = replace(model, checkpoint=quantized.dequantized(model.checkpoint))
            return evaluator.evaluate(replace(original, model=rounded))
        with _written(file, f"the quantised {original.label}") as result:
            return evaluator.evaluate(result)

    return evaluate


def as_gguf(original: Pretrained, conversion: "Conversion") -> AbstractContextManager[Pretrained]:
    """Give the original as a file that llama.cpp can run."""
    from weightsmith.formats.gguf.writer import write_unrounded

    is_gguf = original.model.format is GGUF
    return nullcontext(original) if is_gguf else _written(write_unrounded(conversion), original.label)


@contextmanager
def _written(file: Chunks, label: str) -> Iterator[Pretrained]:
    with temporary_workspace() as workspace:
        workspace.write("model.gguf", file)
        yield replace(open_pretrained(open_source(workspace.folder / "model.gguf")), label=label)
