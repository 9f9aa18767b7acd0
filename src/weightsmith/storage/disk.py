"""Writing to this machine's disk, so that an output appears whole or not at all."""

import errno
import io
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO

from weightsmith.core.errors import OutputError
from weightsmith.storage.durability import FlowingFile, sync_file, sync_folders
from weightsmith.storage.rules import Chunks, OutputRules, taken, write_chunks

# A file or folder until it is whole: by the first 40 characters of its name.
SCRATCH_NAME = re.compile(r"\.(.{1,40})\.[0-9a-f]{8}\.partial", re.DOTALL)


@dataclass(frozen=True)
class DiskWriter:
    path: Path
    rules: OutputRules
    durable: bool

    def check(self) -> None:
        with _explained(self.path):
            self._check(self.path)

    @contextmanager
    def file(self) -> Iterator[BinaryIO]:
        path, hidden = self.path, _hidden_name(self.path)
        with _explained(path), self._in_folder(path.parent), ExitStack() as stack:
            self._check(path, is_file=True)
            stack.callback(hidden.unlink, missing_ok=True)
            nameless = _open_nameless(path.parent)
            with self._open(hidden if nameless is None else nameless) as stream:
                yield stream
                self._finish(stream)
                if nameless is not None:
                    # Only with a folder's descriptor does os.link use linkat, which follows the link.
                    os.link(f"/proc/self/fd/{nameless}", hidden, src_dir_fd=nameless)
            self._check(path, is_file=True)
            (os.replace if self.rules.force else _move_to_free_name)(hidden, path)

    def write_beside(
        self, files: Mapping[str, Chunks], empty_folders: Sequence[str], stale: Sequence[str]
    ) -> int:
        with _explained(self.path), self._in_folder(self.path.parent):
            return self._write_into(self.path.parent, files, empty_folders, stale, near=self.path)

    def write_folder(
        self, files: Mapping[str, Chunks], empty_folders: Sequence[str], stale: Sequence[str]
    ) -> int:
        with _explained(self.path), self._in_folder(self.path.parent):
            self._check(self.path)
            if self.path.is_dir():
                return self._write_into(self.path, files, empty_folders, stale, near=self.path / "new")
            with self.staging() as staging:
                size = self._fill(staging / "new", files, empty_folders)
                self._check(self.path)
                is_replaced = self.rules.force and os.path.lexists(self.path) and not self.path.is_dir()
                _exchange([self.path] if is_replaced else [], {self.path: staging / "new"}, near=self.path)
            return size

    def staging(self) -> AbstractContextManager[Path]:
        return _scratch(self.path)

    def names(self) -> list[str]:
        with _explained(self.path):
            return os.listdir(self.path) if os.path.isdir(self.path) else []

    def remove(self) -> None:
        with _explained(self.path):
            self.path.unlink()

    def _write_into(
        self,
        folder: Path,
        files: Mapping[str, Chunks],
        empty_folders: Sequence[str],
        stale: Sequence[str],
        near: Path,
    ) -> int:
        """Change some files of a folder that holds others: all of them, or none."""
        places = [folder / name for name in (*files, *stale)]
        inner = _folders_of(files, empty_folders)

        def check() -> None:
            for path in (folder / name for name in inner):
                if os.path.lexists(path) and not path.is_dir():
                    raise OutputError(f"{path} is a file, and the output has a folder there. Move it away.")
            for path in places:
                self._check(path, is_file=True)

        check()
        with _scratch(near) as staging:
            size = self._fill(staging, files, ())
            check()
            old = [path for path in reversed(places) if self.rules.force and os.path.lexists(path)]
            missing = [folder / name for name in inner if not (folder / name).is_dir()]
            _exchange(old, {folder / name: staging / name for name in files}, near, missing)
        self._sync([folder, *(folder / name for name in inner)])
        return size

    def _check(self, path: Path, is_file: bool = False) -> None:
        if not os.path.lexists(path):
            return
        is_input = any(_is_same(path, source) for source in self.rules.inputs if isinstance(source, Path))
        is_folder = path.is_dir()
        if not is_input and not is_folder and path.exists() and not path.is_file():
            raise OutputError(f"{path} is not a regular file. Choose another output.")
        is_empty = is_folder and not any(path.iterdir())
        self.rules.check_taken(path, is_input=is_input, is_misfit=is_folder and is_file, is_empty=is_empty)

    def _fill(self, folder: Path, files: Mapping[str, Chunks], empty_folders: Sequence[str]) -> int:
        folders = [folder, *(folder / name for name in _folders_of(files, empty_folders))]
        for each in folders:
            each.mkdir(exist_ok=True)
        size = 0
        for name, chunks in files.items():
            with self._open(folder / name) as stream:
                size += write_chunks(stream, chunks)
                self._finish(stream)
        self._sync(folders)
        return size

    def _open(self, file: Path | int) -> BinaryIO:
        raw = io.FileIO(file, "xb")
        return FlowingFile(raw) if self.durable else io.BufferedWriter(raw)

    def _finish(self, stream: BinaryIO) -> None:
        stream.flush()
        if self.durable:
            sync_file(stream.fileno())

    def _sync(self, folders: Iterable[Path]) -> None:
        if self.durable:
            sync_folders(folders)

    @contextmanager
    def _in_folder(self, folder: Path) -> Iterator[None]:
        """Make the folder, and afterwards see that its new names, and its own, are on the disk."""
        made = list(takewhile(lambda each: not os.path.lexists(each), (folder, *folder.parents)))
        folder.mkdir(parents=True, exist_ok=True)
        yield
        self._sync([folder, *(each.parent for each in made)])


def _folders_of(files: Iterable[str], empty_folders: Sequence[str]) -> list[Path]:
    """Return the folders that hold these files and folders, outer ones first."""
    above = {parent for name in (*files, *empty_folders) for parent in Path(name).parents[:-1]}
    return sorted({*above, *map(Path, empty_folders)})


def _exchange(
    old: Sequence[Path], new: Mapping[Path, Path], near: Path, folders: Sequence[Path] = ()
) -> None:
    """Take away the `old` files, make `folders`, and move what is staged to the `new` names, or undo it all.

    The old go first, so that even kill -9 leaves a model with parts missing, and never a mix of two.
    """
    aside = _hidden_name(near)
    aside.mkdir()
    placed: dict[Path, os.stat_result] = {}
    try:
        for number, path in enumerate(old):
            os.rename(path, aside / str(number))
        for folder in folders:
            folder.mkdir(exist_ok=True)
        for path, staged in new.items():
            placed[path] = staged.stat()
            _move_to_free_name(staged, path)
    except BaseException:
        # The disk says how far it got, since an interruption can come between a step and any record of it.
        for path, status in placed.items():
            if os.path.lexists(path) and os.path.samestat(path.lstat(), status):
                os.replace(path, aside / f"new-{secrets.token_hex(8)}")
        for folder in reversed(folders):
            with suppress(OSError):
                folder.rmdir()
        for number, path in enumerate(old):
            if os.path.lexists(aside / str(number)):
                os.replace(aside / str(number), path)
        shutil.rmtree(aside, ignore_errors=True)  # not before the old files are back
        raise
    shutil.rmtree(aside, ignore_errors=True)


def _move_to_free_name(staged: Path, path: Path) -> None:
    """Move a file unless its name is taken, by a link, which unlike a rename cannot replace one."""
    try:
        os.link(staged, path)
    except OSError:
        # The name is taken, or the disk has no links, or this is a folder, which replaces only an empty one.
        if os.path.lexists(path):
            raise taken(path) from None
        os.rename(staged, path)
    else:
        staged.unlink()


@contextmanager
def _scratch(near: Path) -> Iterator[Path]:
    folder = _hidden_name(near)
    try:
        with _explained(near):
            folder.mkdir(parents=True)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _is_same(path: Path, other: Path) -> bool:
    try:
        return path.samefile(other)
    except OSError:
        return False


def is_scratch(path: str) -> bool:
    return any(map(SCRATCH_NAME.fullmatch, path.split("/")))


def _hidden_name(path: Path) -> Path:
    return path.absolute().with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.partial")


def _open_nameless(folder: Path) -> int | None:
    """Open a file with no name yet, of which even kill -9 leaves nothing, if the system can."""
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
