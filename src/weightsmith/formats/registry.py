"""Telling a file's format from its content, and calling the module of that format."""

from collections.abc import Iterable
from importlib import import_module
from typing import Protocol, cast

from weightsmith.core.blob import Blob
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.formats import shards
from weightsmith.formats.distributed.rank_files import join_ranks
from weightsmith.formats.foreign import foreign_model
from weightsmith.formats.impostors import not_weights
from weightsmith.formats.model import Model
from weightsmith.formats.pieces import Piece
from weightsmith.formats.table import FORMATS, Format
from weightsmith.storage.tree import Tree

HEAD_BYTES = 512


class FormatModule(Protocol):
    def recognises(self, head: bytes, blob: Blob) -> bool:
        """Return whether the file, which starts with `head`, is of this format, even if damaged."""

    def read(self, tree: Tree, path: str) -> Model: ...

    def write(self, checkpoint: Checkpoint) -> Iterable[Piece]:
        """Return the pieces of a file. Only a `writable` format has this."""


def _module(format: Format) -> FormatModule:
    return cast(FormatModule, import_module(f"weightsmith.formats.{format.name}"))


def read_as(format: Format, tree: Tree, path: str) -> Model:
    model = _module(format).read(tree, path)
    return join_ranks(model) if model.slices else model


def write_as(format: Format, checkpoint: Checkpoint) -> Iterable[Piece]:
    return _module(format).write(checkpoint)


def format_of(blob: Blob) -> Format | None:
    head = blob.head(HEAD_BYTES)
    return next((format for format in FORMATS if _module(format).recognises(head, blob)), None)


def is_index(blob: Blob) -> bool:
    return shards.is_index(blob.head(HEAD_BYTES), blob)


def is_foreign_model(blob: Blob) -> bool:
    """Return whether a file of none of our formats is a model of a kind that we can only name."""
    return bool(foreign_model(blob.head(HEAD_BYTES), blob))


def read_model(tree: Tree, path: str) -> Model:
    """Return the model whose only file, index or graph is at `path`."""
    if is_index(tree.blob(path)):
        return shards.read_index(tree, path, _read_file)
    return _read_file(tree, path)


def _read_file(tree: Tree, path: str) -> Model:
    blob = tree.blob(path)
    format = format_of(blob)
    if format is None:
        raise not_weights(blob.head(HEAD_BYTES), blob, path)
    return read_as(format, tree, path)
