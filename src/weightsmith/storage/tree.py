"""A folder of files, wherever it lies."""

import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path

from weightsmith.core.blob import Blob
from weightsmith.core.errors import InputError
from weightsmith.storage.urls import Url


class Tree(ABC):
    """Read-only files under relative POSIX paths. `label` names the folder in messages."""

    label: str

    @abstractmethod
    def paths(self) -> list[str]:
        """Return every file, at any depth, sorted."""

    @abstractmethod
    def has(self, path: str) -> bool: ...

    @abstractmethod
    def blob(self, path: str) -> Blob: ...

    def empty_folders(self) -> list[str]:
        return []

    def local_path(self, path: str) -> Path | None:
        """Return where the file lies on this machine, if it does."""
        return None

    def place(self, path: str) -> Path | Url | None:
        """Return where an output would have to go to replace the file, if one could."""
        return self.local_path(path)

    def leads_outside(self, path: str, folder: str) -> bool:
        """Return whether links take `path` out of `folder`."""
        return False

    def sibling(self, referrer: str, name: str) -> str:
        """Return the path of a file that the file `referrer` names. It must exist, in that file's folder."""
        folder = posixpath.dirname(referrer)
        label = self.blob(referrer).label
        relative = posixpath.normpath(name.replace("\\", "/"))
        path = posixpath.join(folder, relative)
        if not is_safe_path(relative) or self.leads_outside(path, folder):
            raise InputError(
                f"{label} refers to {name!r}, which is outside its folder. A model's files must lie with it."
            )
        if not self.has(path):
            raise InputError(f"{label} needs the file {name!r}, which is missing. Put it in the same folder.")
        return path


def is_safe_path(path: str) -> bool:
    """Return whether `path` is relative and stays below the folder that it is joined to, on this system."""
    try:
        os.fsencode(path)
    except UnicodeError:
        return False
    parts = path.split("/")
    return "\0" not in path and all(part not in ("", ".", "..") and Path(part).name == part for part in parts)


class TreeWithout(Tree):
    """Another tree, less some of its files and folders."""

    def __init__(self, whole: Tree, without: Iterable[str]) -> None:
        self.label, self._whole = whole.label, whole
        self._prefixes = tuple(posixpath.join(path, "") for path in without)

    def paths(self) -> list[str]:
        return list(filter(self._keeps, self._whole.paths()))

    def has(self, path: str) -> bool:
        return self._keeps(path) and self._whole.has(path)

    def blob(self, path: str) -> Blob:
        return self._whole.blob(path)

    def empty_folders(self) -> list[str]:
        return list(filter(self._keeps, self._whole.empty_folders()))

    def local_path(self, path: str) -> Path | None:
        return self._whole.local_path(path)

    def place(self, path: str) -> Path | Url | None:
        return self._whole.place(path)

    def leads_outside(self, path: str, folder: str) -> bool:
        return self._whole.leads_outside(path, folder)

    def _keeps(self, path: str) -> bool:
        return not f"{path}/".startswith(self._prefixes)


class OverlayTree(Tree):
    """Blobs by path, over any files of another tree. A path that has None is hidden."""

    def __init__(self, label: str, blobs: Mapping[str, Blob | None], under: Tree | None = None) -> None:
        self.label, self._blobs, self._under = label, blobs, under

    def paths(self) -> list[str]:
        every = {*self._blobs, *(self._under.paths() if self._under else ())}
        return sorted(path for path in every if self._blobs.get(path, path) is not None)

    def has(self, path: str) -> bool:
        if path in self._blobs or self._under is None:
            return self._blobs.get(path) is not None
        return self._under.has(path)

    def blob(self, path: str) -> Blob:
        if (blob := self._blobs.get(path)) is not None:
            return blob
        if path in self._blobs or self._under is None:
            raise InputError(f"{self.label} has no file {path!r}.")
        return self._under.blob(path)

    def local_path(self, path: str) -> Path | None:
        return self._under.local_path(path) if self._under and path not in self._blobs else None

    def leads_outside(self, path: str, folder: str) -> bool:
        return bool(self._under and path not in self._blobs and self._under.leads_outside(path, folder))


def folders_above(path: str) -> list[str]:
    """Return the folders that hold a relative path, from the empty one inwards."""
    parts = path.split("/")
    return ["/".join(parts[:depth]) for depth in range(len(parts))]
