"""The table of formats, and telling a file's format from its content."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import Protocol, cast

from weightsmith.core.blob import Blob
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.formats import shards
from weightsmith.formats.impostors import not_weights
from weightsmith.formats.model import Model
from weightsmith.formats.pieces import Piece
from weightsmith.storage.tree import Tree

HEAD_BYTES = 512


class Reader(Protocol):
    """What a format's module offers. One that can be written has `write(checkpoint)` too."""

    def recognises(self, head: bytes, blob: Blob) -> bool:
        """Whether the file, which starts with `head`, is meant to be of this format, even if damaged."""

    def read(self, tree: Tree, path: str) -> Model: ...


@dataclass(frozen=True)
class Format:
    name: str  # also that of its module
    suffixes: tuple[str, ...]
    writable: bool = False

    @property
    def reader(self) -> Reader:
        return cast(Reader, import_module(f"weightsmith.formats.{self.name}"))

    @property
    def write(self) -> Callable[[Checkpoint], Iterable[Piece]]:
        return cast(Callable[[Checkpoint], Iterable[Piece]], vars(self.reader)["write"])


# Tried in this order: those with no magic number come last.
FORMATS = (
    Format("safetensors", (".safetensors",), writable=True),
    Format("gguf", (".gguf",)),
    Format("npy", (".npy",)),
    Format("npz", (".npz",), writable=True),
    Format("pytorch", (".pt", ".pth", ".bin", ".ckpt"), writable=True),
    Format("cpm", (), writable=True),
    Format("onnx", (".onnx",)),
)


def format_of(blob: Blob) -> Format | None:
    head = _head(blob)
    return next((format for format in FORMATS if format.reader.recognises(head, blob)), None)


def is_index(blob: Blob) -> bool:
    return shards.is_index(_head(blob), blob)


def read_model(tree: Tree, path: str) -> Model:
    """The model whose only file, index or graph is at `path`."""
    if is_index(tree.blob(path)):
        return shards.read_index(tree, path, _read_file)
    return _read_file(tree, path)


def _read_file(tree: Tree, path: str) -> Model:
    blob = tree.blob(path)
    format = format_of(blob)
    if format is None:
        raise not_weights(_head(blob), blob, [format.name for format in FORMATS])
    return format.reader.read(tree, path)


def _head(blob: Blob) -> bytes:
    return blob.read(0, min(blob.size, HEAD_BYTES))
