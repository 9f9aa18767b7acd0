"""Export a trained model to ONNX, checked against torch."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.extras import require_extra
from weightsmith.sources.source import Source, open_source
from weightsmith.storage.locations import Location, place_of
from weightsmith.storage.outputs import Output

if TYPE_CHECKING:
    from weightsmith.torch.export.report import ExportReport

Shapes: TypeAlias = str | Iterable[str] | Mapping[str, Sequence[int]]

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")
_SHAPE = re.compile(r"([^=]+)=([1-9]\d*(?:x[1-9]\d*)*)")


def export(
    src: Location,
    dst: Location | None = None,
    *,
    target: str = "portable",
    opset: int = 17,
    shape: Shapes | None = None,
    simplify: bool = False,
    atol: float = 1e-3,
    trust_remote_code: bool = False,
    force: bool = False,
    threads: int | None = None,
) -> "ExportReport":
    """Write a Hub model, a transformers folder or a GroundingDINO `.pth` as ONNX.

    Batch, sequence and image sizes are dynamic, but for the inputs that `shape` fixes, given as
    "NAME=1x3x224x224" or as a mapping. Raises CheckError, and writes nothing, if onnxruntime and torch
    differ by more than `atol`.
    """
    shapes = _parse_shapes(shape or ())
    require_extra("torch", "Exporting", "torch", "transformers")
    from weightsmith.torch.export.entry import export_pretrained
    from weightsmith.torch.export.pipeline import Settings

    settings = Settings(target=target, opset=opset, simplify=simplify, atol=atol, threads=threads)
    source = _open(os.fspath(src))
    stem = Path(source.name).stem if source.entry else source.name
    path = source.beside(f"{stem}.onnx") if dst is None else place_of(dst)
    # An earlier export may lie in the model's folder, and is no input.
    earlier = (path.name, f"{path.name}.data") if path.suffix.lower() == ".onnx" else ()
    output = Output(path, force, tuple(file for file in source.inputs() if file.name not in earlier))
    return export_pretrained(source, output, settings, shapes=shapes, trust_remote_code=trust_remote_code)


def _open(location: str) -> Source:
    if os.path.lexists(location) or not _HUB_NAME.fullmatch(location):
        return open_source(location)
    try:
        return open_source(f"hf://{location}")
    except InputError as error:
        raise InputError(f"{location} is not on this machine, and {error}") from error


def _parse_shapes(given: Shapes) -> dict[str, tuple[int, ...]]:
    if isinstance(given, Mapping):
        given = [f"{name}={'x'.join(map(str, sizes))}" for name, sizes in given.items()]
    shapes: dict[str, tuple[int, ...]] = {}
    for text in [given] if isinstance(given, str) else given:
        parts = _SHAPE.fullmatch(text)
        if parts is None:
            raise UsageError(f"{text!r} is not a shape. Write NAME=1x3x224x224, with sizes of 1 or more.")
        if parts[1] in shapes:
            raise UsageError(f"The shape of {parts[1]!r} is given twice. Give it once.")
        shapes[parts[1]] = tuple(map(int, parts[2].split("x")))
    return shapes
