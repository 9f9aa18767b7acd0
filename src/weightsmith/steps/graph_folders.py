"""Writing a folder of ONNX graphs, with the files that Optimum and transformers.js need to run them."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from weightsmith.core.blob import Blob, BytesBlob
from weightsmith.formats.configs import CONFIG, TOKENIZER_CONFIG, ModelFiles, encode_config
from weightsmith.formats.model import Model
from weightsmith.formats.table import ONNX
from weightsmith.sources.generators import DATA_IN_FOLDER, DATA_OF_FILE, DECODER, ENCODER, GRAPH, MARK, Pair
from weightsmith.sources.pretrained import Pretrained
from weightsmith.sources.source import Source
from weightsmith.steps.results import write_result
from weightsmith.storage.locations import (
    STDOUT,
    Location,
    destination_of,
    ends_in_slash,
    is_folder,
    lacks_suffix,
)
from weightsmith.storage.outputs import Output, names_in
from weightsmith.storage.tree import OverlayTree

if TYPE_CHECKING:
    import onnx

_JS_CONFIG, _EXTERNAL_DATA = "transformers.js_config", "use_external_data_format"


def names_folder(dst: Location) -> bool:
    path = destination_of(dst)
    return path is not STDOUT and (ends_in_slash(dst) or lacks_suffix(path) or is_folder(path))


def goes_in_folder(source: Source, model: Model, dst: Location | None) -> bool:
    """Say whether a rebuilt graph gets a folder. An export's folder gives another, unless a file is named."""
    is_export = source.entry is None and model.path == GRAPH and MARK in model.checkpoint.metadata
    is_from_folder = is_export or isinstance(model, Pair)
    if dst is None:
        return is_from_folder
    if ends_in_slash(dst):
        return True
    return (
        is_from_folder and (path := destination_of(dst)) is not STDOUT and path.suffix.lower() != ONNX.suffix
    )


def write_graph_folder(output: Output, companions: Mapping[str, Blob], graphs: Mapping[str, Blob]) -> int:
    """Write the files of the `graphs` with their `companions`, and return the bytes written."""
    files, blobs = ModelFiles(OverlayTree(output.location, companions)), dict(companions)
    renewed = {CONFIG: _config(files, graphs), TOKENIZER_CONFIG: _tokenizer_config(files)}
    for name, fields in renewed.items():
        if files.has(name) and fields != files.fields(name):
            blobs[name] = BytesBlob(name, encode_config(fields))
    blobs |= graphs
    contents = {name: blob.chunks() for name, blob in blobs.items()}
    size = sum(blob.size for blob in blobs.values())
    return write_result(output, contents, size=size, as_folder=True, also_stale=_stale(output, graphs))


def save_in_folder(
    graphs: Mapping[str, "onnx.ModelProto"], original: Pretrained, output: Output, *, allow_custom: bool
) -> int:
    """Write rebuilt graphs by name, as `save_graph` does, into a folder with the `original`'s companions."""
    from weightsmith.onnx.graph.files import staged

    original.note_left()
    with staged(graphs, output, as_folder=True, allow_custom=allow_custom) as files:
        return write_graph_folder(output, original.companion_blobs(), files)


def _config(files: ModelFiles, graphs: Collection[str]) -> dict[str, Any]:
    """Return the config, naming the graphs that have a data file. transformers.js fetches no other's."""
    config = files.fields(CONFIG)
    settings = config.pop(_JS_CONFIG, None) or {}
    settings.pop(_EXTERNAL_DATA, None)
    if external := {name: 1 for name in graphs if name + DATA_IN_FOLDER in graphs}:
        settings[_EXTERNAL_DATA] = external
    return config | {_JS_CONFIG: settings} if settings else config


def _tokenizer_config(files: ModelFiles) -> dict[str, Any]:
    """Return the settings with the chat templates, which transformers.js seeks nowhere else."""
    settings, template = files.tokenizer_settings(), files.chat_template()
    if not template:
        return files.fields(TOKENIZER_CONFIG)
    is_one = isinstance(template, list) and [each["name"] for each in template] == ["default"]
    return settings | {"chat_template": template[0]["template"] if is_one else template}


def _stale(output: Output, graphs: Collection[str]) -> list[str]:
    """Return an earlier export's graphs and data, which a client might take for the new ones."""
    rivals = (ENCODER, DECODER) if GRAPH in graphs else () if {ENCODER, DECODER} - set(graphs) else (GRAPH,)
    names = {name + end for name in (*graphs, *rivals) for end in ("", DATA_IN_FOLDER, DATA_OF_FILE)}
    return sorted(names.intersection(names_in(output.path)).difference(graphs))
