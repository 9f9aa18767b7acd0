"""Outputs that appear whole or not at all."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from weightsmith.storage.disk import DiskWriter
from weightsmith.storage.locations import Location, Place, place_of
from weightsmith.storage.uploads import StoreWriter
from weightsmith.storage.urls import Url
from weightsmith.storage.writing import Chunks, Rules, write_chunks


class Output:
    """Where a job writes. Making one refuses a bad destination, so do that before the work.

    Nothing is replaced without `force`, and nothing in `inputs` ever is. A `durable` output reaches the disk
    before it gets its name, for when people go on to delete the original.
    """

    def __init__(
        self, path: Place, force: bool = False, inputs: tuple[Place, ...] = (), durable: bool = False
    ) -> None:
        self.path = path
        self.force = force
        self.inputs = inputs
        self._writer = _writer_for(path, Rules(force, inputs), durable)
        self._writer.check()

    @property
    def location(self) -> str:
        """For reports: a URL comes without its credentials."""
        return str(self.path)

    def file(self) -> AbstractContextManager[BinaryIO]:
        """A stream that becomes the file if the block ends without an error."""
        return self._writer.file()

    def write_file(self, chunks: Chunks) -> int:
        """Write one file, and return its size."""
        with self.file() as stream:
            return write_chunks(stream, chunks)

    def write_beside(self, files: Mapping[str, Chunks]) -> int:
        """Write files by their paths from this output's folder, and return their total size.

        None gets its name until all are written, and they get them in order: put an index or a graph last.
        """
        return self._writer.write_beside(files)

    def write_folder(self, files: Mapping[str, Chunks], empty_folders: Iterable[str] = ()) -> int:
        """Write a folder of files, and return their total size.

        A new local folder appears whole. In one that is there already, other files are left as they are.
        """
        return self._writer.write_folder(files, empty_folders)

    def staging(self) -> AbstractContextManager[Path]:
        """A local scratch folder, removed afterwards. It is hidden beside an output that is local."""
        return self._writer.staging()

    def leftovers(self, folder: Place, is_stale: Callable[[str], bool]) -> list["Output"]:
        """The files of `folder` that this output makes stale. Raises if it may not replace them."""
        names = _writer_for(folder, Rules(self.force, self.inputs)).names()
        return [Output(folder / name, self.force, self.inputs) for name in names if is_stale(name)]

    def remove(self) -> None:
        self._writer.remove()


def output_at(
    location: Location | Url, force: bool, inputs: tuple[Place, ...] = (), durable: bool = False
) -> Output:
    """The output that a user names, by a path or a URL."""
    return Output(place_of(location), force, inputs, durable)


def _writer_for(place: Place, rules: Rules, durable: bool = False) -> DiskWriter | StoreWriter:
    return StoreWriter(place, rules) if isinstance(place, Url) else DiskWriter(place, rules, durable)
