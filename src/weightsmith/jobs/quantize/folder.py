"""Quantising a transformers model into a folder, for any container that is one."""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import name_of
from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.extras import has_extra, require_extra
from weightsmith.core.notes import collecting, note
from weightsmith.core.parallel import core_count
from weightsmith.core.units import format_bytes
from weightsmith.evaluation.budget import Budget
from weightsmith.evaluation.evaluator import Evaluator
from weightsmith.evaluation.outputs import Run
from weightsmith.evaluation.usability import unusable
from weightsmith.formats.configs import CONFIG, encode_config, usual_dtype
from weightsmith.formats.modules import EXPERT
from weightsmith.formats.packed import FolderChoices, Request, require_group_size
from weightsmith.formats.pieces import chunks_of
from weightsmith.formats.shard_writer import SUFFIX, write_shards
from weightsmith.formats.table import GGUF, WEIGHT_SUFFIXES
from weightsmith.jobs.quantize.language import (
    REMEDY,
    WITHOUT_ENGINE,
    LanguageReport,
    blindly_rounded,
    check_held_out,
    hurt_in,
    precision_in,
    smallest_within,
    unmeasured,
)
from weightsmith.jobs.quantize.target import Options
from weightsmith.quant.allocate import LayerChoice
from weightsmith.quant.choices import UNMEASURED
from weightsmith.quant.model import QuantizedModel
from weightsmith.quant.quantizer import Quantizer, needs_of
from weightsmith.sources.pretrained import Pretrained, open_pretrained
from weightsmith.sources.source import open_source
from weightsmith.steps.calibration import CalibrationSource
from weightsmith.steps.evaluate import EvaluationData, Runner, evaluator_for
from weightsmith.steps.loader_names import require_no_adapter
from weightsmith.steps.names import beside
from weightsmith.steps.results import output_for, write_result
from weightsmith.steps.selection.select import REBUILD, select_tensors
from weightsmith.storage.needs import Needs
from weightsmith.storage.outputs import Output
from weightsmith.storage.rules import ARCHIVE_SUFFIX, Chunks
from weightsmith.storage.workspace import temporary_workspace
from weightsmith.text.windows import EVALUATED_TOKENS

_SHARD_BYTES = 5e9
_RUNS = 3 * EVALUATED_TOKENS * 3  # the operations for each weight: to write a text, and run two models on it


def write_folder(
    options: Options,
    tag: str,
    precision: str | None,
    plan: Callable[[Request], FolderChoices],
    check: Callable[[FolderChoices, Pretrained], None] = lambda choices, original: None,
) -> LanguageReport:
    """Calibrate, round and write. `plan` and `check` refuse what the container cannot hold, beforehand."""
    require_group_size(options.group_size)
    budget = None if options.budget is None else Budget.parse(options.budget)
    data = CalibrationSource(options.text, options.blend, options.calibration, options.no_calibration)
    runner = Runner(options.trust_remote_code, options.device, threads := core_count(options.threads))
    source = options.source()
    original = open_pretrained(source, options.member)
    model, dst = original.model, beside(source, tag, "") if options.dst is None else options.dst
    output = output_for(source, dst, options.force, options.read)
    if output.path.suffix.lower() in (*WEIGHT_SUFFIXES, ARCHIVE_SUFFIX):
        raise UsageError(f"This writes a folder, so it cannot be {output.location}.")
    require_no_adapter(output.path, is_folder=True)
    choices = plan(_request(original, options, precision))
    floats = f" Of that, {format_bytes(choices.kept_bytes)} stays in floats."
    asked_bits = choices.reachable(options.bits, cause=floats)
    if runs := _runs(data, runner, bool(budget)):
        check_held_out(data, model, threads, budget)
    if has_extra("torch"):
        check(choices, original)
    evaluator = cache(lambda: _evaluator(original, data, runner, bool(budget)) if runs else None)

    def confirm(calibrating: Needs) -> None:
        size, scratch = asked_bits * choices.weights / 8, Path(tempfile.gettempdir())
        folders = [output.path if isinstance(output.path, Path) else scratch, *[scratch] * runs]
        writing = Needs(_RUNS * choices.weights * runs, disk=tuple((each, size) for each in folders))
        rounding = needs_of(choices.sets, data.has_hessians)
        calibrating.then(rounding).then(writing).confirm("Quantising", threads, runner.device)
        evaluator()  # a model that cannot be run is refused before it is calibrated

    with data.statistics(original, output, runner, confirm) as (statistics, calibration):
        choices = choices.sparing(lacking := unmeasured(choices, statistics) if calibration else [])
        quantizer = Quantizer(choices.sets, statistics, threads)
        candidates = quantizer.candidates()

        def attempt(bits: float) -> tuple[QuantizedModel, Run | None]:
            quantized = quantizer.quantize(choices.choose(candidates, bits))
            return quantized, _run(evaluator(), _files(original, choices, quantized), original.label)

        if budget:
            best, run = smallest_within(budget, attempt, *choices.extent())
        else:
            best, run = attempt(choices.reachable(options.bits))
        hurt = {} if run else hurt_in(best, choices.kept, statistics)
        hurt |= {} if run or calibration else blindly_rounded(best)
        size = sum(each.nbytes for each in choices.tensors(best).values())
        output_bytes = write_result(
            output, files := _files(original, choices, best), size=size, as_folder=True
        )

    original.note_left()
    return LanguageReport(
        source=source.label,
        adapter=source.adapter.label if source.adapter else None,
        output=output.location,
        files=[name for name in files if name.endswith(SUFFIX)],
        precision=precision,
        budget=str(budget) if budget else None,
        calibration=calibration,
        uncalibrated=dict.fromkeys(choices.sets.keys() & lacking, UNMEASURED),
        source_bytes=model.file_bytes,
        output_bytes=output_bytes,
        bits_per_weight=8 * size / choices.weights,
        layers=_layers(choices, best),
        run=run,
        engine="torch" if run else None,
        hurt=hurt,
        unusable=[] if budget else unusable(hurt, run.outputs if run else [], best.bits, REMEDY),
        passed=True if budget else None,
    )


def precision_among(options: Options, known: Sequence[str], default: str, format: str) -> str | None:
    if (precision := precision_in(options, default)) is not None and precision.lower() not in known:
        raise UsageError(f"For {format}, --precision is one of {', '.join(known)}, not {precision!r}.")
    return precision and precision.lower()


def _request(original: Pretrained, options: Options, precision: str | None) -> Request:
    model = original.model
    if model.format is GGUF or model.format.has_graph or not original.has_config:
        fault = f"is {model.format}" if original.has_config or model.format is GGUF else f"has no {CONFIG}"
        raise InputError(f"This takes a transformers model, and {original.label} {fault}. Give its folder.")
    left = select_tensors(model, options.names, REBUILD).left
    left |= {alias: left[first] for alias, first in model.checkpoint.aliases.items() if first in left}
    config = original.files.fields(CONFIG)
    dtype = usual_dtype(model.checkpoint, config)
    return Request(model.checkpoint, config, original.label, dtype, precision, options.group_size, left)


def _runs(data: CalibrationSource, runner: Runner, has_budget: bool) -> bool:
    """Return whether the result is to be run. With a statistics file that is a check, and changes no byte."""
    if data.calibrates or has_budget or data.text is not None or runner.device:
        require_extra("torch", "Running the model", otherwise=WITHOUT_ENGINE.format(""))
        return True
    return data.calibration is not None and has_extra("torch")


def _evaluator(
    original: Pretrained, data: CalibrationSource, runner: Runner, has_budget: bool
) -> Evaluator[Pretrained] | None:
    try:
        return evaluator_for(original, EvaluationData(data.to_evaluate(has_budget), runner))
    except InputError as error:
        if has_budget or data.text is not None or data.calibrates:
            raise
        note(f"The result was not run. {error}")
        return None


def _files(original: Pretrained, choices: FolderChoices, model: QuantizedModel) -> dict[str, Chunks]:
    tensors = Checkpoint(choices.tensors(model), {"format": choices.library})
    shards = write_shards(tensors, "model", _SHARD_BYTES, always_index=False)
    config = [encode_config(choices.config(model.schemes))]
    return original.companions() | {CONFIG: config} | {name: chunks_of(x) for name, x in shards.items()}


def _run(evaluator: Evaluator[Pretrained] | None, files: dict[str, Chunks], label: str) -> Run | None:
    if evaluator is None:
        return None
    with temporary_workspace() as workspace:
        Output(folder := workspace.folder / "quantised").write_folder(files)
        with collecting():
            result = open_pretrained(open_source(folder))
        return evaluator.evaluate(result)


def _layers(choices: FolderChoices, model: QuantizedModel) -> list[LayerChoice]:
    """Return a row for each matrix, rounded or not, and one for all the experts of a projection."""
    schemes, sizes = choices.by_module(model.schemes), Counter[tuple[str, str, str | None]]()
    for name, matrix in choices.modules.items():
        precision = choices.name_of(schemes[name]) if name in schemes else name_of(choices.request.dtype)
        row = EXPERT.sub(r"\1.experts.\3", name), precision, choices.reasons.get(name)
        sizes[row] += matrix.weights.size
    sources = {each.source for each in choices.modules.values()}
    for name, tensor in choices.request.checkpoint.items():
        if name in choices.kept and name not in sources and tensor.ndim == 2:
            sizes[name.removesuffix(".weight"), name_of(choices.kept[name].dtype), None] += tensor.size
    return [LayerChoice(name=n, weights=size, precision=p, reason=why) for (n, p, why), size in sizes.items()]
