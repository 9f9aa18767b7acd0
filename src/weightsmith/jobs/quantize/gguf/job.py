"""From a transformers model to a quantised GGUF file: calibrate, choose types, round, judge and write."""

import math
import time
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.errors import CheckError, UsageError
from weightsmith.core.extras import has_extra, require_extra
from weightsmith.core.parallel import thread_count
from weightsmith.core.patterns import Filter
from weightsmith.core.progress import announced
from weightsmith.core.tensor import ArrayTensor
from weightsmith.formats.gguf.choices import TypeChoices
from weightsmith.formats.gguf.conversion import Conversion
from weightsmith.formats.gguf.presets import PRESETS
from weightsmith.formats.gguf.types import TYPES
from weightsmith.formats.gguf.writer import write_gguf
from weightsmith.formats.statistics import open_statistics, statistics_in
from weightsmith.jobs.quantize.gguf.report import GgufReport
from weightsmith.quant.allocate import LayerChoice
from weightsmith.quant.model import QuantizedModel
from weightsmith.quant.quantizer import Quantizer
from weightsmith.quant.statistics import LayerStatistics
from weightsmith.shrink.budget import Budget, Rule
from weightsmith.shrink.drift import Run
from weightsmith.shrink.error import tensor_error
from weightsmith.shrink.search import search_levels
from weightsmith.sources.corpus import Corpus
from weightsmith.steps.calibration import calibrated_on
from weightsmith.steps.gguf import conversion_of
from weightsmith.steps.held_out import require_held_out
from weightsmith.steps.hurt import hurt_by_rounding, unusable
from weightsmith.steps.judge import Contender, Runner, Trial, judge_for
from weightsmith.steps.names import beside
from weightsmith.steps.results import output_for, write_result
from weightsmith.steps.selection.select import REBUILD, select_tensors
from weightsmith.storage.locations import Location, label_of
from weightsmith.storage.outputs import Output

_FIRST_BITS = 5.0
_WITHOUT_TORCH = (
    "Without it, give --calibration from a machine that has it, or --no-calibration to round by the weights "
    "alone, and neither --text nor --budget."
)


@dataclass(frozen=True)
class Target:
    """One of a type or a preset, a number of bits, and a budget."""

    precision: str | None
    bits: float | None
    budget: Budget | None

    @staticmethod
    def of(precision: str | None, bits: float | None, budget: str | Rule | None) -> "Target":
        if sum(each is not None for each in (precision, bits, budget)) > 1:
            raise UsageError("Give one of --precision, --bits and --budget: each sets the size.")
        if bits is not None and not 0 < bits < math.inf:
            raise UsageError(f"--bits must be a positive number such as 4.5, not {bits}.")
        if bits is not None or budget is not None:
            return Target(None, bits, None if budget is None else Budget.parse(budget))
        if (name := ("Q4_K_M" if precision is None else precision).upper()) not in (*TYPES, *PRESETS):
            raise UsageError(
                "--precision is float16, int8 or int4 for ONNX, and for GGUF a type "
                f"({', '.join(TYPES).lower()}) or a size ({', '.join(PRESETS).lower()}), not {precision!r}."
            )
        return Target(name, None, None)

    def __str__(self) -> str:
        return self.precision or (f"{self.bits:g}bit" if self.bits else str(self.budget).replace("=", ""))


@dataclass(frozen=True)
class Evidence:
    """What the user gave to calibrate on. If nothing is to be calibrated, the text is only for judging."""

    text: Location | None
    blend: bool | None
    calibration: Location | None
    no_calibration: bool

    def __post_init__(self) -> None:
        if self.no_calibration and self.calibration is not None:
            raise UsageError("--no-calibration contradicts --calibration. Give one.")
        if self.blend and (self.text is None or not self.calibrates):
            raise UsageError(
                "--blend adds the model's own samples to --text, in place of --calibration or "
                "--no-calibration."
            )

    @property
    def calibrates(self) -> bool:
        return self.calibration is None and not self.no_calibration


@dataclass(frozen=True)
class _Candidate:
    model: QuantizedModel
    run: Run | None


def quantize_to_gguf(
    original: Contender,
    dst: Location | None,
    target: Target,
    evidence: Evidence,
    names: Filter,
    runner: Runner,
    force: bool,
) -> GgufReport:
    started, source, model = time.perf_counter(), original.source, original.model
    dst = beside(source, str(target), ".gguf") if dst is None else dst
    output = output_for(source, dst, force, [evidence.text, evidence.calibration])
    if output.path.suffix.lower() != ".gguf":
        raise UsageError(f"This writes a GGUF file, so {output.location} must end in .gguf.")
    is_judged = _is_judged(target, evidence, runner)
    conversion = conversion_of(source, model)
    other_names = {name: each.sources for name, each in conversion.tensors.items()}
    left = select_tensors(model, names, REBUILD, other_names=other_names).left
    left |= {alias: left[first] for alias, first in model.checkpoint.aliases.items() if first in left}
    choices = TypeChoices.of(conversion, target.precision, left)
    bits, notes = choices.bits_for(target.precision, target.bits), model.notes + conversion.notes
    fitted, held_out = Corpus(evidence.text, evidence.blend).split()
    if not evidence.calibrates and evidence.text is not None:
        held_out = Corpus(evidence.text)
    if target.budget:
        require_held_out(held_out, evidence.calibration, model, runner.threads)

    with ExitStack() as stack:
        judge = stack.enter_context(judge_for(original, Trial(held_out, runner))) if is_judged else None
        statistics, calibration = stack.enter_context(
            _statistics(original, evidence, fitted, output, runner, notes)
        )
        quantizer = Quantizer(choices.sets, statistics, thread_count(runner.threads))
        candidates = quantizer.candidates()

        def candidate_at(bits: float) -> _Candidate:
            quantized = quantizer.quantize(choices.choose(candidates, bits))
            if judge is None:
                return _Candidate(quantized, None)
            rounded = replace(model, checkpoint=quantized.dequantized(model.checkpoint))
            run, remarks = judge(Contender(source, rounded))
            notes.extend(remarks)
            return _Candidate(quantized, run)

        best = _smallest_within(target.budget, candidate_at, choices) if target.budget else candidate_at(bits)
        hurt = {} if best.run else _hurt(model.checkpoint, conversion, best.model, statistics)
        stored = choices.stored(best.model)
        size = sum(each.nbytes for each in stored.values())
        chunks = write_gguf(conversion, stored, choices.file_type(target.precision, best.model))
        output_bytes = write_result(output, {output.path.name: chunks}, size=size, as_folder=False)

    matrices = {name: each for name, each in conversion.tensors.items() if each.is_matrix}
    lacking = [
        name for name in choices.sets if not all(each in statistics for each in matrices[name].sources)
    ]
    return GgufReport(
        source=source.label,
        adapter=source.adapter.label if source.adapter else None,
        output=output.location,
        precision=target.precision,
        budget=str(target.budget) if target.budget else None,
        calibration=calibration,
        uncalibrated=dict.fromkeys(lacking if calibration else (), "no statistics"),
        source_bytes=model.file_bytes,
        output_bytes=output_bytes,
        bits_per_weight=8 * size / choices.weights,
        layers=[
            LayerChoice(
                name=name,
                weights=each.tensor.size,
                precision=stored[name].type.name,
                reason=choices.reasons.get(name),
            )
            for name, each in matrices.items()
        ],
        evaluated_on=judge.data if judge else None,
        run=best.run,
        hurt=hurt,
        unusable=[] if target.budget else _unusable(best, hurt),
        passed=True if target.budget else None,
        seconds=time.perf_counter() - started,
        notes=list(dict.fromkeys(notes)),
    )


def _is_judged(target: Target, evidence: Evidence, runner: Runner) -> bool:
    """Say whether the result is to be run. Raises if torch is needed and missing."""
    if target.budget or evidence.text is not None:
        require_extra("torch", "Running the model on --text or for --budget", otherwise=_WITHOUT_TORCH)
    elif evidence.no_calibration:
        if runner.device:
            raise UsageError("With --no-calibration the model is not run, so --device has no use. Drop it.")
        return False
    elif evidence.calibrates or runner.device:
        require_extra("torch", "Calibrating", otherwise=_WITHOUT_TORCH)
    return has_extra("torch")  # with a statistics file, the run is only a check and changes no byte


def _hurt(
    original: Checkpoint, conversion: Conversion, model: QuantizedModel, calibrated: Container[str]
) -> dict[str, str]:
    """Say what the weights alone show to be wrong, such as values too small for a float16 scale."""
    tensors, rounded, errors = conversion.tensors, model.dequantized(original), {}
    sources = list(dict.fromkeys(matrix.source for matrix in model.codes))
    for name in announced("Checking", sources, len(sources)):
        values = rounded[name].numpy()
        if name not in calibrated or not values.any():  # error feedback makes large errors on purpose
            errors[name] = tensor_error(original[name], ArrayTensor(values), quick=True)
    return hurt_by_rounding(errors) | {
        name: "NaN or infinity, as in the source"
        for name, each in tensors.items()
        if not each.is_matrix and not np.isfinite(each.tensor.numpy()).all()
    }


def _unusable(result: _Candidate, hurt: Mapping[str, str]) -> list[str]:
    """The bits are those of the rounded tensors, since floats beside them make the loss no smaller."""
    outputs = result.run.outputs if result.run else []
    return unusable(
        hurt, outputs, result.model.bits, "Use more bits, or leave fragile tensors in floats with --exclude."
    )


@contextmanager
def _statistics(
    original: Contender, evidence: Evidence, corpus: Corpus, output: Output, runner: Runner, notes: list[str]
) -> Iterator[tuple[Mapping[str, LayerStatistics], str | None]]:
    """Yield each layer's statistics, and a label of their source for the report."""
    if evidence.calibration is not None:
        yield open_statistics(evidence.calibration, original.model), label_of(evidence.calibration)
    elif evidence.calibrates:
        with calibrated_on(corpus, original, output, runner) as done:
            notes += done.coverage.notes + done.notes
            yield statistics_in(done.parts, done.identities, original.model), done.data
    else:
        yield {}, None


def _smallest_within(
    budget: Budget, candidate_at: Callable[[float], _Candidate], choices: TypeChoices
) -> _Candidate:
    tried: dict[float, tuple[float, _Candidate]] = {}

    def spent_at(level: float) -> float:
        """A level is a bit fewer for each weight, as it is in an archive."""
        candidate = candidate_at(-level)
        assert candidate.run
        tried[-level] = budget.spent(candidate.run), candidate
        return tried[-level][0]

    fewest, most = choices.extent()
    search_levels(spent_at, -min(max(_FIRST_BITS, fewest), most), -most, -fewest)
    if passing := [bits for bits, (spent, _) in tried.items() if spent <= 1]:
        return tried[min(passing)][1]
    least = min(spent for spent, _ in tried.values())
    raise CheckError(
        f"No quantised file meets {budget}: the nearest spends {least:.3g} times that. "
        "Nothing was written. Allow more, or write floats with `convert`."
    )
