"""Writing to this machine's disk, so that a file or a new folder appears whole."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from weightsmith.core.errors import OutputError
from weightsmith.storage.writing import Chunks, Rules, write_chunks


@dataclass(frozen=True)
class DiskWriter:
    path: Path
    rules: Rules
    durable: bool

    def check(self) -> None:
        self._check(self.path)

    @contextmanager
    def file(self) -> Iterator[BinaryIO]:
        with _explained(self.path), self._staged_file(self.path) as stream:
            yield stream

    def write_beside(self, files: Mapping[str, Chunks]) -> int:
        for name in files:
            self._check(self.path.parent / name, is_file=True)
        with _explained(self.path), self.staging() as staging:
            size = self._fill(staging, files)
            for name in files:
                (self.path.parent / name).parent.mkdir(parents=True, exist_ok=True)
                os.replace(staging / name, self.path.parent / name)
        return size

    def write_folder(self, files: Mapping[str, Chunks], empty_folders: Iterable[str]) -> int:
        if self.path.is_dir():
            size = DiskWriter(self.path / f".{secrets.token_hex(4)}", self.rules, self.durable).write_beside(
                files
            )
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
        folder = _hidden_name(self.path)
        with _explained(self.path):
            folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def names(self) -> list[str]:
        return [file.name for file in self.path.glob("*")]

    def remove(self) -> None:
        try:
            self.path.unlink()
        except OSError as error:
            raise OutputError(
                f"{self.path} is out of date, but cannot be removed: {error.strerror}."
            ) from None

    def _check(self, path: Path, is_file: bool = False) -> None:
        if not os.path.lexists(path):
            return
        is_input = any(_is_same(path, source) for source in self.rules.inputs if isinstance(source, Path))
        is_folder = path.is_dir()
        if not is_input and not is_folder and path.exists() and not path.is_file():
            raise OutputError(f"{path} is not a regular file. Choose another output.")
        is_empty = is_folder and not any(path.iterdir())
        self.rules.check_taken(path, is_input=is_input, is_misfit=is_folder and is_file, is_empty=is_empty)

    def _fill(self, folder: Path, files: Mapping[str, Chunks]) -> int:
        folder.mkdir(exist_ok=True)
        size = 0
        for name, chunks in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with open(folder / name, "xb") as stream:
                size += write_chunks(stream, chunks)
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


def _is_same(path: Path, other: Path) -> bool:
    try:
        return path.samefile(other)
    except OSError:
        return False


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
