"""Files on this machine."""

import os
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from weightsmith.core.blob import Blob
from weightsmith.core.errors import InputError
from weightsmith.storage.tree import Tree

_CACHED_REPOS = ("models--", "datasets--", "spaces--")


def _unreadable(path: Path, error: OSError) -> InputError:
    if isinstance(error, FileNotFoundError):
        cause = "is a link to a file that is missing" if path.is_symlink() else "does not exist"
        return InputError(f"{path} {cause}.")
    return InputError(f"{path} cannot be read: {error.strerror}.")


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class _Descriptor:
    """It closes when its last reader lets go, so no thread ever reads a number that has been reused."""

    def __init__(self, path: Path) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)


class FileBlob(Blob):
    """A file that is opened for each read, so that any number of them need no descriptors and no closing.

    It is read rather than mapped: mapped pages count as resident, and a file that shrinks under a map kills
    the process.
    """

    def __init__(self, path: Path, label: str | None = None) -> None:
        try:
            status = path.stat()
        except OSError as error:
            raise _unreadable(path, error) from None
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path} is not a regular file.")
        super().__init__(label or str(path), status.st_size)
        self._path = path.absolute()
        self._identity = _identity(status)
        self.version = str(status.st_mtime_ns)
        self._kept: _Descriptor | None = None

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        if hasattr(os, "preadv"):
            with suppress(OSError):  # which the first read will report
                self._kept = _Descriptor(self._path)
        try:
            yield
        finally:
            self._kept = None

    def fill(self, offset: int, out: memoryview) -> None:
        try:
            if (kept := self._kept) and os.preadv(kept.number, [out], offset) == len(out):
                changed = _identity(os.stat(self._path)) != self._identity
            else:
                with open(self._path, "rb", buffering=0) as file:
                    file.seek(offset)
                    while out and (count := file.readinto(out)):
                        out = out[count:]
                    changed = bool(out) or _identity(os.fstat(file.fileno())) != self._identity
        except OSError as error:
            raise _unreadable(self._path, error) from None
        if changed:
            raise InputError(f"{self.label} changed while it was being read. Try again once it is written.")


class LocalTree(Tree):
    """A local folder. Links are followed, as the Hub's cache needs, but never round a loop."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.label = str(root)
        self._blobs: dict[str, Blob] = {}

    def paths(self) -> list[str]:
        return [path for path in self._listing if not path.endswith("/")]

    def empty_folders(self) -> list[str]:
        return [path[:-1] for path in self._listing if path.endswith("/")]

    def has(self, path: str) -> bool:
        return os.path.isfile(self.root / path)

    def blob(self, path: str) -> Blob:
        if path not in self._blobs:
            self._blobs[path] = FileBlob(self.root / path)
        return self._blobs[path]

    def local_path(self, path: str) -> Path:
        return self.root / path

    def leads_outside(self, path: str, folder: str) -> bool:
        home = Path(os.path.realpath(self.root / folder))
        # In the Hub's cache, CACHE/REPO/snapshots/COMMIT holds links into REPO/blobs. Those of Xet downloads
        # lead on to CACHE/blobs, which all repositories share.
        repos = [parent.parent for parent in home.parents if parent.name == "snapshots"]
        caches = [repo.parent for repo in repos if repo.name.startswith(_CACHED_REPOS)]
        blobs = [owner / "blobs" for owner in (*repos, *caches)]
        target = Path(os.path.realpath(self.root / path))
        return not any(target.is_relative_to(allowed) for allowed in (home, *blobs))

    @cached_property
    def _listing(self) -> list[str]:
        """Every file, and every empty folder with a slash at its end."""
        found = []
        pending = [("", frozenset({os.path.realpath(self.root)}))]
        while pending:
            prefix, ancestors = pending.pop()
            try:
                entries = list(os.scandir(self.root / prefix))
            except OSError as error:
                raise _unreadable(self.root / prefix, error) from None
            if prefix and not entries:
                found.append(prefix)
            for entry in entries:
                if not os.path.isdir(entry):
                    found.append(prefix + entry.name)
                elif (real := os.path.realpath(entry)) not in ancestors:
                    pending.append((f"{prefix}{entry.name}/", ancestors | {real}))
        return sorted(found)
