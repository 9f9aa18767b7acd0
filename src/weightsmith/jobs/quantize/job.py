"""The quantize job's options."""

from weightsmith.core.errors import UsageError
from weightsmith.core.parallel import thread_count
from weightsmith.core.patterns import Filter, Patterns
from weightsmith.jobs.quantize.fixed_point import QuantizeReport, quantize_at_scale
from weightsmith.jobs.quantize.gguf.report import GgufReport
from weightsmith.jobs.quantize.precision import Precision, PrecisionReport, quantize_graph
from weightsmith.shrink.budget import Budget, Rule
from weightsmith.shrink.fixed_point import check_scale
from weightsmith.sources.derived import derived_model, true_model
from weightsmith.sources.generators import pair_in
from weightsmith.sources.inputs import Inputs, Numbers
from weightsmith.sources.source import open_source
from weightsmith.steps.judge import Contender, Runner
from weightsmith.steps.names import is_for_gguf
from weightsmith.steps.shapes import Shapes, parse_shapes
from weightsmith.storage.locations import Location


def quantize(
    src: Location,
    dst: Location | None = None,
    *,
    scale: float | None = None,
    integers: bool = False,
    precision: str | None = None,
    symmetric: bool = False,
    shape: Shapes | None = None,
    inputs: Location | None = None,
    image_size: Numbers | None = None,
    image_mean: Numbers | None = None,
    image_std: Numbers | None = None,
    calibration: Location | None = None,
    no_calibration: bool = False,
    budget: str | Rule | None = None,
    bits: float | None = None,
    text: Location | None = None,
    blend: bool | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    adapter: Location | None = None,
    member: str | None = None,
    include: Patterns | None = None,
    exclude: Patterns | None = None,
    also: Patterns | None = None,
    force: bool = False,
    threads: int | None = None,
) -> QuantizeReport | PrecisionReport | GgufReport:
    """Write round(x * scale) / scale in the source's own format and dtypes, or with `integers`, the int32s.

    Nothing is written if a value overflows. In every form, a result that is found unfit to use is written,
    but has not `passed`, and `unusable` says why.

    With a `precision` of "float16", "int8" or "int4" instead, write an ONNX model that runs in it, fitted to
    `inputs` or `text`, to the statistics file `calibration`, or both. A folder from `export(cache=True)`
    gives another. `symmetric` int8 is for an NPU or TensorRT, and
    `shape` fixes the shapes of inputs. A `budget` such as "kl=0.02", or a function of the two models'
    outputs, keeps as few layers wide as meet it, or else raises CheckError.

    For llama.cpp, write a transformers model as a .gguf file. `precision` is then a type such as "iq4_nl" or
    a size such as "q4_k_m", the default; or give `bits` for each weight, or a `budget`. It calibrates on
    the model's own samples, which needs torch, unless it has `calibration`. With `no_calibration` it rounds
    by the weights alone.

    A model that can write blends `text` with as much of its own, unless `blend` is false. An `adapter` is
    merged in first.
    """
    names, threads = Filter.of(include, exclude, also), thread_count(threads)
    samples, shapes = Inputs.of(inputs, image_size, image_mean, image_std), parse_shapes(shape or ())
    for_gguf = scale is None and is_for_gguf(dst, precision, bits)
    if (symmetric or shapes) and (for_gguf or precision is None):
        raise UsageError("--symmetric and --shape are for an ONNX model, with --precision.")
    if for_gguf:
        if integers or also or inputs is not None:
            raise UsageError(
                "--integers, --also and --inputs do not apply to GGUF. To calibrate, use --text."
            )
        from weightsmith.jobs.quantize.gguf.job import Evidence, Target, quantize_to_gguf

        evidence = Evidence(text, blend, calibration, no_calibration)
        target, source = Target.of(precision, bits, budget), open_source(src, adapter=adapter)
        original, runner = (
            Contender(source, true_model(source, member)),
            Runner(trust_remote_code, device, threads),
        )
        return quantize_to_gguf(original, dst, target, evidence, names, runner, force)
    if no_calibration or (bits, device) != (None, None):
        raise UsageError("--bits, --no-calibration and --device are for a GGUF output: -o model.gguf.")
    if precision is not None:
        if scale is not None or integers or also:
            raise UsageError(
                "--precision chooses its own scales, and lowers only layers that have a kernel, so it does "
                "not go with --scale, --integers or --also."
            )
        wanted = Precision(
            precision,
            symmetric,
            shapes,
            samples,
            text,
            blend,
            calibration,
            Budget.of(budget),
            trust_remote_code,
        )
        source = open_source(src, adapter=adapter)
        model = pair_in(source, member) or derived_model(source, member, to_run=False)
        return quantize_graph(source, model, dst, wanted, names, force, threads)
    if blend or (inputs, text, calibration, budget) != (None, None, None, None):
        raise UsageError(
            "--inputs, --text, --blend, --calibration and --budget go with --precision, or a .gguf output."
        )
    if scale is None:
        raise UsageError(
            "Say how to round: -o model.gguf is for llama.cpp, --precision int8 lowers an ONNX model, and "
            "--scale 256 gives steps of 1/256."
        )
    scale, source = check_scale(scale), open_source(src, adapter=adapter)
    # The folder's other files are copied, so an adapter among them is applied when the result is loaded.
    model = source.model(member) if adapter is None else derived_model(source, member, to_run=False)
    return quantize_at_scale(source, model, dst, scale, integers, names, force, threads)
