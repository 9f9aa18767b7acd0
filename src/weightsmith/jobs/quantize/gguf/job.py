"""From a transformers model to a quantised GGUF file: calibrate, choose types, round, judge and write."""

import time
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from gguf import LlamaFileType

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.errors import CheckError, UsageError
from weightsmith.core.extras import has_extra, require_extra
from weightsmith.core.parallel import thread_count
from weightsmith.core.patterns import Filter
from weightsmith.core.progress import announced
from weightsmith.core.tensor import ArrayTensor
from weightsmith.formats.gguf.blocks import BlockType
from weightsmith.formats.gguf.conversion import Conversion
from weightsmith.formats.gguf.presets import PRESETS
from weightsmith.formats.gguf.writer import Stored, as_floats, write_gguf
from weightsmith.formats.pieces import chunks_of
from weightsmith.formats.statistics import open_statistics, statistics_in
from weightsmith.jobs.quantize.gguf.menu import Menu, Target
from weightsmith.jobs.quantize.gguf.quantizer import Quantizer
from weightsmith.jobs.quantize.gguf.report import GgufReport
from weightsmith.jobs.quantize.gguf.restored import restored
from weightsmith.shrink.allocation import Allotment
from weightsmith.shrink.budget import Budget
from weightsmith.shrink.drift import Run
from weightsmith.shrink.error import tensor_error
from weightsmith.shrink.search import search_levels
from weightsmith.shrink.statistics import LayerStatistics
from weightsmith.sources.corpus import Corpus
from weightsmith.steps.calibration import calibrated_on
from weightsmith.steps.gguf import conversion_of
from weightsmith.steps.held_out import require_held_out
from weightsmith.steps.hurt import hurt_by_rounding, unusable
from weightsmith.steps.judge import Contender, Runner, Trial, judge_for
from weightsmith.steps.names import beside
from weightsmith.steps.results import output_for, write_result
from weightsmith.storage.locations import Location, label_of
from weightsmith.storage.outputs import Output

_FIRST_BITS = 5.0
_WITHOUT_TORCH = (
    "Without it, give --calibration from a machine that has it, or --no-calibration to round by the weights "
    "alone, and neither --text nor --budget."
)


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
    types: dict[str, BlockType]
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
    menu = Menu.of(conversion, target, names)
    bits, notes = menu.bits_for(target), model.notes + conversion.notes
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
        quantizer = Quantizer(conversion, list(menu.types), statistics, thread_count(runner.threads))
        ladders = quantizer.ladders(menu.types)

        def candidate_at(bits: float) -> _Candidate:
            types = menu.choose(ladders, bits)
            quantizer.round(types)
            if judge is None:
                return _Candidate(types, None)
            rounded = replace(model, checkpoint=restored(model.checkpoint, quantizer, types))
            run, remarks = judge(Contender(source, rounded))
            notes.extend(remarks)
            return _Candidate(types, run)

        best = _smallest_within(target.budget, candidate_at, menu) if target.budget else candidate_at(bits)
        hurt = {} if best.run else _hurt(model.checkpoint, quantizer, best.types, statistics)
        stored = _stored(quantizer, menu, best.types)
        size = sum(each.nbytes for each in stored.values())
        chunks = write_gguf(conversion, stored, _file_type(target, stored, best.types))
        output_bytes = write_result(output, {output.path.name: chunks}, size=size, as_folder=False)

    matrices = {name: each for name, each in conversion.tensors.items() if each.is_matrix}
    lacking = [name for name in menu.types if not all(each in statistics for each in matrices[name].sources)]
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
        bits_per_weight=8 * size / menu.weights,
        layers=[
            Allotment(
                name=name,
                weights=each.tensor.size,
                form=stored[name].type.name,
                reason=menu.reasons.get(name),
            )
            for name, each in matrices.items()
        ],
        judged_on=judge.data if judge else None,
        run=best.run,
        hurt=hurt,
        unusable=[] if target.budget else _unusable(best, hurt, conversion),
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
    original: Checkpoint, quantizer: Quantizer, types: Mapping[str, BlockType], calibrated: Container[str]
) -> dict[str, str]:
    """Say what the weights alone show to be wrong, such as values too small for a float16 scale."""
    tensors, rounded, errors = quantizer.conversion.tensors, restored(original, quantizer, types), {}
    sources = list(dict.fromkeys(source for name in types for source in tensors[name].sources))
    for name in announced("Checking", sources, len(sources)):
        values = rounded[name].numpy()
        if name not in calibrated or not values.any():  # error feedback makes large errors on purpose
            errors[name] = tensor_error(original[name], ArrayTensor(values), quick=True)
    return hurt_by_rounding(errors) | {
        name: "NaN or infinity, as in the source"
        for name, each in tensors.items()
        if not each.is_matrix and not np.isfinite(each.tensor.numpy()).all()
    }


def _unusable(result: _Candidate, hurt: Mapping[str, str], conversion: Conversion) -> list[str]:
    """The bits are those of the rounded tensors, since floats beside them make the loss no smaller."""
    sizes = [conversion.tensors[name].tensor.size for name in result.types]
    bits = float(np.average([type.bits for type in result.types.values()], weights=sizes))
    outputs = result.run.outputs if result.run else []
    return unusable(hurt, outputs, bits, "Use more bits, or leave fragile tensors in floats with --exclude.")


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


def _smallest_within(budget: Budget, candidate_at: Callable[[float], _Candidate], menu: Menu) -> _Candidate:
    tried: dict[float, tuple[float, _Candidate]] = {}

    def spent_at(level: float) -> float:
        """A level is a bit fewer for each weight, as it is in an archive."""
        candidate = candidate_at(-level)
        assert candidate.run
        tried[-level] = budget.spent(candidate.run), candidate
        return tried[-level][0]

    fewest, most = menu.extent()
    search_levels(spent_at, -min(max(_FIRST_BITS, fewest), most), -most, -fewest)
    if passing := [bits for bits, (spent, _) in tried.items() if spent <= 1]:
        return tried[min(passing)][1]
    least = min(spent for spent, _ in tried.values())
    raise CheckError(
        f"No quantised file meets {budget}: the nearest spends {least:.3g} times that. "
        "Nothing was written. Allow more, or write floats with `convert`."
    )


def _stored(quantizer: Quantizer, menu: Menu, types: Mapping[str, BlockType]) -> dict[str, Stored]:
    tensors = menu.conversion.tensors
    stored = {name: as_floats(tensors[name], dtype) for name, dtype in menu.floats.items()}
    for name, type in types.items():
        blocks = [quantizer.blocks(matrix, type) for matrix in quantizer.matrices[name]]
        stored[name] = Stored(type.id, tensors[name].tensor.shape, partial(chunks_of, blocks))
    return stored


def _file_type(target: Target, stored: Mapping[str, Stored], types: Mapping[str, BlockType]) -> LlamaFileType:
    """Only a label, which programs show."""
    if target.precision in PRESETS:
        return LlamaFileType[f"MOSTLY_{target.precision}"]
    sizes = Counter[LlamaFileType]()
    for name, type in types.items():
        sizes[type.file_type] += stored[name].nbytes
    return sizes.most_common(1)[0][0]
