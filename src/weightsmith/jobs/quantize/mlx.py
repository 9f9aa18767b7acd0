"""The target for mlx-lm."""

from weightsmith.jobs.quantize.folder import precision_among, write_folder
from weightsmith.jobs.quantize.language import LANGUAGE_OPTIONS, LanguageReport, size_tag
from weightsmith.jobs.quantize.target import Options, Target
from weightsmith.steps.names import mirrored

_DEFAULT = "int4"


def _write(options: Options, tag: str) -> LanguageReport:
    from weightsmith.formats.mlx.writer import PRECISIONS, Mlx

    return write_folder(options, tag, precision_among(options, PRECISIONS, _DEFAULT, "MLX"), Mlx.of)


TARGET = Target(
    name="MLX",
    format="mlx",
    hint="--format mlx is for Macs",
    options=(*LANGUAGE_OPTIONS, "group_size"),
    claims=lambda options: False,
    tag=lambda options: f"mlx_{size_tag(options) or (options.precision or _DEFAULT).lower()}",
    mirrored=lambda name, options: mirrored(name, "/"),
    write=_write,
)
