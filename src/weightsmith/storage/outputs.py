"""Outputs that appear whole or not at all."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeAlias, cast

import xxhash

from weightsmith.core.errors import OutputError
from weightsmith.storage.disk import DiskWriter
from weightsmith.storage.locations import STDOUT, Location, Place, exists, is_folder, location_of, place_of
from weightsmith.storage.rules import ARCHIVE_SUFFIX, Chunks, OutputRules, write_chunks
from weightsmith.storage.stdout import StdoutWriter
from weightsmith.storage.uploads import StoreWriter
from weightsmith.storage.urls import Url

Hashes: TypeAlias = dict[str, str]  # the XXH3-128 of each file, by its path in the output's folder


@dataclass(frozen=True)
class Watched(os.PathLike[str]):
    """A destination, and who is to be told what was written there, just before that gets its name.

    A record made then outlasts any interruption, so a later run can tell its own files from other people's.
    """

    location: str
    on_written: Callable[[Hashes], None]

    def __fspath__(self) -> str:
        return self.location


class Output:
    """Where a job writes. Making one refuses a bad destination, so do that before the work.

    Nothing is replaced without `force`, and nothing in `inputs` ever is. Only an output that `is_archive`
    replaces an archive, which others may need. It reaches the disk before it gets its name, since people go
    on to delete the original. `dst` is what the job was given, which may be `Watched`.
    """

    def __init__(
        self,
        path: Place,
        force: bool = False,
        inputs: tuple[Place, ...] = (),
        is_archive: bool = False,
        dst: object = None,
    ) -> None:
        self.path = path
        self.force = force
        self.inputs = inputs
        self.is_archive = is_archive
        self._on_written = dst.on_written if isinstance(dst, Watched) else None
        self._writer = _writer_for(path, OutputRules(force, inputs), is_archive)
        self._writer.check()
        is_named = path.suffix.lower() == ARCHIVE_SUFFIX
        if force and is_named and not is_archive and exists(location_of(path)) and not is_folder(path):
            raise OutputError(f"{path} is an archive, and the output is not. Choose another name.")

    @property
    def location(self) -> str:
        """For reports: a URL comes without its credentials."""
        return str(self.path)

    def expect(self, size: int) -> None:
        """Say roughly how many bytes are to come. A bucket takes only so many parts, and must size them."""
        if isinstance(self._writer, StoreWriter):
            self._writer.expected_bytes = size

    @contextmanager
    def file(self, *, on_trial: bool = False) -> Iterator[BinaryIO]:
        """Yield a stream that becomes the file if the block ends without an error.

        Stdout gets the bytes as they come, unless they are `on_trial`, and may be given up for others.
        """
        writer = self._writer
        opened = writer.held_back() if on_trial and isinstance(writer, StdoutWriter) else writer.file()
        with opened as stream:
            hashed = _HashedStream(stream)
            yield cast(BinaryIO, hashed) if self._on_written else stream
            if self._on_written:
                self._on_written({self.path.name: hashed.hasher.hexdigest()})

    def write_file(self, chunks: Chunks) -> int:
        """Write one file, and return its size."""
        with self.file() as stream:
            return write_chunks(stream, chunks)

    def write_beside(
        self, files: Mapping[str, Chunks], stale: Sequence[str] = (), empty_folders: Sequence[str] = ()
    ) -> int:
        """Write files by their paths from this output's folder, and return their total size.

        None gets its name until all are written, and they get them in order: put an index or a graph last.
        The `stale` files go as they come, under the same rules as files that are replaced.
        """
        if list(files) == [self.path.name] and not stale and not empty_folders:
            return self.write_file(*files.values())
        files = self._hashed(files)
        if isinstance(self._writer, DiskWriter):
            return self._writer.write_beside(files, empty_folders, stale)
        with self._removing(self.path.parent, stale):
            return self._writer.write_beside(files, empty_folders)

    def write_folder(
        self, files: Mapping[str, Chunks], empty_folders: Sequence[str] = (), stale: Sequence[str] = ()
    ) -> int:
        """Write files into this output as `write_beside` does. Others that are in the folder stay."""
        files = self._hashed(files)
        if isinstance(self._writer, DiskWriter):
            return self._writer.write_folder(files, empty_folders, stale)
        with self._removing(self.path, stale):
            return self._writer.write_folder(files, empty_folders)

    def staging(self) -> AbstractContextManager[Path]:
        """Yield a local scratch folder, removed afterwards. It is hidden beside an output that is local."""
        return self._writer.staging()

    def remove(self) -> None:
        self._writer.remove()

    def _hashed(self, files: Mapping[str, Chunks]) -> Mapping[str, Chunks]:
        """Return the files, such that `on_written` is called as the last of them ends."""
        hashes: Hashes = {}

        def hashed(name: str, on_written: Callable[[Hashes], None]) -> Chunks:
            hasher = xxhash.xxh3_128()
            for chunk in files[name]:
                hasher.update(chunk if isinstance(chunk, bytes) else chunk.data)
                yield chunk
            hashes[name] = hasher.hexdigest()
            if len(hashes) == len(files):
                on_written(hashes)

        return {name: hashed(name, self._on_written) for name in files} if self._on_written else files

    @contextmanager
    def _removing(self, folder: Place, stale: Sequence[str]) -> Iterator[None]:
        """Remove files after the block. A store cannot take a removal back, so it is checked first."""
        outputs = [Output(folder / name, self.force, self.inputs) for name in stale]
        yield
        for output in outputs:
            output.remove()


class _HashedStream:
    def __init__(self, stream: BinaryIO) -> None:
        self.hasher = xxhash.xxh3_128()
        self._stream = stream

    def write(self, data: bytes) -> int:
        self.hasher.update(data)
        return self._stream.write(data)


def names_in(folder: Place) -> list[str]:
    """Return what a folder that is to be written to holds, if it is there."""
    return _writer_for(folder, OutputRules(False, ())).names()


def output_at(
    location: Location | Url, force: bool, inputs: tuple[Place, ...] = (), is_archive: bool = False
) -> Output:
    """Return the output that a user names, by a path or a URL."""
    return Output(place_of(location), force, inputs, is_archive, location)


def _writer_for(
    place: Place, rules: OutputRules, durable: bool = False
) -> DiskWriter | StoreWriter | StdoutWriter:
    if place is STDOUT:
        return StdoutWriter()
    return StoreWriter(place, rules) if isinstance(place, Url) else DiskWriter(place, rules, durable)
