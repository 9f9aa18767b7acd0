"""Outputs that appear whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeAlias

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import OutputError
from weightsmith.storage.locations import Location, local_path

Chunks: TypeAlias = Iterable[bytes | Array]  # arrays are flat uint8


@dataclass(frozen=True)
class Output:
    """Where a job writes. Making one refuses a bad destination, so do that before the work.

    Nothing is replaced without `force`, and nothing in `inputs` ever is. A `durable` output reaches the disk
    before it gets its name, for when people go on to delete the original.
    """

    path: Path
    force: bool = False
    inputs: tuple[Path, ...] = ()
    durable: bool = False

    def __post_init__(self) -> None:
        self._check(self.path)

    @property
    def location(self) -> str:
        return str(self.path)

    @contextmanager
    def file(self) -> Iterator[BinaryIO]:
        """A stream that becomes the file if the block ends without an error."""
        with _explained(self.path), self._staged_file(self.path) as stream:
            yield stream

    def write_file(self, chunks: Chunks) -> int:
        """Write one file, and return its size."""
        with self.file() as stream:
            return _write(stream, chunks)

    def write_beside(self, files: Mapping[str, Chunks]) -> int:
        """Write files by their paths from this output's folder, and return their total size.

        None gets its name until all are written, and they get them in order: put an index or a graph last.
        """
        for name in files:
            self._check(self.path.parent / name, is_file=True)
        with _explained(self.path), self.staging() as staging:
            size = self._fill(staging, files)
            for name in files:
                (self.path.parent / name).parent.mkdir(parents=True, exist_ok=True)
                os.replace(staging / name, self.path.parent / name)
        return size

    def write_folder(self, files: Mapping[str, Chunks], empty_folders: Iterable[str] = ()) -> int:
        """Write a folder of files, and return their total size.

        A new folder appears whole. In one that is there already, other files are left as they are.
        """
        if self.path.is_dir():
            inside = Output(self.path / f".{secrets.token_hex(4)}", self.force, self.inputs, self.durable)
            size = inside.write_beside(files)
        else:
            with _explained(self.path), self.staging() as staging:
                size = self._fill(staging / "new", files)
                if os.path.lexists(self.path):
                    self._check(self.path)
                    self.path.unlink()
                os.rename(staging / "new", self.path)
        with _explained(self.path):
            for name in empty_folders:
                (self.path / name).mkdir(parents=True, exist_ok=True)
        return size

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A hidden scratch folder beside the output, removed afterwards."""
        folder = _hidden_name(self.path)
        with _explained(self.path):
            folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _check(self, path: Path, is_file: bool = False) -> None:
        if not os.path.lexists(path):
            return
        for source in self.inputs:
            with suppress(OSError):
                if path.samefile(source):
                    raise OutputError(
                        f"{path} is an input, and inputs are never changed. Choose another output."
                    )
        if path.is_dir():
            if is_file:
                raise OutputError(f"{path} is a folder, and the output is a file. Give the file's name.")
            if not any(path.iterdir()):
                return
        elif path.exists() and not path.is_file():
            raise OutputError(f"{path} is not a regular file. Choose another output.")
        if not self.force:
            raise OutputError(f"{path} already exists. Choose another output, or use --force to replace it.")

    def _fill(self, folder: Path, files: Mapping[str, Chunks]) -> int:
        folder.mkdir(exist_ok=True)
        size = 0
        for name, chunks in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with open(folder / name, "xb") as stream:
                size += _write(stream, chunks)
                self._finish(stream)
        return size

    def _finish(self, stream: BinaryIO) -> None:
        stream.flush()
        if self.durable:
            os.fsync(stream.fileno())

    @contextmanager
    def _staged_file(self, path: Path) -> Iterator[BinaryIO]:
        self._check(path, is_file=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        hidden = _hidden_name(path)
        nameless = _open_nameless(path.parent)
        try:
            with open(hidden, "xb") if nameless is None else open(nameless, "wb") as stream:
                yield stream
                self._finish(stream)
                if nameless is not None:
                    # Only with a folder's descriptor does os.link use linkat, which follows the link.
                    os.link(f"/proc/self/fd/{nameless}", hidden, src_dir_fd=nameless)
            self._check(path, is_file=True)
            os.replace(hidden, path)
        finally:
            hidden.unlink(missing_ok=True)


def output_at(
    location: Location, force: bool, inputs: tuple[Path, ...] = (), durable: bool = False
) -> Output:
    return Output(local_path(location), force, inputs, durable)


def _write(stream: BinaryIO, chunks: Chunks) -> int:
    return sum(stream.write(chunk if isinstance(chunk, bytes) else chunk.data) for chunk in chunks)


def _hidden_name(path: Path) -> Path:
    return path.absolute().with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.partial")


def _open_nameless(folder: Path) -> int | None:
    """A file with no name yet, of which even kill -9 leaves nothing, where the system has such files."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space, or choose" if full else "Choose"
        raise OutputError(f"{path} cannot be written: {error.strerror}. {remedy} another place.") from error
