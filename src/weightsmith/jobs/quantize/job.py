"""The quantize job, which hands a request to the target that claims it."""

from collections.abc import Mapping
from dataclasses import fields
from importlib import import_module
from typing import Any, TypeAlias

from weightsmith.core.errors import UsageError
from weightsmith.core.patterns import Patterns
from weightsmith.core.report import reporting
from weightsmith.core.units import listed
from weightsmith.evaluation.budget import Rule
from weightsmith.jobs.quantize.fixed_point import QuantizeReport
from weightsmith.jobs.quantize.language import LanguageReport
from weightsmith.jobs.quantize.onnx import PrecisionReport
from weightsmith.jobs.quantize.release_report import ReleaseReport
from weightsmith.jobs.quantize.target import Options, Target
from weightsmith.sources.inputs import Numbers
from weightsmith.steps.names import mirrored
from weightsmith.steps.shapes import Shapes
from weightsmith.storage.locations import Location

AnyReport: TypeAlias = QuantizeReport | LanguageReport | ReleaseReport | PrecisionReport
# Each is a module of this package. The first that claims a request has it.
_MODULES = ("fixed_point", "compressed_tensors", "mlx", "gguf", "onnx")
TARGETS: list[Target[AnyReport]] = [import_module(f"{__package__}.{name}").TARGET for name in _MODULES]


@reporting
def quantize(
    src: Location,
    dst: Location | None = None,
    *,
    scale: float | None = None,
    integers: bool = False,
    format: str | None = None,
    precision: str | None = None,
    group_size: int | None = None,
    symmetric: bool = False,
    npu: bool = False,
    shape: Shapes | None = None,
    inputs: Location | None = None,
    image_size: Numbers | None = None,
    image_mean: Numbers | None = None,
    image_std: Numbers | None = None,
    calibration: Location | None = None,
    imatrix: Location | None = None,
    no_calibration: bool = False,
    refit: bool | None = None,
    budget: str | Rule | None = None,
    bits: float | None = None,
    size: int | str | None = None,
    fit: int | str | None = None,
    context: int | None = None,
    max_shard_size: int | str | None = None,
    text: Location | None = None,
    blend: bool | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    adapter: Location | None = None,
    any_base: bool = False,
    member: str | None = None,
    include: Patterns | None = None,
    exclude: Patterns | None = None,
    also: Patterns | None = None,
    force: bool = False,
    threads: int | None = None,
) -> AnyReport:
    """Write round(x * scale) / scale in the source's own format and dtypes, or with `integers`, the int32s.

    Nothing is written if a value overflows. For every target, a result that is found unfit to use is written,
    but has not `passed`, and `unusable` says why.

    With a `precision` of "float16", "int8" or "int4" instead, write an ONNX model that runs in it, fitted to
    `inputs` or `text`, to the statistics file `calibration`, or both. A folder from `export(cache=True)`
    gives another. `symmetric` int8 is for TensorRT, or with `npu` for a device that has no float kernels.
    `shape` fixes the shapes of inputs. A `budget` such as "kl=0.02", or a function of the two models'
    outputs, keeps as few layers in higher precision as meet it, or else raises CheckError.

    For llama.cpp, write a transformers model or a GGUF file of floats as a quantised .gguf file. `precision`
    is then a type such as "iq4_nl" or a size such as "q4_k_m", the default; or give `bits` for each weight,
    or a `budget`. It calibrates on the model's own samples, in torch or in llama.cpp, unless it has
    `calibration` or llama-imatrix's file `imatrix`. With `no_calibration` it rounds by the weights alone.
    To `refit` is to make up for earlier layers' errors as llama.cpp runs them, by default under 4 bits.
    `size` bounds the file, as in "4.5GB", and `fit` the memory that it takes with a `context` of so many
    tokens. Several precisions with commas, or a `dst` that ends in a slash, give a folder to publish.

    With a `format` of "compressed-tensors", for vLLM, or "mlx", write a transformers model as a folder, by
    the same calibration. `precision` is then "w4a16", "w8a16", "fp8" or "nvfp4", or for MLX "int2" to "int8".

    A model that can write blends `text` with as much of its own, unless `blend` is false. An `adapter` is
    merged in first.
    """
    options = Options(**locals())
    if (target := _target_for(options)) is None:
        raise UsageError(f"Say how to round: {'; '.join(each.hint for each in TARGETS)}.")
    _check_options(target, options)
    return target.write(options, target.tag(options))


def mirrored_name(name: str, given: Mapping[str, Any]) -> str:
    """Return the path in a batch's output of what these keywords make of the source at `name`."""
    options = Options(
        src=name, **{each.name: given[each.name] for each in fields(Options) if each.name in given}
    )
    return target.mirrored(name, options) if (target := _target_for(options)) else mirrored(name)


def _target_for(options: Options) -> Target[AnyReport] | None:
    if options.format is None:
        return next((target for target in TARGETS if target.claims(options)), None)
    named = {each.format: each for each in TARGETS if each.format}
    if options.format.lower() not in named:
        raise UsageError(f"--format is one of {', '.join(named)}, not {options.format!r}.")
    return named[options.format.lower()]


def _check_options(target: Target[AnyReport], options: Options) -> None:
    for name, value in vars(options).items():
        is_given = bool(value) if isinstance(value, bool | list | tuple | dict) else value is not None
        takers = {each.name: each.hint for each in TARGETS if name in each.options}
        if is_given and takers and name not in target.options:
            raise UsageError(
                f"{_flag(name)} is for {listed(list(takers))}. This asks for {target.name}, which takes "
                f"{', '.join(map(_flag, target.options))}. Otherwise, {'; '.join(takers.values())}."
            )


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
