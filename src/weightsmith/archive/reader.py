"""An archive as a folder of seekable files, which decode only the blocks that a read touches."""

import bisect
import posixpath
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache

import numpy as np

from weightsmith.archive.bases import Reference
from weightsmith.archive.blocks import Held, decode_range, values_of
from weightsmith.archive.container import damaged, read_contents
from weightsmith.archive.identity import Hasher
from weightsmith.archive.index import SKELETON_BLOCK_BYTES, BaseLink, CodedTensor, FileEntry
from weightsmith.archive.stretches import Stretches
from weightsmith.codecs import zstd
from weightsmith.codecs.blocks import CorruptError, crc32c, decode_checked
from weightsmith.core.blob import Blob
from weightsmith.core.dtypes import Array, as_bytes
from weightsmith.core.errors import InputError
from weightsmith.core.parallel import BATCH_BYTES, ordered_map
from weightsmith.storage.tree import Tree


class Archive(Tree):
    """`find_base` gives the files of the link, in its order. It is not called until a block needs them."""

    def __init__(self, file: Blob, find_base: Callable[[BaseLink], Sequence[tuple[str, Blob]]]) -> None:
        contents = read_contents(file)
        self.label = file.label
        self.file = file
        self.index = contents.index
        self._blocks = contents.blocks
        self._offsets = contents.offsets
        self._find_base = find_base
        self._base: Sequence[tuple[str, Blob]] | None = None
        self._base_lock = threading.Lock()
        self._members = {entry.path: Member(self, entry) for entry in self.index.files}
        # Readers take ranges that cut across blocks, so the last few are kept.
        self._recent_skeleton = lru_cache(maxsize=2)(self._skeleton_block)
        self._recent_tensor = lru_cache(maxsize=4)(self._tensor_block)

    def paths(self) -> list[str]:
        return sorted(self._members)

    def has(self, path: str) -> bool:
        return path in self._members

    def blob(self, path: str) -> "Member":
        return self._members[path]

    def empty_folders(self) -> list[str]:
        return self.index.empty_folders

    def base_files(self) -> Sequence[tuple[str, Blob]]:
        with self._base_lock:
            if self._base is None:
                self._base = self._find_base(self.index.base) if self.index.base else ()
            return self._base

    def skeleton_bytes(self, entry: FileEntry, size: int, start: int, stop: int) -> Array:
        """Return bytes from `start` of a skeleton of `size`, up to `stop` or the end of their block."""
        number, skipped = divmod(start, SKELETON_BLOCK_BYTES)
        block_size = min(SKELETON_BLOCK_BYTES, size - start + skipped)
        return self._recent_skeleton(entry.skeleton[number], block_size)[skipped : skipped + stop - start]

    def tensor_bytes(self, entry: CodedTensor, start: int, stop: int, room: Array) -> Array:
        """Return bytes from `start` of a tensor: up to `stop`, or to the end of their block.

        A whole block may be decoded into the start of `room`.
        """
        number, skipped = divmod(start, entry.block_size)
        if not skipped and stop >= min(start + entry.block_size, entry.size):
            return self._tensor_block(entry, number, room)
        return self._recent_tensor(entry, number)[skipped : skipped + stop - start]

    def fill_stretch(self, first: int, shapes: Array, room: Array) -> list[int]:
        """Decode consecutive blocks into the start of `room`.

        Returns where in it those start that are left for `tensor_bytes`: a zstd frame, or a damaged block.
        """
        start, stop = self._offsets[first], self._offsets[first + len(shapes)]
        records = self._blocks[first : first + len(shapes)].view(np.uint32)
        return decode_checked(self.file.array(int(start), int(stop - start)), records, shapes, room)

    def held(self, entry: CodedTensor, number: int) -> Held:
        """Return one of a tensor's blocks, as its codec holds it."""
        return self._decoded(entry, number)[0]

    def check_blocks(self) -> None:
        """Raise if any block's bytes have changed. It decodes nothing, and so needs no base."""
        try:
            for block in range(len(self._blocks)):
                self._stored(block)
        except CorruptError as error:
            raise damaged(self.label, f"in one of its blocks, {error}") from None

    def _skeleton_block(self, block: int, size: int) -> Array:
        try:
            content = np.frombuffer(zstd.decompress(self._stored(block), size), np.uint8)
            return self._checked(block, content)
        except CorruptError as error:
            raise damaged(self.label, f"outside its tensors, {error}") from None

    def _tensor_block(self, entry: CodedTensor, number: int, room: Array | None = None) -> Array:
        return self._decoded(entry, number, room)[1]

    def _decoded(self, entry: CodedTensor, number: int, room: Array | None = None) -> tuple[Held, Array]:
        """Return a block as its codec holds it, and as the bytes that it stands for."""
        block, step = entry.first_block + number, entry.block_size // entry.dtype.itemsize
        start = number * step
        stop = min(start + step, entry.size // entry.dtype.itemsize)
        base = guide = None
        if entry.guide:
            guide = self._recent_tensor(self.index.tensors[entry.guide], number).view(entry.dtype)
        try:
            data = self._stored(block)
            if span := entry.base:
                dtype = entry.dtype if span.dtype is None else span.dtype
                base = Reference(*self.base_files()[span.file], span.offset, span.size, dtype)
            held = decode_range(data, entry, start, stop, base, guide, room)
            return held, self._checked(block, as_bytes(values_of(held)))
        except CorruptError as error:
            if base:  # the stored bytes were sound
                raise InputError(
                    f"{base.blob.label} is not the base that {self.label} was packed against: "
                    f"{entry.name!r} does not decode with it. Give the right one with --base."
                ) from None
            raise damaged(self.label, f"in {entry.name!r}, {error}") from None

    def _stored(self, block: int) -> Array:
        record = self._blocks[block]
        data = self.file.array(int(self._offsets[block]), int(record["size"]))
        if crc32c(data) != record["stored_crc"]:
            raise CorruptError("the bytes do not match their checksum")
        return data

    def _checked(self, block: int, content: Array) -> Array:
        if crc32c(content) != self._blocks[block]["content_crc"]:
            raise CorruptError("the values do not match their checksum")
        return content


class Member(Blob):
    """One of an archive's files."""

    def __init__(self, archive: Archive, entry: FileEntry) -> None:
        is_whole = archive.index.entry == entry.path
        super().__init__(archive.label if is_whole else posixpath.join(archive.label, entry.path), entry.size)
        self.archive = archive
        self.entry = entry

    def fill(self, offset: int, out: memoryview) -> None:
        target = np.asarray(out)
        while len(target):
            if stretch := self._stretches.within(offset, offset + len(target)):
                first, shapes, done = stretch
                for left in self.archive.fill_stretch(first, shapes, target):
                    self._fill_one(offset + left, target[left:])
            else:
                done = self._fill_one(offset, target)
            offset, target = offset + done, target[done:]

    def cuts(self, offset: int, size: int) -> Iterable[int]:
        first, last = bisect.bisect_right(self._ends, offset), bisect.bisect_left(self._ends, offset + size)
        return [offset, *self._ends[first:last]] if size else []

    def checked_chunks(self, threads: int | None) -> Iterator[Array]:
        """Yield the whole file, decoded on several threads, and raise at the end if its hash is wrong."""
        hasher = Hasher()
        with self.archive.file.kept_open():
            for chunk in ordered_map(lambda batch: self.array(*batch), self._batches(), threads):
                hasher.update(chunk.data)
                yield chunk
        if hasher.hexdigest() != self.entry.hash:
            raise damaged(self.archive.label, f"{self.entry.path!r} does not match its recorded hash")

    @cached_property
    def _layout(self) -> tuple[list[int], list[int]]:
        """Where each tensor starts, and how many bytes the tensors before it have. Both end with the file."""
        before = [0]
        for tensor in self.entry.tensors:
            before.append(before[-1] + tensor.size)
        return [*(tensor.offset for tensor in self.entry.tensors), self.size], before

    @cached_property
    def _ends(self) -> list[int]:
        return sorted(set(self._block_ends()))

    @cached_property
    def _stretches(self) -> Stretches:
        return Stretches(self.entry.tensors)

    def _fill_one(self, offset: int, target: Array) -> int:
        """Fill the target's start, as far as one block reaches. Returns how far."""
        run = self._run_at(offset, offset + len(target), target)
        if not np.may_share_memory(run, target):
            target[: len(run)] = run
        return len(run)

    def _run_at(self, start: int, stop: int, room: Array) -> Array:
        """Return bytes from `start` that lie in one block, up to `stop` at most."""
        starts, before = self._layout
        following = bisect.bisect_right(starts, start)
        if following and start < (tensor := self.entry.tensors[following - 1]).offset + tensor.size:
            return self.archive.tensor_bytes(tensor, start - tensor.offset, stop - tensor.offset, room)
        shift, stop = before[following], min(stop, starts[following])
        return self.archive.skeleton_bytes(self.entry, self.size - before[-1], start - shift, stop - shift)

    def _batches(self) -> Iterator[tuple[int, int]]:
        """Yield offsets and sizes that cover the file and end where blocks do."""
        start = 0
        for end in self._ends:
            if end - start >= BATCH_BYTES or end == self.size > start:
                yield start, end - start
                start = end

    def _block_ends(self) -> Iterator[int]:
        starts, before = self._layout
        position = 0
        for number, start in enumerate(starts):
            to_boundary = SKELETON_BLOCK_BYTES - (position - before[number]) % SKELETON_BLOCK_BYTES
            yield from range(position + to_boundary, start, SKELETON_BLOCK_BYTES)
            yield start
            if number < len(self.entry.tensors):
                tensor = self.entry.tensors[number]
                position = start + tensor.size
                yield from range(start + tensor.block_size, position, tensor.block_size)
                yield position
