"""The quantize job, for an ONNX model that runs in float16, int8 or int4."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from weightsmith.core.errors import UsageError
from weightsmith.core.extras import require_extra
from weightsmith.core.patterns import Filter
from weightsmith.core.report import LossyReport
from weightsmith.core.tensor import Role
from weightsmith.formats.model import Model
from weightsmith.formats.statistics import open_statistics
from weightsmith.formats.table import ONNX
from weightsmith.onnx.precision.report import Float32Node
from weightsmith.quant.allocate import LayerChoice
from weightsmith.shrink.budget import Budget
from weightsmith.shrink.drift import NOT_FINITE, OutputDrift, Run
from weightsmith.sources.corpus import Corpus
from weightsmith.sources.generators import (
    Pair,
    is_generating_folder,
    with_prefixes,
    write_generator,
)
from weightsmith.sources.inputs import Inputs
from weightsmith.sources.pretrained import description_of
from weightsmith.sources.source import Source
from weightsmith.steps.held_out import require_held_out
from weightsmith.steps.hurt import unusable
from weightsmith.steps.results import output_in_kind
from weightsmith.steps.selection.select import REBUILD, SHRINK, nodes_named_by, select_tensors
from weightsmith.steps.texts import CALIBRATION_TOKENS, inputs_of_text
from weightsmith.storage.locations import Location, label_of, place_of

if TYPE_CHECKING:
    from weightsmith.onnx.precision.request import Lowered

_WHAT_INPUTS_GAIN = {
    "float16": ["show which values would overflow"],
    "int8": ["let the layers run in integers"],
    "int4": ["measure which layers are fragile"],
}
_WHAT_STATISTICS_GAIN = ["correct each rounding error"]
_BITS = {"float16": 16, "int8": 7, "int4": 4.5}  # int8 weights keep within ±64, so that sums cannot saturate


@dataclass(frozen=True, kw_only=True)
class PrecisionReport(LossyReport):
    source: str
    output: str
    precision: str
    symmetric: bool
    budget: str | None
    calibration: str | None
    uncalibrated: dict[str, str]  # why each of these was rounded without the statistics
    source_bytes: int
    output_bytes: int
    layers: list[LayerChoice]  # whose forms are those of `Form`, or "float16"
    float32_nodes: list[Float32Node]  # for float16 and symmetric int8
    held_out: int  # the samples that drift was measured on
    held_out_tokens: int | None  # in those, for text
    outputs: list[OutputDrift]
    source_run_seconds: float | None  # for one run in onnxruntime on this machine
    output_run_seconds: float | None
    per_token: bool  # a run is then one step of a decoder
    seconds: float


@dataclass(frozen=True)
class Precision:
    """What --precision and the options that go with it ask for."""

    name: str
    symmetric: bool
    shapes: Mapping[str, tuple[int, ...]]
    inputs: Inputs | None
    text: Location | None
    blend: bool | None
    calibration: Location | None
    budget: Budget | None
    trust_remote_code: bool

    @property
    def has_samples(self) -> bool:
        return self.inputs is not None or self.text is not None

    def __post_init__(self) -> None:
        if self.name not in _WHAT_INPUTS_GAIN:
            raise UsageError(
                f"--precision is float16, int8 or int4, or for GGUF one such as q4_k_m, not {self.name!r}."
            )
        if self.inputs is not None and self.text is not None:
            raise UsageError("--inputs and --text each give the data to run on. Give one.")
        if self.blend and self.text is None:
            raise UsageError("--blend adds the model's own samples to --text, so it needs --text FILE.")
        if self.budget and not self.has_samples:
            raise UsageError("--budget is checked by running the model, so it needs --inputs or --text.")
        if self.symmetric and (self.name != "int8" or not self.has_samples):
            raise UsageError("--symmetric goes with --precision int8, and needs --inputs to set its ranges.")
        if self.calibration and self.name == "float16":
            raise UsageError("--calibration guides rounding to integers. For float16, give --inputs instead.")


def quantize_graph(
    source: Source,
    model: Model,
    dst: Location | None,
    wanted: Precision,
    names: Filter,
    force: bool,
    threads: int,
) -> PrecisionReport:
    start = time.perf_counter()
    model.require_graph("--precision", "store these weights in less with `weightsmith pack --bits`")
    require_extra("onnx", "Quantising a graph")
    from weightsmith.onnx.graph.files import save_graph, staged
    from weightsmith.onnx.lowering import lower_graphs
    from weightsmith.onnx.precision.request import Request

    calibration, inputs = wanted.calibration, wanted.inputs
    read = [inputs.location if inputs else wanted.text, calibration]
    as_folder = _is_for_folder(source, model, dst, wanted)
    output = output_in_kind(source, model, dst, force, tag=wanted.name, alone=not as_folder, read=read)
    if wanted.budget:
        require_held_out(inputs or Corpus(wanted.text), calibration, model, threads)
    description = description_of(source, model)
    if wanted.text is not None:
        inputs = inputs_of_text(
            wanted.text,
            model,
            description,
            CALIBRATION_TOKENS,
            wanted.trust_remote_code,
            wanted.blend,
            threads,
        )
    request = Request(
        precision=wanted.name,
        symmetric=wanted.symmetric,
        shapes=wanted.shapes,
        exact=_exact_weights(model, names, wanted),
        exact_nodes=dict.fromkeys(nodes_named_by(model, names.exclude), "excluded"),
        inputs=inputs,
        statistics=open_statistics(calibration, model) if calibration else {},
        budget=wanted.budget,
        threads=threads,
    )
    graphs = lower_graphs(model, request)
    if as_folder:
        with staged({name: each.model for name, each in graphs.items()}, output, allow_custom=False) as files:
            output_bytes = write_generator(output, (description.files() if description else {}) | files)
    else:
        output_bytes = save_graph(next(iter(graphs.values())).model, output, allow_custom=False)
    lowered = _as_one(*graphs.values())
    run, notes = lowered.run, lowered.notes + list(_notes(wanted, lowered.run))
    notes += description.notes() if as_folder and description else []
    return PrecisionReport(
        source=source.label,
        output=output.location,
        precision=wanted.name,
        symmetric=wanted.symmetric,
        budget=str(wanted.budget) if wanted.budget else None,
        calibration=label_of(calibration) if calibration else None,
        uncalibrated=dict.fromkeys(lowered.uncalibrated if calibration else (), "no statistics"),
        source_bytes=source.size if as_folder else model.file_bytes,
        output_bytes=output_bytes,
        layers=lowered.layers,
        float32_nodes=lowered.float32_nodes,
        held_out=run.samples if run and inputs else 0,
        held_out_tokens=run.tokens if run else None,
        outputs=run.outputs if run and inputs else [],
        source_run_seconds=run.seconds_a if run else None,
        output_run_seconds=run.seconds_b if run else None,
        per_token=bool(run and run.per_token),
        seconds=time.perf_counter() - start,
        unusable=_unusable(wanted, run) if run else [],
        passed=True if wanted.budget else None,
        notes=notes,
    )


def _unusable(wanted: Precision, run: Run) -> list[str]:
    if not wanted.has_samples:  # on made-up inputs, an error means nothing unless it is an overflow
        overflown = [output for output in run.outputs if output.problem == NOT_FINITE]
        return unusable(outputs=overflown, remedy="Give --inputs, which show the values that overflow.")
    outputs = wanted.budget.unbounded(run) if wanted.budget else run.outputs
    return unusable(outputs=outputs, bits=_BITS[wanted.name], remedy="Bound it with --budget.")


def _is_for_folder(source: Source, model: Model, dst: Location | None, wanted: Precision) -> bool:
    """A folder that generates gives another, unless the output is named as one graph."""
    names_graph = dst is not None and place_of(dst).suffix.lower() == ONNX.suffix
    if isinstance(model, Pair) and (names_graph or wanted.shapes):
        raise UsageError(
            f"{source.label} holds an encoder and a decoder. Name a folder as the output and fix no shape, "
            "or pick one graph with --member."
        )
    return is_generating_folder(source, model) and not names_graph


def _as_one(first: "Lowered", second: "Lowered | None" = None) -> "Lowered":
    """A pair's two results, by the pair's names."""
    if second is None:
        return first
    parts = with_prefixes(first, second)
    return replace(
        second,
        layers=[replace(each, name=prefix + each.name) for prefix, part in parts for each in part.layers],
        float32_nodes=[
            replace(each, name=prefix + each.name) for prefix, part in parts for each in part.float32_nodes
        ],
        uncalibrated=[prefix + name for prefix, part in parts for name in part.uncalibrated],
        notes=list(dict.fromkeys(first.notes + second.notes)),
    )


def _exact_weights(model: Model, names: Filter, wanted: Precision) -> dict[str, str]:
    """With no inputs to show what rounding does to a Fourier basis, it is not risked."""
    exact = select_tensors(model, names, REBUILD).left
    if wanted.has_samples or wanted.name == "float16":
        return exact
    doubted = select_tensors(model, names, SHRINK).overruled.items()
    return {
        name: "a fixed transform, by its values" for name, role in doubted if role is Role.CONSTANT
    } | exact


def _notes(wanted: Precision, run: Run | None) -> Iterator[str]:
    if not wanted.has_samples:
        gains = _WHAT_INPUTS_GAIN[wanted.name]
        gains = gains + ([] if wanted.calibration or wanted.name == "float16" else _WHAT_STATISTICS_GAIN)
        gained = ", and ".join(gains)
        yield f"Without --inputs, drift is not measured. A few dozen real inputs would {gained}."
    elif run:
        yield from run.caveats()
    if run and (wanted.symmetric or wanted.name == "float16"):
        yield "The speed is that of this CPU, and this form is for a GPU or an NPU. Time it there."
    elif run and (ratio := run.seconds_b / run.seconds_a) > 1:
        yield (
            f"The result is slower here, taking {ratio:.2f} times as long as the original. "
            "Time both on the machine that is to run it."
        )
