"""Outputs that appear whole or not at all."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO

from weightsmith.core.errors import OutputError
from weightsmith.storage.disk import DiskWriter
from weightsmith.storage.locations import STDOUT, Location, Place, exists, is_folder, location_of, place_of
from weightsmith.storage.rules import ARCHIVE_SUFFIX, Chunks, Rules, write_chunks
from weightsmith.storage.stdout import StdoutWriter
from weightsmith.storage.uploads import StoreWriter
from weightsmith.storage.urls import Url
from weightsmith.storage.witness import witnessed_files, witnessed_stream


class Output:
    """Where a job writes. Making one refuses a bad destination, so do that before the work.

    Nothing is replaced without `force`, and nothing in `inputs` ever is. Only an output that `is_archive`
    replaces an archive, which others may need. It reaches the disk before it gets its name, since people go
    on to delete the original.
    """

    def __init__(
        self, path: Place, force: bool = False, inputs: tuple[Place, ...] = (), is_archive: bool = False
    ) -> None:
        self.path = path
        self.force = force
        self.inputs = inputs
        self.is_archive = is_archive
        self._writer = _writer_for(path, Rules(force, inputs), is_archive)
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
        """A stream that becomes the file if the block ends without an error.

        Stdout gets the bytes as they come, unless they are `on_trial`, and may be given up for others.
        """
        writer = self._writer
        opened = writer.held_back() if on_trial and isinstance(writer, StdoutWriter) else writer.file()
        with opened as stream, witnessed_stream(self.path, stream) as witnessed:
            yield witnessed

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
        files = witnessed_files(self.path, files)
        if isinstance(self._writer, DiskWriter):
            return self._writer.write_beside(files, empty_folders, stale)
        with self._removing(self.path.parent, stale):
            return self._writer.write_beside(files, empty_folders)

    def write_folder(
        self, files: Mapping[str, Chunks], empty_folders: Sequence[str] = (), stale: Sequence[str] = ()
    ) -> int:
        """As `write_beside`, into this output. In a folder that is there already, other files stay."""
        files = witnessed_files(self.path, files)
        if isinstance(self._writer, DiskWriter):
            return self._writer.write_folder(files, empty_folders, stale)
        with self._removing(self.path, stale):
            return self._writer.write_folder(files, empty_folders)

    def staging(self) -> AbstractContextManager[Path]:
        """A local scratch folder, removed afterwards. It is hidden beside an output that is local."""
        return self._writer.staging()

    def remove(self) -> None:
        self._writer.remove()

    @contextmanager
    def _removing(self, folder: Place, stale: Sequence[str]) -> Iterator[None]:
        """A store cannot take a removal back, so it is checked first and done last."""
        outputs = [Output(folder / name, self.force, self.inputs) for name in stale]
        yield
        for output in outputs:
            output.remove()


def names_in(folder: Place) -> list[str]:
    """What a folder that is to be written to holds, if it is there."""
    return _writer_for(folder, Rules(False, ())).names()


def output_at(
    location: Location | Url, force: bool, inputs: tuple[Place, ...] = (), is_archive: bool = False
) -> Output:
    """The output that a user names, by a path or a URL."""
    return Output(place_of(location), force, inputs, is_archive)


def _writer_for(place: Place, rules: Rules, durable: bool = False) -> DiskWriter | StoreWriter | StdoutWriter:
    if place is STDOUT:
        return StdoutWriter()
    return StoreWriter(place, rules) if isinstance(place, Url) else DiskWriter(place, rules, durable)
