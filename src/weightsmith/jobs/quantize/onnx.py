"""The ONNX target: a graph that runs in float16, int8 or int4."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from weightsmith.core.errors import UsageError
from weightsmith.core.extras import require_extra
from weightsmith.core.notes import note
from weightsmith.core.parallel import thread_count
from weightsmith.core.tensor import Role
from weightsmith.evaluation.budget import Budget
from weightsmith.evaluation.outputs import NOT_FINITE, Run
from weightsmith.evaluation.usability import unusable
from weightsmith.formats.model import Model
from weightsmith.formats.statistics import open_statistics
from weightsmith.formats.table import ONNX
from weightsmith.jobs.quantize.target import LayersReport, Options, Target
from weightsmith.onnx.precision.report import Float32Node
from weightsmith.sources.generators import Pair, with_prefixes
from weightsmith.sources.inputs import Inputs
from weightsmith.sources.pretrained import open_pretrained
from weightsmith.sources.source import Source
from weightsmith.steps.graph_folders import goes_in_folder, save_in_folder
from weightsmith.steps.held_out import require_held_out
from weightsmith.steps.names import mirrored
from weightsmith.steps.results import output_in_kind
from weightsmith.steps.selection.select import REBUILD, SHRINK, nodes_named_by, select_tensors
from weightsmith.steps.shapes import parse_shapes
from weightsmith.steps.texts import GraphText
from weightsmith.storage.locations import label_of
from weightsmith.text.corpus import Corpus

if TYPE_CHECKING:
    from weightsmith.onnx.precision.request import Lowered, Request

_WHAT_INPUTS_GAIN = {
    "float16": "show which values would overflow",
    "int8": "let the layers run in integers",
    "int4": "measure which layers are sensitive",
}
_BITS = {"float16": 16, "int8": 7, "int4": 4.5}  # int8 weights keep within ±64, so that sums cannot saturate


@dataclass(frozen=True, kw_only=True)
class PrecisionReport(LayersReport):
    symmetric: bool
    float32_nodes: list[Float32Node]  # for float16 and symmetric int8


def _write(options: Options, precision: str) -> PrecisionReport:
    threads, calibration = thread_count(options.threads), options.calibration
    shapes, budget = parse_shapes(options.shape or ()), Budget.of(options.budget)
    images = options.image_size, options.image_mean, options.image_std
    inputs = Inputs.of(options.inputs, *images, bool(budget and budget.top1))
    _check_options(options)
    if budget and budget.top1 and inputs is None:
        raise UsageError("--budget top1 needs --inputs with labels.")
    source = options.source()
    pretrained = open_pretrained(source, options.member, to_run=False, pairs=True, dequantize=False)
    model = pretrained.model
    model.require_graph("--precision", "store these weights in less with `weightsmith pack --bits`")
    require_extra("onnx", "Quantising a graph")
    from weightsmith.onnx.graph.files import save_graph
    from weightsmith.onnx.lowering import lower_graphs
    from weightsmith.onnx.precision.request import Request

    as_folder, read = _is_for_folder(source, model, options), [options.inputs, options.text, calibration]
    output = output_in_kind(
        source, model, options.dst, options.force, tag=precision, alone=not as_folder, read=read
    )
    if budget:
        require_held_out(inputs or Corpus(options.text), calibration, model, threads)
    held_out = None
    if options.text is not None:
        corpus = Corpus(options.text, options.blend)
        held_out, inputs = GraphText(pretrained, options.trust_remote_code, threads).to_split(corpus)
    request = Request(
        precision=precision,
        symmetric=options.symmetric,
        npu=options.npu,
        shapes=shapes,
        exact=_exact_weights(model, options),
        exact_nodes=dict.fromkeys(nodes_named_by(model, options.names.exclude), "excluded"),
        inputs=inputs,
        statistics=open_statistics(calibration, model) if calibration else {},
        budget=budget,
        threads=threads,
    )
    graphs = lower_graphs(model, request)
    if as_folder:
        protos = {name: each.model for name, each in graphs.items()}
        output_bytes = save_in_folder(protos, pretrained, output, allow_custom=False)
    else:
        output_bytes = save_graph(next(iter(graphs.values())).model, output, allow_custom=False)
    lowered = _as_one(*graphs.values())
    _note_outcome(request, options, run := lowered.run)
    reasons = _unusable(request, run) if run else []
    if run and held_out:
        run = replace(run, data=str(held_out))
    elif run and not inputs:
        run = replace(run, outputs=[])
    return PrecisionReport(
        source=source.label,
        output=output.location,
        precision=precision,
        symmetric=options.symmetric,
        budget=str(budget) if budget else None,
        calibration=label_of(calibration) if calibration else None,
        uncalibrated=dict.fromkeys(lowered.uncalibrated if calibration else (), "no statistics"),
        source_bytes=source.size if as_folder else model.file_bytes,
        output_bytes=output_bytes,
        layers=lowered.layers,
        float32_nodes=lowered.float32_nodes,
        run=run,
        unusable=reasons,
        passed=True if budget else None,
    )


def _has_samples(options: Options) -> bool:
    return options.inputs is not None or options.text is not None


def _check_options(options: Options) -> None:
    if (precision := options.precision) not in _BITS:
        raise UsageError(
            f"--precision is float16, int8 or int4, or for GGUF one such as q4_k_m, not {precision!r}."
        )
    if options.inputs is not None and options.text is not None:
        raise UsageError("--inputs and --text each give the data to run on. Give one.")
    if options.blend and options.text is None:
        raise UsageError("--blend adds the model's own samples to --text, so it needs --text FILE.")
    if options.budget and not _has_samples(options):
        raise UsageError("--budget is checked by running the model, so it needs --inputs or --text.")
    if options.symmetric and (precision != "int8" or not _has_samples(options)):
        raise UsageError("--symmetric goes with --precision int8, and needs --inputs to set its ranges.")
    if options.npu and not options.symmetric:
        raise UsageError("--npu is a kind of symmetric int8. Add --symmetric.")
    if options.calibration and precision == "float16":
        raise UsageError("--calibration guides rounding to integers. For float16, give --inputs instead.")


def _unusable(request: "Request", run: Run) -> list[str]:
    if not request.inputs:  # on made-up inputs, an error means nothing unless it is an overflow
        overflown = [output for output in run.outputs if output.problem == NOT_FINITE]
        return unusable(outputs=overflown, remedy="Give --inputs, which show the values that overflow.")
    outputs = request.budget.unbounded(run) if request.budget else run.outputs
    return unusable(outputs=outputs, bits=_BITS[request.precision], remedy="Bound it with --budget.")


def _is_for_folder(source: Source, model: Model, options: Options) -> bool:
    as_folder = goes_in_folder(source, model, options.dst)
    if isinstance(model, Pair) and (options.shape or not as_folder):
        raise UsageError(
            f"{source.label} holds an encoder and a decoder. Name a folder as the output and fix no shape, "
            "or pick one graph with --member."
        )
    return as_folder


def _as_one(first: "Lowered", second: "Lowered | None" = None) -> "Lowered":
    """Join a pair's two results, under the pair's names."""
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
    )


def _exact_weights(model: Model, options: Options) -> dict[str, str]:
    exact = select_tensors(model, options.names, REBUILD).left
    if _has_samples(options) or options.precision == "float16":
        return exact
    # With no inputs to show what rounding does to a Fourier basis, it is not risked.
    doubted = select_tensors(model, options.names, SHRINK).overruled.items()
    return {
        name: "a fixed transform, by its values" for name, role in doubted if role is Role.CONSTANT
    } | exact


def _note_outcome(request: "Request", options: Options, run: Run | None) -> None:
    if not request.inputs:
        lacks_statistics = not options.calibration and request.precision != "float16"
        more = ", and correct each rounding error" if lacks_statistics else ""
        note(f"A few dozen real --inputs would {_WHAT_INPUTS_GAIN[request.precision]}{more}.")
    elif run:
        run.note_caveats()
    if run and (request.symmetric or request.precision == "float16"):
        note("The speed is that of this CPU, and this precision is for a GPU or an NPU. Time it there.")
    elif run and (ratio := run.seconds_b / run.seconds_a) > 1:
        note(
            f"The result is slower here, taking {ratio:.2f} times as long as the original. "
            "Time both on the machine that is to run it."
        )


TARGET = Target(
    name="ONNX",
    format="onnx",
    hint="--precision int8 lowers an ONNX model",
    options=(
        *("precision", "symmetric", "npu", "shape", "budget", "text", "blend", "calibration"),
        *("inputs", "image_size", "image_mean", "image_std"),
    ),
    claims=lambda options: options.precision is not None,
    tag=lambda options: str(options.precision),
    mirrored=lambda name, options: mirrored(name, ONNX.suffix if name.endswith("/") else None),
    write=_write,
)
