"""Writing to a store, so that a file appears whole or not at all."""

import io
import secrets
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from weightsmith.core.errors import OutputError, UsageError
from weightsmith.storage.stores import Store
from weightsmith.storage.urls import Url
from weightsmith.storage.writing import Chunks, Rules, write_chunks

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_READ_ONLY = ("hf", "http", "https")
# These name other files, so whoever finds one must find those too.
_LAST = (".index.json", ".onnx")


class StoreWriter:
    def __init__(self, url: Url, rules: Rules) -> None:
        if url.scheme in _READ_ONLY:
            raise UsageError(f"{url} can only be read. Write to a bucket or a local file, then upload it.")
        self._url = url
        self._rules = rules
        self._store = Store(url, OutputError)

    def check(self) -> None:
        self._check(self._url)

    @contextmanager
    def file(self) -> Iterator[BinaryIO]:
        self._check(self._url, is_file=True)
        with _Upload(self._store, self._url) as upload:
            yield cast(BinaryIO, upload)
            upload.finish()
            self._check(self._url, is_file=True)
            upload.publish()

    def write_beside(self, files: Mapping[str, Chunks]) -> int:
        return self._write_all(self._url.parent, files)

    def write_folder(self, files: Mapping[str, Chunks], empty_folders: Iterable[str]) -> int:
        status = self._store.status(self._url)
        if status and not status.is_folder:
            raise OutputError(f"{self._url} is a file, and the output is a folder. Choose another output.")
        size = self._write_all(self._url, dict(sorted(files.items(), key=lambda f: f[0].endswith(_LAST))))
        for name in empty_folders:
            key = self._store.key(self._url / name)
            with self._store.explained(self._url / name):
                if self._store.has_objects:
                    self._store.fs.pipe_file(f"{key}/", b"")
                else:
                    self._store.fs.makedirs(key, exist_ok=True)
        return size

    @contextmanager
    def staging(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="weightsmith-") as folder:
            yield Path(folder)

    def names(self) -> list[str]:
        return list(self._store.listing(self._url, depth=1))

    def remove(self) -> None:
        self._store.attempt(self._url, lambda: self._store.fs.rm_file(self._store.key(self._url)))

    def _write_all(self, folder: Url, files: Mapping[str, Chunks]) -> int:
        for name in files:
            self._check(folder / name, is_file=True)
        size = 0
        with ExitStack() as stack:
            uploads = []
            for name, chunks in files.items():
                uploads.append(upload := stack.enter_context(_Upload(self._store, folder / name)))
                size += write_chunks(cast(BinaryIO, upload), chunks)
                upload.finish()
            for upload in uploads:
                upload.publish()
        return size

    def _check(self, url: Url, is_file: bool = False) -> None:
        if status := self._store.status(url):
            is_input = any(isinstance(i, Url) and url.route_from(i) == "." for i in self._rules.inputs)

            self._rules.check_taken(url, is_input=is_input, is_misfit=status.is_folder and is_file)


class _Upload(io.RawIOBase):
    """A file on its way, of which nothing is left if it is closed before `publish`.

    An object store keeps an upload's parts out of sight. Elsewhere the file goes under a hidden name first.
    """

    def __init__(self, store: Store, url: Url) -> None:
        self._store = store
        self._url = url
        self._is_pending = False
        hidden = url.parent / f".{url.name[:40]}.{secrets.token_hex(4)}.partial"
        self._key = store.key(url if store.has_objects else hidden)
        with store.explained(url):
            if store.has_objects:
                self._file = store.fs.open(self._key, "wb", autocommit=False)
                with suppress(ValueError):
                    store.fs.transaction.files.remove(self._file)  # or fsspec would keep it for ever
            else:
                store.fs.makedirs(store.key(url.parent), exist_ok=True)
                self._file = store.fs.open(self._key, "wb")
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
            self._file.close()

    def publish(self) -> None:
        with self._store.explained(self._url):
            if self._store.has_objects:
                self._file.commit()
            else:
                self._store.fs.mv(self._key, self._store.key(self._url))
        self._is_pending = False

    def close(self) -> None:
        super().close()
        if not self._is_pending:
            return
        self._is_pending = False
        with suppress(OutputError), self._store.explained(self._url):  # the first failure is the one to tell
            if self._store.has_objects:
                self._file.closed = True  # or collecting it would send the rest
                self._file.discard()
            else:
                self._file.close()
                self._store.fs.rm_file(self._key)
