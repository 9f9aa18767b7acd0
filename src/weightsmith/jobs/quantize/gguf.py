"""The GGUF target: calibrate a model, choose types, round, evaluate and write."""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.errors import CheckError, InputError, UsageError
from weightsmith.core.notes import note
from weightsmith.core.parallel import core_count
from weightsmith.core.progress import announced
from weightsmith.core.tensor import ArrayTensor
from weightsmith.evaluation.budget import Budget
from weightsmith.evaluation.outputs import Run
from weightsmith.evaluation.search import by_secant, search_budget
from weightsmith.evaluation.usability import hurt_by_rounding, unusable
from weightsmith.formats.table import GGUF
from weightsmith.jobs.quantize.gguf_evaluation import TORCH, engine_for, evaluation_in, late_engine
from weightsmith.jobs.quantize.gguf_needs import later_needs
from weightsmith.jobs.quantize.gguf_refit import Refitter
from weightsmith.jobs.quantize.target import LayersReport, Options, Target
from weightsmith.quant.allocate import LayerChoice
from weightsmith.quant.model import QuantizedModel
from weightsmith.quant.quantizer import Quantizer
from weightsmith.shrink.error import tensor_error
from weightsmith.sources.pretrained import Pretrained, open_pretrained
from weightsmith.sources.source import Source
from weightsmith.steps.calibration import CalibrationSource
from weightsmith.steps.evaluate import Runner
from weightsmith.steps.held_out import require_held_out
from weightsmith.steps.names import beside, mirrored, model_name
from weightsmith.steps.results import output_for, write_result
from weightsmith.steps.selection.select import REBUILD, select_tensors
from weightsmith.storage.locations import label_of
from weightsmith.storage.needs import Needs
from weightsmith.storage.rules import Chunks

if TYPE_CHECKING:
    from weightsmith.formats.gguf.choices import TypeChoices
    from weightsmith.formats.gguf.conversion import Conversion

_DEFAULT_PRECISION = "Q4_K_M"
_FIRST_BITS = 5.0
_LEAST_BLIND_BITS = 2.6
_REMEDY = "Use more bits, or leave sensitive tensors in floats with --exclude."


@dataclass(frozen=True, kw_only=True)
class GgufReport(LayersReport):
    """Its layers are the matrices, by llama.cpp's names and with GGUF's types."""

    adapter: str | None  # that was merged into it
    bits_per_weight: float  # all the tensors' bytes, over all the weights
    refitted: str | None  # the text on which layers made up for the errors of those before them
    engine: str | None  # that made the run: llama.cpp on the file, or torch on its weights
    hurt: dict[str, str]  # without a run, what happened to each tensor that was badly hurt


def _write(options: Options, tag: str) -> GgufReport:
    from weightsmith.formats.gguf.choices import UNMEASURED, TypeChoices
    from weightsmith.formats.gguf.imatrix import read_imatrix
    from weightsmith.formats.gguf.writer import write_gguf

    precision = _precision(options)
    budget = None if options.budget is None else Budget.parse(options.budget)
    data = CalibrationSource(
        options.text, options.blend, options.calibration, options.no_calibration, options.imatrix
    )
    runner = Runner(options.trust_remote_code, options.device, threads := core_count(options.threads))
    source = options.source()
    original = open_pretrained(source, options.member)
    model = original.model
    dst = beside(source, tag, GGUF.suffix) if options.dst is None else options.dst
    output = output_for(source, dst, options.force, [data.text, data.calibration, data.imatrix])
    if output.path.suffix.lower() != GGUF.suffix:
        raise UsageError(f"This writes a GGUF file, so {output.location} must end in .gguf.")
    conversion = _conversion(source, original)
    engine = engine_for(original, data, runner, has_budget=bool(budget))
    refitter = Refitter(options.refit, original, conversion, data, runner)

    other_names = {name: each.sources for name, each in conversion.tensors.items()}
    left = select_tensors(model, options.names, REBUILD, other_names=other_names).left
    left |= {alias: left[first] for alias, first in model.checkpoint.aliases.items() if first in left}
    powers = {} if data.imatrix is None else read_imatrix(data.imatrix, conversion, model.label)
    choices = TypeChoices.of(conversion, precision, left, powers)
    asked_bits = choices.bits_for(precision, options.bits)
    try:
        require_held_out(data.held_out, data.calibration, model, threads)
    except InputError as error:
        if budget:
            raise
        note(str(error))
    evaluation = cache(partial(evaluation_in, original, conversion, data, runner, bool(budget)))
    later = later_needs(
        choices,
        None if budget else asked_bits,
        output.path,
        runs=engine is not None,
        refits=refitter.is_wanted(asked_bits),
        copies=model.format is not GGUF and engine != TORCH,
    )

    def confirm(calibrating: Needs) -> None:
        calibrating.then(later).confirm("Quantising", threads, runner.device)
        evaluation(engine)  # a model that cannot be run is refused before it is calibrated

    with data.statistics(original, output, runner, confirm) as (statistics, calibration):
        lacking = _lacking(choices, statistics, powers) if calibration else []
        choices = choices.sparing(lacking)
        quantizer = Quantizer(choices.sets, statistics, threads)
        candidates = quantizer.candidates()

        def chunks(quantized: QuantizedModel) -> Chunks:
            return write_gguf(conversion, choices.stored(quantized), choices.file_type(precision, quantized))

        def attempt(bits: float) -> tuple[QuantizedModel, Run | None]:
            schemes = choices.choose(candidates, bits, precision)
            quantized = refitter.quantize(quantizer, schemes)
            return quantized, evaluation(engine)(quantized, chunks(quantized))

        if budget:
            best, run = _smallest_within(budget, attempt, *choices.extent())
        else:
            best, run = attempt(choices.bits_for(precision, options.bits))
        if engine is None and (engine := late_engine(best)):
            run = evaluation(engine)(best, chunks(best))
        hurt = {} if run else _hurt(model.checkpoint, conversion, best, statistics)
        hurt |= {} if run or calibration else _blindly_rounded(best)
        stored = choices.stored(best)
        size = sum(each.nbytes for each in stored.values())
        output_bytes = write_result(output, {output.path.name: chunks(best)}, size=size, as_folder=False)

    return GgufReport(
        source=source.label,
        adapter=source.adapter.label if source.adapter else None,
        output=output.location,
        precision=precision,
        budget=str(budget) if budget else None,
        calibration=calibration,
        uncalibrated=dict.fromkeys(lacking, UNMEASURED),
        source_bytes=model.file_bytes,
        output_bytes=output_bytes,
        bits_per_weight=8 * size / choices.weights,
        refitted=str(refitter.corpus) if best.refitted else None,
        layers=[
            LayerChoice(
                name=name,
                weights=each.tensor.size,
                precision=stored[name].type.name,
                reason=choices.reasons.get(name),
            )
            for name, each in conversion.tensors.items()
            if each.is_matrix or stored[name].type.name == "MXFP4"
        ],
        run=run,
        engine=engine if run else None,
        hurt=hurt,
        # The bits are those of the rounded tensors, since floats beside them make the loss no smaller.
        unusable=[] if budget else unusable(hurt, run.outputs if run else [], best.bits, _REMEDY),
        passed=True if budget else None,
    )


def _precision(options: Options) -> str | None:
    """Return the name of the type or the preset, unless --bits or --budget sets the size."""
    from weightsmith.formats.gguf.presets import PRESETS
    from weightsmith.formats.gguf.types import TYPES

    precision, bits = options.precision, options.bits
    if sum(each is not None for each in (precision, bits, options.budget)) > 1:
        raise UsageError("Give one of --precision, --bits and --budget: each sets the size.")
    if bits is not None and not 0 < bits < math.inf:
        raise UsageError(f"--bits must be a positive number such as 4.5, not {bits}.")
    if bits is not None or options.budget is not None:
        return None
    if (name := _DEFAULT_PRECISION if precision is None else precision.upper()) not in (*TYPES, *PRESETS):
        raise UsageError(
            "--precision is float16, int8 or int4 for ONNX, and for GGUF a type "
            f"({', '.join(TYPES).lower()}) or a size ({', '.join(PRESETS).lower()}), not {precision!r}."
        )
    return name


def _conversion(source: Source, original: Pretrained) -> "Conversion":
    from weightsmith.formats.gguf.carried import conversion_of, require_unquantised
    from weightsmith.formats.gguf.conversion import convert_to_gguf

    if (model := original.model).format is not GGUF:
        return convert_to_gguf(model.checkpoint, original.files, original.label, model_name(source))
    require_unquantised(model)
    return conversion_of(model)


def _lacking(choices: "TypeChoices", statistics: Container[str], powers: Container[str]) -> list[str]:
    """Return the tensors that no data reached. llama-imatrix passes over the embedding and the head."""
    from weightsmith.formats.gguf.presets import HEAD, TABLES

    known = {*TABLES, HEAD} if powers else ()
    return [
        name
        for name, each in choices.sets.items()
        if name not in known and name not in powers and any(m.source not in statistics for m in each.matrices)
    ]


def _smallest_within(
    budget: Budget, attempt: Callable[[float], tuple[QuantizedModel, Run | None]], fewest: float, most: float
) -> tuple[QuantizedModel, Run | None]:
    def measured(log_step: float) -> tuple[QuantizedModel, Run]:
        quantized, run = attempt(-log_step)  # a step more is a bit fewer for each weight, as in an archive
        assert run
        return quantized, run

    explore = partial(by_secant, -_FIRST_BITS, -most, -fewest)
    search = search_budget(budget, explore, measured)
    if not search.is_met:
        raise CheckError(
            f"No quantised file meets {budget}: the nearest spends {search.best.spent:.3g} times that. "
            "Nothing was written. Allow more, or stay with floats, which `convert` writes."
        )
    return search.best.result, search.best.run


def _hurt(
    original: Checkpoint, conversion: "Conversion", model: QuantizedModel, calibrated: Container[str]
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
        if not each.is_matrix and not all(np.isfinite(chunk).all() for chunk in each.tensor.chunks())
    }


def _blindly_rounded(model: QuantizedModel) -> dict[str, str]:
    """Name the tensors in types that llama-quantize, too, will not write with no data."""
    coarse = (name for name, scheme in model.schemes.items() if scheme.bits < _LEAST_BLIND_BITS)
    return dict.fromkeys(coarse, "two bits with no calibration")


def _claims(options: Options) -> bool:
    named = [label_of(each).lower() for each in (options.src, options.dst) if each is not None]
    is_named = any(each.endswith(GGUF.suffix) for each in named)
    is_asked = options.bits is not None or options.imatrix is not None
    return is_named or is_asked or (options.precision or "").lower().startswith(("q", "iq"))


def _tag(options: Options) -> str:
    """Name the size as it was asked for, such as Q4_K_M, 4.5bit or kl0.02."""
    if options.budget is not None:
        return str(Budget.parse(options.budget)).replace("=", "")
    return f"{options.bits:g}bit" if options.bits else (options.precision or _DEFAULT_PRECISION).upper()


TARGET = Target(
    name="GGUF",
    hint="-o model.gguf is for llama.cpp",
    options=(
        "precision",
        "bits",
        "budget",
        "text",
        "blend",
        "calibration",
        "imatrix",
        "no_calibration",
        "refit",
        "device",
    ),
    claims=_claims,
    tag=_tag,
    mirrored=lambda name, options: mirrored(name, GGUF.suffix),
    write=_write,
)
