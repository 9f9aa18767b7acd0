"""The quantize job, for an ONNX model that runs in int8 or int4."""

import time
from dataclasses import asdict, dataclass

from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.extras import require_extra
from weightsmith.core.parallel import thread_count
from weightsmith.core.patterns import Patterns
from weightsmith.core.report import Report
from weightsmith.jobs.judging import OutputDifference
from weightsmith.jobs.quantize.suffix import check_suffix
from weightsmith.jobs.rewriting import output_for
from weightsmith.shrink.budget import Budget
from weightsmith.shrink.selection import ruled_out
from weightsmith.sources.source import open_source
from weightsmith.storage.locations import Location

_WHAT_DATA_GAINS = {
    "int8": "Without --inputs, only the weights are quantised and drift is not measured. A few dozen real "
    "inputs would let the layers run in integers, correct each rounding error, and find the fragile layers.",
    "int4": "Without --inputs, each weight is rounded alone and drift is not measured. A few dozen real "
    "inputs would correct each rounding error and give fragile layers more bits.",
}


@dataclass(frozen=True, kw_only=True)
class LayerPrecision:
    name: str
    weights: int
    form: str  # "int4", "int8 blocks", "int8", "int8 weights" or "float"
    reason: str | None  # given if the layer was left wider than asked for


@dataclass(frozen=True, kw_only=True)
class PrecisionReport(Report):
    source: str
    output: str
    precision: str
    budget: str | None
    source_bytes: int
    output_bytes: int
    layers: list[LayerPrecision]
    held_out: int  # the samples that drift was measured on
    outputs: list[OutputDifference]
    source_run_seconds: float | None  # for one run in onnxruntime on this machine
    output_run_seconds: float | None
    seconds: float


def quantize_graph(
    src: Location,
    dst: Location | None,
    *,
    precision: str,
    inputs: Location | None,
    budget: str | None,
    member: str | None,
    include: Patterns | None,
    exclude: Patterns | None,
    force: bool,
    threads: int | None,
) -> PrecisionReport:
    start = time.perf_counter()
    if precision not in _WHAT_DATA_GAINS:
        raise UsageError(f"--precision is int8 or int4, not {precision!r}.")
    limit, threads = None if budget is None else Budget.parse(budget), thread_count(threads)
    if limit and inputs is None:
        raise UsageError("--budget is checked by running the model, so it needs --inputs.")
    source = open_source(src)
    model = source.model(member)
    if model.format != "onnx":
        raise InputError(
            f"--precision changes a graph, and {model.label} is a {model.format} file, which has none. "
            "Make an ONNX model with `weightsmith export`, or store these weights in less with "
            "`weightsmith pack --bits`."
        )
    require_extra("onnx", "Quantising a graph")
    from weightsmith.onnx.files import save_graph
    from weightsmith.onnx.precision import lower_precision

    if dst is None and source.entry is None:
        dst = source.beside(f"{source.name}_{precision}.onnx")
    output = output_for(source, dst, precision, force)
    check_suffix("quantize", output.path, model)
    exact = ruled_out(model.checkpoint, include, exclude)
    lowering = lower_precision(model, precision, inputs, limit, exact, threads)
    output_bytes = save_graph(lowering.model, output, allow_custom=False)

    verdict, notes = lowering.verdict, list(lowering.notes)
    measured = verdict if inputs is not None else None
    if inputs is None:
        notes.append(_WHAT_DATA_GAINS[precision])
    if verdict and (ratio := verdict.lowered_seconds / verdict.original_seconds) > 1:
        notes.append(
            f"The result is slower here, taking {ratio:.2f} times as long as the original. "
            "Time both on the machine that is to run it."
        )
    return PrecisionReport(
        source=source.label,
        output=str(output.path),
        precision=precision,
        budget=str(limit) if limit else None,
        source_bytes=model.file_bytes,
        output_bytes=output_bytes,
        layers=[
            LayerPrecision(name=each.name, weights=each.weights, form=each.form.value, reason=each.reason)
            for each in lowering.layers
        ],
        held_out=measured.samples if measured else 0,
        outputs=[OutputDifference(**asdict(each)) for each in measured.outputs] if measured else [],
        source_run_seconds=verdict.original_seconds if verdict else None,
        output_run_seconds=verdict.lowered_seconds if verdict else None,
        seconds=time.perf_counter() - start,
        notes=notes,
    )
