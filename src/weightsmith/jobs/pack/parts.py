"""A source's files as the parts that an archive stores: named tensors, and the bytes between them."""

import bisect
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from weightsmith.archive.blocks import RecordTensor
from weightsmith.archive.writer import Base, Part
from weightsmith.codecs.gridded import GridWindow
from weightsmith.codecs.guided import FollowingTensor
from weightsmith.core.blob import Blob
from weightsmith.core.joined import Window
from weightsmith.core.tensor import Tensor
from weightsmith.formats.model import Files, Storage
from weightsmith.formats.pieces import Piece, Span, whole
from weightsmith.sources.source import Source


class Key(NamedTuple):
    """A tensor in a source that may hold several checkpoints."""

    model: str  # the path of its main file
    name: str


# New values for some tensors, each laid out as its file stores it.
Changes: TypeAlias = Mapping[Key, Tensor]


def files_of(
    source: Source, paths: Sequence[str], changes: Changes, base: Base | None
) -> Iterator[tuple[str, Iterable[Part]]]:
    """Return the files at `paths`, in order and changed. The replaced values appear nowhere."""
    files: Files = {path: [whole(source.tree.blob(path))] for path in paths}
    storages: dict[Blob, Sequence[Storage]] = {}
    for model in source.models:
        storages |= {source.tree.blob(path): found for path, found in model.storages.items()}
        if own := {key.name: tensor for key, tensor in changes.items() if key.model == model.path}:
            folder, name = posixpath.split(model.path)
            rewritten = model.rewrite(own, name, exposed=True)
            files = {path: pieces for path, pieces in files.items() if path not in model.storages}
            files |= {posixpath.join(folder, path): pieces for path, pieces in rewritten.items()}
    companions = set(paths).difference(*(model.storages for model in source.models))
    names = {id(tensor): key.name for key, tensor in changes.items()}
    for path in sorted(files):
        if base and path in companions:
            yield path, base.parts_for(path, source.tree.blob(path))
        else:
            yield path, _parts(files[path], storages, names)


def _parts(
    pieces: Iterable[Piece], storages: Mapping[Blob, Sequence[Storage]], names: Mapping[int, str]
) -> Iterator[Part]:
    for piece in pieces:
        if isinstance(piece, Span):
            with piece.blob.kept_open():
                yield from _split(piece, storages.get(piece.blob, ()))
        elif isinstance(piece, Window):  # one rank's chunk of a change
            change = piece.source
            own = change.within(piece) if isinstance(change, FollowingTensor) else GridWindow.of(piece)
            yield names.get(id(change), ""), own
        else:
            yield names.get(id(piece), ""), piece


def _split(span: Span, storages: Sequence[Storage]) -> Iterator[Part]:
    """Yield the span, with each storage that lies wholly inside it as a tensor."""
    done, end = span.offset, span.offset + span.size
    for index in range(bisect.bisect_left(storages, done, key=lambda s: s.offset), len(storages)):
        storage = storages[index]
        tensor = RecordTensor(span.blob, storage.offset, storage.dtype, storage.shape, storage.record)
        if storage.offset + tensor.nbytes > end:
            break
        if tensor.size and storage.offset >= done:
            yield "", Span(span.blob, done, storage.offset - done)
            yield storage.name, tensor
            done = storage.offset + tensor.nbytes
    yield "", Span(span.blob, done, end - done)
