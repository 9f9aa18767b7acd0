"""Whole graphs to and from their files."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]

from weightsmith.core.blob import Blob
from weightsmith.core.errors import InputError, OutputError
from weightsmith.core.progress import counted, progress
from weightsmith.formats.model import Model
from weightsmith.formats.onnx.constants import bytes_for
from weightsmith.onnx.graph.loader import RUNTIME_ERRORS, cause_of, start_runtime
from weightsmith.onnx.graph.nodes import copy_of, dtype_of, stored_tensors
from weightsmith.sources.generators import DATA_IN_FOLDER, DATA_OF_FILE, MARK
from weightsmith.storage.local import FileBlob
from weightsmith.storage.outputs import Output

# A protobuf ends at 2 GiB, and the nodes need room too.
MOST_INLINE_BYTES = 2_000_000_000
# Tensors up to this many elements may be shapes or axes, whose values shape inference reads from the graph.
SMALL_TENSOR = 1024
# onnxruntime maps external data that is aligned to Windows' allocation size, which covers any page size.
_ALIGNMENT = 1 << 16

_UNKNOWN_OPERATOR = re.compile(r"is not a registered function/op|No Op registered for (\S+)")


def load_graph(model: Model, *, weights: bool = True) -> onnx.ModelProto:
    """Read the model into memory. Without `weights`, its large external tensors are not read."""
    model.require_graph("This")
    blob = model.tree.blob(model.path)
    proto = onnx.ModelProto()
    try:
        proto.ParseFromString(blob.read_bytes())
    except DecodeError:
        raise InputError(f"{model.label} is not a valid ONNX model. Copy or export it again.") from None
    for tensor in stored_tensors(proto):
        if tensor.data_location == tensor.EXTERNAL and (weights or math.prod(tensor.dims) <= SMALL_TENSOR):
            _load_external(model, tensor)
    return proto


def save_graph(proto: onnx.ModelProto, output: Output, *, allow_custom: bool = True) -> int:
    """Write the model as it is, and return the bytes written. Past 2 GB, weights go to `NAME.data`.

    Nothing is written unless onnxruntime loads it, or with `allow_custom`, lacks only a custom operator.
    """
    with (
        staged({output.path.name: proto}, output, as_folder=False, allow_custom=allow_custom) as files,
        progress("Writing", sum(blob.size for blob in files.values())) as advance,
    ):
        return output.write_beside({name: counted(blob.chunks(), advance) for name, blob in files.items()})


@contextmanager
def staged(
    graphs: Mapping[str, onnx.ModelProto], output: Output, *, as_folder: bool, allow_custom: bool
) -> Iterator[dict[str, Blob]]:
    """Write the graphs to a scratch folder, check them as `save_graph` does, and yield the files by name."""
    with output.staging() as folder:
        files = write_graphs(graphs, folder, as_folder=as_folder)
        for name in graphs:
            try:
                start_runtime(folder / name, threads=1)
            except RUNTIME_ERRORS as error:
                if not (allow_custom and _names_custom_operator(str(error))):
                    raise OutputError(
                        f"{output.path} was not written, because onnxruntime cannot load it: "
                        f"{cause_of(error)} Check that the original loads."
                    ) from None
        yield files


def write_graphs(graphs: Mapping[str, onnx.ModelProto], folder: Path, *, as_folder: bool) -> dict[str, Blob]:
    """Write each graph as `write_graph` does, and return all their files by name."""
    paths = []
    for name, proto in graphs.items():
        if as_folder and all(each.key != MARK for each in proto.metadata_props):
            proto.metadata_props.add(key=MARK, value="1")
        paths += write_graph(proto, folder / name, DATA_IN_FOLDER if as_folder else DATA_OF_FILE)
    return {path.name: FileBlob(path) for path in paths}


def write_graph(proto: onnx.ModelProto, path: Path, data_suffix: str = DATA_OF_FILE) -> list[Path]:
    """Write the model into a scratch folder, unchecked. Returns its files, the graph last."""
    size = sum(len(tensor.raw_data) or tensor.ByteSize() for tensor in stored_tensors(proto))
    if size <= MOST_INLINE_BYTES:
        path.write_bytes(proto.SerializeToString())
        return [path]
    graph = copy_of(proto)
    data_path = path.with_name(path.name + data_suffix)
    with open(data_path, "wb") as stream:
        for tensor in stored_tensors(graph):
            if math.prod(tensor.dims) > SMALL_TENSOR and (data := tensor.raw_data):
                if len(data) >= 16 * _ALIGNMENT:  # so that padding adds a sixteenth at the very most
                    stream.write(bytes(-stream.tell() % _ALIGNMENT))
                onnx.external_data_helper.set_external_data(tensor, data_path.name, stream.tell(), len(data))
                tensor.ClearField("raw_data")
                stream.write(data)
    path.write_bytes(graph.SerializeToString())
    return [data_path, path]


def _load_external(model: Model, tensor: onnx.TensorProto) -> None:
    place = {entry.key: entry.value for entry in tensor.external_data}
    blob = model.tree.blob(model.tree.sibling(model.path, place.get("location", "")))
    try:
        offset = int(place.get("offset", 0))
        length = int(place.get("length", 0)) or bytes_for(dtype_of(tensor), tensor.dims)
    except (ValueError, KeyError):
        raise InputError(
            f"{model.label}: the external data of {tensor.name!r} is described wrongly. Export it again."
        ) from None
    tensor.raw_data = blob.read(offset, length)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _names_custom_operator(message: str) -> bool:
    """Return whether the error only says that onnxruntime lacks an operator from outside the standard."""
    found = _UNKNOWN_OPERATOR.search(message)
    return found is not None and not (found[1] and onnx.defs.has(found[1]))
