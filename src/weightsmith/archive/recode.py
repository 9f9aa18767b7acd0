"""Reading an archive so that it can be coded against another base, and give the same bytes."""

from collections.abc import Iterator
from functools import cache

from weightsmith.archive.blocks import RecordTensor
from weightsmith.archive.index import Codec, CodedTensor, FileEntry, Position
from weightsmith.archive.reader import Archive
from weightsmith.archive.writer import ArchiveContents, Base, Part
from weightsmith.codecs.blocks import block_layout
from weightsmith.codecs.grid import Grid, Snapped
from weightsmith.codecs.gridded import GridTensor
from weightsmith.codecs.guided import Guided, GuidedTensor
from weightsmith.core.dtypes import Array
from weightsmith.core.tensor import Tensor
from weightsmith.formats.pieces import Span


def contents_of(archive: Archive, base: Base | None) -> ArchiveContents:
    """Return an archive's contents. Rounded tensors keep their integers, so nothing is rounded again."""
    index = archive.index

    @cache
    def tensor_at(position: Position) -> Tensor:
        entry = index.tensors[position]
        values = RecordTensor(
            archive.blob(index.files[position.file].path),
            entry.offset,
            entry.dtype,
            entry.shape,
            entry.record,
        )
        if entry.guide:
            return _KeptGuided(archive, entry, values, tensor_at(entry.guide))
        return _KeptGrid(archive, entry, values) if entry.codec is Codec.GRID else values

    def parts(number: int, file: FileEntry) -> Iterator[Part]:
        blob, done = archive.blob(file.path), 0
        if all(
            not each.name and each.codec is Codec.LOSSLESS and each.size == file.size for each in file.tensors
        ):
            yield from base.parts_for(file.path, blob) if base else [("", Span(blob, 0, blob.size))]
            return
        for entry in file.tensors:
            yield "", Span(blob, done, entry.offset - done)
            yield entry.name, tensor_at(Position(number, entry.offset))
            done = entry.offset + entry.size
        yield "", Span(blob, done, blob.size - done)

    return ArchiveContents(
        name=index.name,
        entry=index.entry,
        files=[(file.path, parts(number, file)) for number, file in enumerate(index.files)],
        empty_folders=index.empty_folders,
        is_run_top=index.is_run_top,
        lossy=index.lossy,
        base=base,
    )


class _KeptGrid(GridTensor):
    """Only whole blocks are asked for as integers, and each has its own part of the grid."""

    def __init__(self, archive: Archive, entry: CodedTensor, values: Tensor) -> None:
        super().__init__(entry.dtype, entry.shape, Grid(block_layout(entry.shape)[1]))
        self._archive, self._entry, self._values = archive, entry, values

    def snapped(self, start: int, stop: int) -> Snapped:
        held = self._archive.held(self._entry, start // block_layout(self.shape)[0])
        assert isinstance(held, Snapped)
        return held

    def read(self, start: int, stop: int) -> Array:
        return self._values.read(start, stop)


class _KeptGuided(GuidedTensor):
    def __init__(self, archive: Archive, entry: CodedTensor, values: Tensor, guide: Tensor) -> None:
        super().__init__(guide)
        self._archive, self._entry, self._values = archive, entry, values

    def guided(self, start: int, stop: int) -> Guided:
        held = self._archive.held(self._entry, start // block_layout(self.shape)[0])
        assert isinstance(held, Guided)
        return held

    def read(self, start: int, stop: int) -> Array:
        return self._values.read(start, stop)
