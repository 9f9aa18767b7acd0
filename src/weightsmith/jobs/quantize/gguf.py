"""The GGUF target: one file, or a release of several sizes."""

from weightsmith.core.errors import UsageError
from weightsmith.formats.table import GGUF
from weightsmith.jobs.quantize.language import LANGUAGE_OPTIONS, LanguageReport, precision_in, size_tag
from weightsmith.jobs.quantize.release_report import ReleaseReport
from weightsmith.jobs.quantize.target import Options, Target
from weightsmith.steps.names import beside, mirrored
from weightsmith.steps.results import output_for
from weightsmith.storage.locations import ends_in_slash, label_of

_DEFAULT_PRECISION = "Q4_K_M"


def _write(options: Options, tag: str) -> LanguageReport | ReleaseReport:
    from weightsmith.jobs.quantize.gguf_files import GgufFiles
    from weightsmith.jobs.quantize.release import write_release

    precisions, dst = _precisions(options), options.dst
    if len(precisions) > 1 or (dst is not None and ends_in_slash(dst)):
        return write_release(options, {each or tag: each for each in precisions})
    if options.context is not None and options.fit is None:
        raise UsageError("--context goes with --fit, or sets the memory that a release's card states.")
    source = options.source()
    dst = beside(source, tag, GGUF.suffix) if dst is None else dst
    output = output_for(source, dst, options.force, options.read)
    if output.path.suffix.lower() != GGUF.suffix:
        raise UsageError(
            f"This writes a GGUF file, so {output.location} must end in .gguf, or for a release in a slash."
        )
    (report,) = GgufFiles(options).write({precisions[0]: output}, output)
    return report


def _precisions(options: Options) -> list[str | None]:
    """Return the names of the types or presets, or None if something else sets the size."""
    from weightsmith.formats.gguf.presets import PRESETS
    from weightsmith.formats.gguf.types import TYPES

    if (given := precision_in(options, _DEFAULT_PRECISION)) is None:
        return [None]
    names = given.replace(",", " ").split() or [given]
    if odd := [each for each in names if each.upper() not in (*TYPES, *PRESETS)]:
        raise UsageError(
            "--precision is float16, int8 or int4 for ONNX, and for GGUF a type "
            f"({', '.join(TYPES).lower()}) or a size ({', '.join(PRESETS).lower()}), not {odd[0]!r}."
        )
    return list(dict.fromkeys(each.upper() for each in names))


def _claims(options: Options) -> bool:
    named = [label_of(each).lower() for each in (options.src, options.dst) if each is not None]
    is_named = any(each.endswith(GGUF.suffix) for each in named)
    is_asked = any(each is not None for each in (options.bits, options.imatrix, options.size, options.fit))
    precision = (options.precision or "").strip().lower()
    return is_named or is_asked or "," in precision or precision.startswith(("q", "iq"))


def _mirrored(name: str, options: Options) -> str:
    if "," in (options.precision or "") or options.max_shard_size is not None:
        raise UsageError("A batch makes one GGUF file of each model. For more, run each with -o FOLDER/.")
    return mirrored(name, GGUF.suffix)


TARGET: Target[LanguageReport | ReleaseReport] = Target(
    name="GGUF",
    format="gguf",
    hint="-o model.gguf is for llama.cpp",
    options=(*LANGUAGE_OPTIONS, "imatrix", "refit", "size", "fit", "context", "max_shard_size"),
    claims=_claims,
    tag=lambda options: size_tag(options) or (options.precision or _DEFAULT_PRECISION).upper().strip(", "),
    mirrored=_mirrored,
    write=_write,
)
