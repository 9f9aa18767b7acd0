"""Files in a store, read by ranges."""

import threading
from collections import deque
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from weightsmith.core.blob import CHUNK_BYTES, Blob
from weightsmith.core.errors import InputError
from weightsmith.storage.stores import RemoteStore, Status
from weightsmith.storage.tree import Tree, is_safe_path
from weightsmith.storage.urls import Url

# A request takes about as long as this many more bytes do.
_LEAST_FETCH = 64 << 10
_MOST_AHEAD = 2 << 20
_SMALL_READ = 256 << 10
_MOST_FETCH = 4 * CHUNK_BYTES  # a large read needs no second copy of itself
_IDLE_FILES = 16
_WEB_ATTEMPTS = 3


class _Window(NamedTuple):
    owner: object
    start: int
    data: bytes

    @property
    def stop(self) -> int:
        return self.start + len(self.data)


# Shared, so that memory does not grow with the number of files.
_WINDOWS: deque[_Window] = deque(maxlen=16)


class RemoteBlob(Blob):
    """A large read is one request. Small ones share a window, which grows while they follow one another."""

    def __init__(self, store: RemoteStore, url: Url, status: Status) -> None:
        if status.size is None:
            raise InputError(f"{url} cannot be read by ranges, as its server gives no size. Download it.")
        super().__init__(str(url), status.size)
        self.version = status.version  # empty if the store gives none
        self._store = store
        self._url = url
        self._token = object()
        self._window_lock = threading.Lock()
        self._idle: deque[Any] = deque(maxlen=_IDLE_FILES)  # fsspec's files serve one thread at a time

    def fill(self, offset: int, out: memoryview) -> None:
        while out:
            read = self._windowed if len(out) < _SMALL_READ else self._fetch
            data = read(offset, min(len(out), _MOST_FETCH))
            out[: len(data)] = data
            offset, out = offset + len(data), out[len(data) :]

    def _windowed(self, offset: int, size: int) -> bytes:
        """Return the start of a range, or all of it, from a window that small reads share."""
        with self._window_lock:
            windows = [window for window in _WINDOWS.copy() if window.owner is self._token]
            window = next((w for w in windows if w.start <= offset < w.stop), None)
            if window is None:
                runs = [2 * len(w.data) for w in windows if 0 <= offset - w.stop < _LEAST_FETCH]
                length = max(size, min(max([_LEAST_FETCH, *runs]), _MOST_AHEAD))
                # Archives and zip files are read from their end backwards.
                start = max(0, min(offset, self.size - _LEAST_FETCH))
                window = _Window(self._token, start, self._fetch(start, min(length, self.size - start)))
                _WINDOWS.append(window)
        return window.data[offset - window.start : offset - window.start + size]

    def _fetch(self, offset: int, size: int) -> bytes:
        """Return a range. A large file takes thousands, and only the HTTP backend never asks twice itself."""
        for _ in range(_WEB_ATTEMPTS - 1 if self._url.is_web else 0):
            with suppress(InputError):
                return self._request(offset, size)
        return self._request(offset, size)

    def _request(self, offset: int, size: int) -> bytes:
        with self._store.explained(self._url):
            file = self._open()
            try:
                file.seek(offset)
                data: bytes = file.read(size)
            except (OSError, ValueError):
                self._check_unchanged()  # S3 refuses to go on with a file that has been replaced
                raise
            if len(data) != size:
                self._check_unchanged()
                raise ConnectionError(f"{len(data):,} bytes came of the {size:,} that were asked for")
            if self._store.pins_versions:
                self._idle.append(file)
            else:  # nothing ties the request to a version, and the file may hold a handle on the server
                file.close()
                self._check_unchanged()
            return data

    def _open(self) -> Any:
        try:
            return self._idle.pop()
        except IndexError:
            file = self._store.fs.open(self._store.key(self._url), "rb", cache_type="none")
        if self._store.pins_versions:
            self._check_unchanged(file.details)
        return file

    def _check_unchanged(self, info: dict[str, Any] | None = None) -> None:
        now = Status.of(info or self._store.fs.info(self._store.key(self._url)))
        if now.size != self.size or (self.version and now.version and now.version != self.version):
            raise InputError(f"{self.label} changed while it was being read. Try again once it is written.")


class RemoteTree(Tree):
    """A folder of a store. It is listed only if all its files are asked for."""

    def __init__(self, store: RemoteStore, root: Url) -> None:
        self.root = root
        self.label = str(root)
        self._store = store
        self._statuses: dict[str, Status | None] = {}
        self._blobs: dict[str, Blob] = {}

    def paths(self) -> list[str]:
        return [path for path in self._listing if not path.endswith("/")]

    def empty_folders(self) -> list[str]:
        following = [*self._listing[1:], ""]
        return [
            path[:-1]
            for path, after in zip(self._listing, following, strict=False)
            if path.endswith("/") and not after.startswith(path)
        ]

    def has(self, path: str) -> bool:
        return self._file(path) is not None

    def blob(self, path: str) -> Blob:
        if path not in self._blobs:
            if (status := self._file(path)) is None:
                raise InputError(f"{self.root / path} does not exist.")
            self._blobs[path] = RemoteBlob(self._store, self.root / path, status)
        return self._blobs[path]

    def admit(self, url: Url, status: Status) -> None:
        """Take a file that has been looked up, under the spelling that its signature may depend on."""
        self._statuses[url.name] = status
        self._blobs[url.name] = RemoteBlob(self._store, url, status)

    def place(self, path: str) -> Url:
        return self.root / path

    def _file(self, path: str) -> Status | None:
        if path not in self._statuses:
            self._statuses[path] = self._store.status(self.root / path)
        status = self._statuses[path]
        return None if status is None or status.is_folder else status

    @cached_property
    def _listing(self) -> list[str]:
        found = self._store.listing(self.root)
        for path in found:
            if not is_safe_path(path.removesuffix("/")):
                raise InputError(f"{self.label} holds {path!r}, which no folder could hold. Rename it.")
        self._statuses = found | self._statuses
        return sorted(found)


def open_remote(url: Url) -> tuple[RemoteTree, str | None]:
    """Return the folder that `url` names, or the folder and name of the file that it names."""
    store = RemoteStore(url)
    status = store.status(url)
    if status is None:
        raise InputError(f"{url} does not exist.")
    if status.is_folder:
        return RemoteTree(store, url), None
    tree = RemoteTree(store, url.parent)
    tree.admit(url, status)
    return tree, url.name
