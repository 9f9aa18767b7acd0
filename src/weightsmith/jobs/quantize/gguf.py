"""The GGUF target: calibrate a model, choose types, round, evaluate and write."""

from collections.abc import Container
from functools import cache, partial
from typing import TYPE_CHECKING

from weightsmith.core.errors import UsageError
from weightsmith.core.parallel import core_count
from weightsmith.evaluation.budget import Budget
from weightsmith.evaluation.outputs import Run
from weightsmith.evaluation.usability import unusable
from weightsmith.formats.table import GGUF
from weightsmith.jobs.quantize.gguf_evaluation import TORCH, engine_for, evaluation_in, late_engine
from weightsmith.jobs.quantize.gguf_needs import later_needs
from weightsmith.jobs.quantize.gguf_refit import Refitter
from weightsmith.jobs.quantize.language import (
    LANGUAGE_OPTIONS,
    REMEDY,
    LanguageReport,
    blindly_rounded,
    check_held_out,
    hurt_in,
    precision_in,
    size_tag,
    smallest_within,
    unmeasured,
)
from weightsmith.jobs.quantize.target import Options, Target
from weightsmith.quant.allocate import LayerChoice
from weightsmith.quant.choices import UNMEASURED
from weightsmith.quant.model import QuantizedModel
from weightsmith.quant.quantizer import Quantizer
from weightsmith.sources.pretrained import Pretrained, open_pretrained
from weightsmith.sources.source import Source
from weightsmith.steps.calibration import CalibrationSource
from weightsmith.steps.evaluate import Runner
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


def _write(options: Options, tag: str) -> LanguageReport:
    from weightsmith.formats.gguf.choices import TypeChoices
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
    asked_bits = choices.bits_for(options.bits)
    check_held_out(data, model, threads, budget)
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
            return write_gguf(conversion, choices.stored(quantized), choices.file_type(quantized))

        def attempt(bits: float) -> tuple[QuantizedModel, Run | None]:
            schemes = choices.choose(candidates, bits)
            quantized = refitter.quantize(quantizer, schemes)
            return quantized, evaluation(engine)(quantized, chunks(quantized))

        if budget:
            best, run = smallest_within(budget, attempt, *choices.extent())
        else:
            best, run = attempt(choices.bits_for(options.bits))
        if engine is None and (engine := late_engine(best)):
            run = evaluation(engine)(best, chunks(best))
        vectors = {name: each.tensor for name, each in conversion.tensors.items() if not each.is_matrix}
        hurt = {} if run else hurt_in(best, vectors, statistics)
        hurt |= {} if run or calibration else blindly_rounded(best)
        stored = choices.stored(best)
        size = sum(each.nbytes for each in stored.values())
        output_bytes = write_result(output, {output.path.name: chunks(best)}, size=size, as_folder=False)

    return LanguageReport(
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
        unusable=[] if budget else unusable(hurt, run.outputs if run else [], best.bits, REMEDY),
        passed=True if budget else None,
    )


def _precision(options: Options) -> str | None:
    """Return the name of the type or the preset, unless --bits or --budget sets the size."""
    from weightsmith.formats.gguf.presets import PRESETS
    from weightsmith.formats.gguf.types import TYPES

    if (precision := precision_in(options, _DEFAULT_PRECISION)) is None:
        return None
    if (name := precision.upper()) not in (*TYPES, *PRESETS):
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
    return [name for name in unmeasured(choices, statistics) if name not in known and name not in powers]


def _claims(options: Options) -> bool:
    named = [label_of(each).lower() for each in (options.src, options.dst) if each is not None]
    is_named = any(each.endswith(GGUF.suffix) for each in named)
    is_asked = options.bits is not None or options.imatrix is not None
    return is_named or is_asked or (options.precision or "").lower().startswith(("q", "iq"))


TARGET = Target(
    name="GGUF",
    format="gguf",
    hint="-o model.gguf is for llama.cpp",
    options=(*LANGUAGE_OPTIONS, "imatrix", "refit"),
    claims=_claims,
    tag=lambda options: size_tag(options) or (options.precision or _DEFAULT_PRECISION).upper(),
    mirrored=lambda name, options: mirrored(name, GGUF.suffix),
    write=_write,
)
