"""Writing an archive in one pass, with blocks coded on several threads."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from weightsmith.archive import container
from weightsmith.archive.bases import BaseTensors, Reference
from weightsmith.archive.blocks import as_real, block_ranges, codec_of, encode_range, record_of, values_of
from weightsmith.archive.identity import Hasher, hash_of
from weightsmith.archive.index import (
    SKELETON_BLOCK_BYTES,
    BaseLink,
    BaseRange,
    Codec,
    CodedTensor,
    FileEntry,
    FileIdentity,
    Index,
    Position,
)
from weightsmith.archive.reader import Archive
from weightsmith.archive.repeats import Repeats
from weightsmith.codecs import zstd
from weightsmith.codecs.blocks import coded_as, crc32c
from weightsmith.codecs.grid import Snapped
from weightsmith.codecs.guided import GuidedTensor
from weightsmith.core.blob import Blob
from weightsmith.core.dtypes import DTYPES, Array, as_bytes, bits_of
from weightsmith.core.errors import InputError
from weightsmith.core.joined import Window
from weightsmith.core.parallel import batched, ordered_map
from weightsmith.core.progress import Advance
from weightsmith.core.tensor import StoredTensor, Tensor
from weightsmith.formats.pieces import Piece, chunks_of, whole

_SMALLEST_TENSOR = 128  # bytes; a smaller one costs more in the index than coding it saves
_SMALLEST_TWIN = 1024

# A piece of a file, and its name if it is a tensor.
Part: TypeAlias = tuple[str, Piece]


@dataclass(frozen=True)
class Base:
    tensors: BaseTensors
    location: str
    identify: Callable[[str], FileIdentity]
    archive: Archive | None = None  # if it is one, and so none of its files will be edited

    def parts_for(self, path: str, blob: Blob) -> list[Part]:
        """Return the parts of a file with no tensors. If the base has the same file, it costs nothing."""
        twin = self.archive.blob(path) if self.archive and self.archive.has(path) else None
        if twin and twin.size == blob.size >= _SMALLEST_TWIN and hash_of(blob.chunks()) == twin.entry.hash:
            return [("", Twin(blob, Reference(path, twin, 0, twin.size, DTYPES["uint8"])))]
        return [("", whole(blob))]


class Twin(StoredTensor):
    """A whole file, as a nameless tensor of bytes that the base predicts exactly."""

    def __init__(self, blob: Blob, reference: Reference) -> None:
        super().__init__(blob, 0, reference.dtype, (blob.size,))
        self.reference = reference


@dataclass(frozen=True, kw_only=True)
class ArchiveContents:
    """What goes into an archive. A `GridTensor` among the parts is stored as its integers."""

    name: str
    entry: str | None
    files: Iterable[tuple[str, Iterable[Part]]]
    empty_folders: list[str] = field(default_factory=list)
    is_run_top: bool | None = None
    lossy: bool = False
    base: Base | None = None
    use_golomb: bool = False
    # Told of each block that is rounded on its way in: its start, its values, and what they will decode to.
    # Runs on any thread.
    observe: Callable[[Tensor, int, Array, Array], None] | None = None


@dataclass(frozen=True)
class Packed:
    index: Index
    size: int
    stored: Counter[tuple[str, str | None]]  # bytes by file and tensor, None being the file's skeleton
    repeats: int


def write_archive(
    contents: ArchiveContents, write: Callable[[bytes], object], threads: int | None, advance: Advance
) -> Packed:
    """Write the archive through `write`. The bytes do not depend on `threads`."""
    planner = _Planner(contents)
    records = []
    stored: Counter[tuple[str, str | None]] = Counter()
    write(header := container.header())
    for results in ordered_map(_run, batched(planner.tasks(), lambda task: task.size + 1024), threads):
        for task, content, block, record in results:
            if content is not None:
                task.file.hasher.update(content.data)
                advance(len(content))
            if block is not None:
                write(block)
                records.append(record)
                stored[task.file.path, task.tensor] += len(block)
    size = len(header) + stored.total()
    index = planner.index()
    write(footer := container.footer(index, np.array(records, container.BLOCK_RECORD), size))
    return Packed(index, size + len(footer), stored, planner.repeats)


@dataclass
class _File:
    path: str
    size: int = 0
    hasher: Hasher = field(default_factory=Hasher)
    tensors: list[CodedTensor] = field(default_factory=list)
    skeleton: list[int] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _Task:
    """Work that gives a file's next bytes, a block, or both."""

    file: _File
    tensor: str | None
    size: int
    work: Callable[[], tuple[bytes | None, Array]]  # the block if any, and the bytes
    is_next: bool = True  # False for a block of the skeleton, whose bytes have gone by already


def _run(batch: list[_Task]) -> list[tuple[_Task, Array | None, bytes | None, tuple[int, int, int] | None]]:
    results = []
    for task in batch:
        block, content = task.work()
        record = None if block is None else (len(block), crc32c(block), crc32c(content))
        results.append((task, content if task.is_next else None, block, record))
    return results


class _Planner:
    """Turns files into tasks, and builds the index as it goes. Blocks are numbered in the order of tasks."""

    def __init__(self, contents: ArchiveContents) -> None:
        self.repeats = 0
        self._contents = contents
        self._files: list[_File] = []
        self._blocks = 0
        self._seen: Repeats[CodedTensor] = Repeats()
        self._matcher = contents.base.tensors.matcher() if contents.base else None
        self._base_paths: dict[str, int] = {}
        self._positions: dict[Hashable, tuple[Position, Tensor]] = {}  # each keeps its tensor, and so its id
        self._guides: dict[int, Tensor] = {}  # by the first block of what each guides

    def tasks(self) -> Iterator[_Task]:
        for path, parts in self._contents.files:
            self._files.append(file := _File(path))
            pending = bytearray()
            for name, piece in parts:
                if (
                    isinstance(piece, Tensor)
                    and piece.nbytes >= _SMALLEST_TENSOR
                    and bits_of(piece.dtype) >= 8
                ):
                    yield from self._tensor_tasks(file, name, piece)
                    continue
                for chunk in chunks_of([piece]):
                    content = np.frombuffer(chunk, np.uint8)
                    file.size += len(content)
                    yield _Task(file, None, len(content), partial(_pass_on, content))
                    pending += content.data
                    while len(pending) >= SKELETON_BLOCK_BYTES:
                        yield self._skeleton_task(file, bytes(pending[:SKELETON_BLOCK_BYTES]))
                        del pending[:SKELETON_BLOCK_BYTES]
            if pending:
                yield self._skeleton_task(file, bytes(pending))

    def index(self) -> Index:
        """Call this once all tasks are done."""
        contents, link = self._contents, None
        if contents.base and self._base_paths:
            link = BaseLink(
                contents.base.location, [contents.base.identify(path) for path in self._base_paths]
            )
        files = [
            FileEntry(f.path, f.size, f.hasher.hexdigest(), list(map(self._completed, f.tensors)), f.skeleton)
            for f in self._files
        ]
        lossy = contents.lossy or any(t.codec is not Codec.LOSSLESS for file in files for t in file.tensors)
        return Index(
            contents.name, contents.entry, lossy, link, files, contents.empty_folders, contents.is_run_top
        )

    def _completed(self, entry: CodedTensor) -> CodedTensor:
        """Return the entry with its guide's position, which is known only once all tensors are placed."""
        if entry.codec is not Codec.GUIDED:
            return entry
        found = self._positions.get(_identity(self._guides[entry.first_block]))
        if found is None:
            raise InputError(
                f"{entry.name!r} is laid out unlike its second moment. Leave out --optimizer-bits."
            )
        return replace(entry, guide=found[0])

    def _skeleton_task(self, file: _File, data: bytes) -> _Task:
        file.skeleton.append(self._blocks)
        self._blocks += 1
        return _Task(
            file, None, len(data), lambda: (zstd.compress(data), np.frombuffer(data, np.uint8)), False
        )

    def _tensor_tasks(self, file: _File, name: str, tensor: Tensor) -> Iterator[_Task]:
        reference = self._reference(file.path, name, tensor)
        self._positions[_identity(tensor)] = Position(len(self._files) - 1, file.size), tensor
        tensor = as_real(tensor)
        entry = CodedTensor(
            name,
            file.size,
            tensor.dtype,
            tensor.shape,
            codec_of(tensor),
            self._blocks,
            None,
            record=record_of(tensor),
        )
        if reference:
            number = self._base_paths.setdefault(reference.path, len(self._base_paths))
            other = None if reference.dtype == tensor.dtype else reference.dtype
            entry = replace(entry, base=BaseRange(number, reference.offset, reference.size, other))
        if isinstance(tensor, GuidedTensor):  # which no other may repeat, or a guide could have one itself
            self._guides[entry.first_block], first = tensor.guide, entry
        else:
            first = self._seen.first(tensor, entry)
        is_repeat = first is not entry
        file.tensors.append(replace(first, name=name, offset=file.size) if is_repeat else entry)
        file.size += tensor.nbytes
        self.repeats += is_repeat
        for start, stop in block_ranges(tensor):
            self._blocks += not is_repeat
            work = partial(self._code, tensor, entry, start, stop, reference, is_repeat)
            yield _Task(file, name, (stop - start) * tensor.dtype.itemsize, work)

    def _reference(self, path: str, name: str, tensor: Tensor) -> Reference | None:
        if isinstance(tensor, Twin):
            return tensor.reference
        found = self._matcher.match(path, name, tensor) if self._matcher else None
        return found and replace(found, dtype=coded_as(found.dtype, ())[0])

    def _code(
        self,
        tensor: Tensor,
        entry: CodedTensor,
        start: int,
        stop: int,
        reference: Reference | None,
        is_repeat: bool,
    ) -> tuple[bytes | None, Array]:
        if is_repeat:
            return None, as_bytes(tensor.read(start, stop))
        block, held = encode_range(tensor, start, stop, reference, self._contents.use_golomb, entry.record)
        values = values_of(held)
        if self._contents.observe and isinstance(held, Snapped) and held.original is not None:
            self._contents.observe(tensor, start, held.original, values)
        return block, as_bytes(values)


def _pass_on(content: Array) -> tuple[None, Array]:
    return None, content


def _identity(tensor: Tensor) -> Hashable:
    """Return a key that is equal for windows of the same values, which are made anew for each use."""
    return (id(tensor.source), tensor.offsets, tensor.shape) if isinstance(tensor, Window) else id(tensor)
