"""Export a trained model to ONNX, checked against torch."""

import os
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.extras import require_extra
from weightsmith.core.report import reporting
from weightsmith.formats.table import ONNX
from weightsmith.sources.generators import DATA_OF_FILE, DECODER, GRAPH
from weightsmith.sources.source import Source, open_source
from weightsmith.steps.dependants import replacing
from weightsmith.steps.graph_folders import names_folder, write_graph_folder
from weightsmith.steps.names import beside
from weightsmith.steps.shapes import Shapes, parse_shapes
from weightsmith.storage.locations import HUB_NAME, Location, Place, destination_of, place_of
from weightsmith.storage.outputs import Output, names_in

if TYPE_CHECKING:
    from weightsmith.torch.export.report import ExportReport


@reporting
def export(
    src: Location,
    dst: Location | None = None,
    *,
    adapter: Location | None = None,
    any_base: bool = False,
    cache: bool = False,
    target: str = "portable",
    opset: int = 17,
    shape: Shapes | None = None,
    simplify: bool = False,
    atol: float = 1e-3,
    allow_frozen_values: bool = False,
    trust_remote_code: bool = False,
    force: bool = False,
    threads: int | None = None,
) -> "ExportReport":
    """Write a model of transformers, sentence-transformers or timm, or a GroundingDINO `.pth`, as ONNX.

    Any `adapter` is merged in. Batch, sequence and image sizes are dynamic, but for the inputs that `shape`
    fixes, given as "NAME=1x3x224x224" or as a mapping.

    Raises CheckError, and writes nothing, if onnxruntime and torch differ by more than `atol`, or if the
    model branches on its inputs' values, unless `allow_frozen_values`.

    A `dst` that ends in a slash or has no suffix is a folder, which gets `model.onnx` with the config, the
    tokenizer and the preprocessing. With `cache`, write a folder that generates: a decoder with a key-value
    cache and its encoder if it has one, named as Optimum names them.
    """
    shapes = parse_shapes(shape or ())
    if cache and shapes:
        raise UsageError("--shape does not go with --cache, since a cache grows with every token.")
    if cache and dst is not None and place_of(dst).suffix.lower() == ONNX.suffix:
        raise UsageError(
            "--cache writes a folder, with the config and the tokenizer. Name one, as in -o model/."
        )
    require_extra("torch,onnx", "Exporting", "torch", "transformers")
    from weightsmith.torch.export.entry import export_pretrained
    from weightsmith.torch.export.pipeline import ExportSettings

    settings = ExportSettings(
        target=target,
        opset=opset,
        simplify=simplify,
        atol=atol,
        allow_frozen_values=allow_frozen_values,
        threads=threads,
    )
    tuned = None if adapter is None else _open(os.fspath(adapter))
    source = replace(_open(os.fspath(src)), adapter=tuned, any_base=any_base)
    usual = beside(source, "onnx", "") if cache else beside(source, suffix=ONNX.suffix)
    path = usual if dst is None else destination_of(dst)
    as_folder = cache or (dst is not None and names_folder(dst))
    inputs = tuple(file for file in source.inputs() if not _is_earlier(file, path, as_folder))
    output = Output(path, force, inputs, dst=dst)
    with nullcontext() if as_folder else replacing(output, [path], threads):  # a folder's writer does that
        return export_pretrained(
            source,
            output,
            settings,
            shapes=shapes,
            cache=cache,
            write_folder=partial(write_graph_folder, output) if as_folder else None,
            trust_remote_code=trust_remote_code,
        )


def _is_earlier(file: Place, path: Place, as_folder: bool) -> bool:
    """Return whether a file is from an earlier export, which may lie in the model's folder."""
    if not as_folder:
        return path.suffix.lower() == ONNX.suffix and file.name in (path.name, path.name + DATA_OF_FILE)
    folders = (each for each in (file.parent, file.parent.parent) if each.name == path.name)
    return any(not {GRAPH, DECODER}.isdisjoint(names_in(each)) for each in folders)


def _open(location: str) -> Source:
    if os.path.lexists(location) or not HUB_NAME.fullmatch(location):
        return open_source(location)
    try:
        return open_source(f"hf://{location}")
    except InputError as error:
        raise InputError(f"{location} is not on this machine, and {error}") from error
