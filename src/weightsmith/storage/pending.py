"""A file on its way to a store. Each kind of store has its own way to hide it until it is whole."""

import io
import secrets
from abc import abstractmethod
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from weightsmith.core.errors import OutputError
from weightsmith.storage.stores import RemoteStore
from weightsmith.storage.urls import Url

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_MOST_PARTS = 10_000  # S3's limit
_LARGEST_PART = 5 << 30
_HEADROOM = 2  # for an output that is larger than was expected
_AZURE = ("abfs", "abfss", "az")


class PendingFile(io.RawIOBase):
    """Write, `finish` and `publish`. Nothing is left of a file that is closed before that."""

    def __init__(self, store: RemoteStore, url: Url, expected_bytes: int) -> None:
        self._store = store
        self._url = url
        self._key = store.key(url)
        self._is_pending = False
        with store.explained(url):
            self._file = self._open(expected_bytes)
        self._is_pending = True

    def writable(self) -> bool:
        return True

    def write(self, data: "ReadableBuffer") -> int:
        view = memoryview(data).cast("B")
        with self._store.explained(self._url):
            self._file.write(view)
        return len(view)

    def finish(self) -> None:
        with self._store.explained(self._url):
            self._finish()

    def publish(self) -> None:
        with self._store.explained(self._url):
            self._publish()
        self._is_pending = False

    def close(self) -> None:
        super().close()
        if self._is_pending:
            self._is_pending = False
            # The first failure is the one to tell.
            with suppress(OutputError), self._store.explained(self._url):
                self._discard()

    @abstractmethod
    def _open(self, expected_bytes: int) -> Any: ...

    def _finish(self) -> None:
        self._file.close()

    @abstractmethod
    def _publish(self) -> None: ...

    def _discard(self) -> None:
        self._file.closed = True  # or collecting it would send the rest
        self._file.discard()


class _Transaction(PendingFile):
    """An object whose parts stay out of sight until they are committed."""

    def _open(self, expected_bytes: int, **options: Any) -> Any:
        file = self._store.fs.open(self._key, "wb", autocommit=False, **options)
        with suppress(ValueError):
            self._store.fs.transaction.files.remove(file)  # or fsspec would keep it for ever
        return file

    def _publish(self) -> None:
        self._file.commit()


class _Multipart(_Transaction):
    """S3 takes only so many parts, and some of its kin only parts of one size."""

    def _open(self, expected_bytes: int, **options: Any) -> Any:
        needed = min(_HEADROOM * expected_bytes // _MOST_PARTS, _LARGEST_PART)
        return super()._open(expected_bytes, block_size=max(needed, self._store.fs.default_block_size))

    def write(self, data: "ReadableBuffer") -> int:
        part = self._file.blocksize
        if self._file.tell() + memoryview(data).nbytes > _MOST_PARTS * part:
            raise OutputError(
                f"{self._url} needs more than the {_MOST_PARTS:,} parts of {part:,} bytes that S3 allows. "
                "Raise s3fs's default_block_size in fsspec's configuration."
            )
        return super().write(data)


class _BlockList(PendingFile):
    """Azure shows no block until the file is closed, whatever `autocommit` says.

    A hidden file would not do: adlfs moves one by starting a copy, and deletes it without waiting for that.
    """

    def _open(self, expected_bytes: int) -> Any:
        return self._store.fs.open(self._key, "wb")

    def _finish(self) -> None:
        self._file.blocksize = max(1, self._file.buffer.tell())  # or a short last block would stay in memory
        self._file.flush()

    def _publish(self) -> None:
        self._file.close()


class _HiddenFile(PendingFile):
    def _open(self, expected_bytes: int) -> Any:
        folder = self._url.parent
        self._hidden = self._store.key(folder / f".{self._url.name[:40]}.{secrets.token_hex(4)}.partial")
        self._store.fs.makedirs(self._store.key(folder), exist_ok=True)
        return self._store.fs.open(self._hidden, "wb")

    def _publish(self) -> None:
        self._store.fs.mv(self._hidden, self._key)

    def _discard(self) -> None:
        self._file.close()
        self._store.fs.rm_file(self._hidden)


def pending_file(store: RemoteStore, url: Url, expected_bytes: int) -> PendingFile:
    kinds = {"s3": _Multipart, "gs": _Transaction, **dict.fromkeys(_AZURE, _BlockList)}
    return kinds.get(url.store[0], _HiddenFile)(store, url, expected_bytes)
