"""The target for vLLM and SGLang."""

from weightsmith.core.errors import UsageError
from weightsmith.formats.compressed_tensors import PRECISIONS, CompressedTensors
from weightsmith.formats.packed import FolderChoices
from weightsmith.jobs.quantize.folder import precision_among, write_folder
from weightsmith.jobs.quantize.language import LANGUAGE_OPTIONS, LanguageReport, size_tag
from weightsmith.jobs.quantize.target import Options, Target
from weightsmith.sources.pretrained import Pretrained
from weightsmith.steps.names import mirrored

_NAME, _DEFAULT = "compressed-tensors", "w4a16"


def _write(options: Options, tag: str) -> LanguageReport:
    precision = precision_among(options, PRECISIONS, _DEFAULT, _NAME)
    if options.group_size is not None and precision in ("fp8", "nvfp4"):
        raise UsageError(f"--group-size is for w4a16 and w8a16. The groups of {precision} are fixed.")

    def check(choices: FolderChoices, original: Pretrained) -> None:
        from weightsmith.torch.language import linear_layers

        assert isinstance(choices, CompressedTensors)
        choices.require_linear(*linear_layers(original, options.trust_remote_code))

    return write_folder(options, tag, precision, CompressedTensors.of, check)


TARGET = Target(
    name=_NAME,
    format=_NAME,
    hint=f"--format {_NAME} is for vLLM",
    options=(*LANGUAGE_OPTIONS, "group_size"),
    claims=lambda options: (options.precision or "").lower() in PRECISIONS,
    tag=lambda options: size_tag(options) or (options.precision or _DEFAULT).lower(),
    mirrored=lambda name, options: mirrored(name, "/"),
    write=_write,
)
