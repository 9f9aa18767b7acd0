"""Writing to a store, so that a file appears whole or not at all."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from weightsmith.core.errors import OutputError, UsageError
from weightsmith.storage.pending import pending_file
from weightsmith.storage.rules import Chunks, OutputRules, write_chunks
from weightsmith.storage.stores import RemoteStore
from weightsmith.storage.urls import Url

_READ_ONLY = ("hf", "http", "https")
# These name other files, so whoever finds one must find those too.
_LAST = (".index.json", ".onnx")


class StoreWriter:
    def __init__(self, url: Url, rules: OutputRules) -> None:
        if url.scheme in _READ_ONLY:
            raise UsageError(f"{url} can only be read. Write to a bucket or a local file, then upload it.")
        self._url = url
        self._rules = rules
        self._store = RemoteStore(url, OutputError)
        self.expected_bytes = 0  # roughly, as the size of an upload's parts is settled at its start

    def check(self) -> None:
        self._check(self._url)

    @contextmanager
    def file(self) -> Iterator[BinaryIO]:
        self._check(self._url, is_file=True)
        with pending_file(self._store, self._url, self.expected_bytes) as upload:
            yield cast(BinaryIO, upload)
            upload.finish()
            self._check(self._url, is_file=True)
            upload.publish()

    def write_beside(self, files: Mapping[str, Chunks], empty_folders: Iterable[str]) -> int:
        return self._write_all(self._url.parent, files, empty_folders)

    def write_folder(self, files: Mapping[str, Chunks], empty_folders: Iterable[str]) -> int:
        status = self._store.status(self._url)
        if status and not status.is_folder:
            raise OutputError(f"{self._url} is a file, and the output is a folder. Choose another output.")
        files = dict(sorted(files.items(), key=lambda file: file[0].endswith(_LAST)))
        return self._write_all(self._url, files, empty_folders)

    @contextmanager
    def staging(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="weightsmith-") as folder:
            yield Path(folder)

    def names(self) -> list[str]:
        return list(self._store.listing(self._url, depth=1))

    def remove(self) -> None:
        with self._store.explained(self._url):
            self._store.fs.rm_file(self._store.key(self._url))

    def _write_all(self, folder: Url, files: Mapping[str, Chunks], empty_folders: Iterable[str]) -> int:
        for name in files:
            self._check(folder / name, is_file=True)
        size = 0
        with ExitStack() as stack:
            uploads = []
            for name, chunks in files.items():
                upload = stack.enter_context(pending_file(self._store, folder / name, self.expected_bytes))
                uploads.append(upload)
                size += write_chunks(cast(BinaryIO, upload), chunks)
                upload.finish()
            for upload in uploads:
                upload.publish()
        for name in empty_folders:
            key = self._store.key(folder / name)
            with self._store.explained(folder / name):
                if self._store.has_objects:
                    self._store.fs.pipe_file(f"{key}/", b"")
                else:
                    self._store.fs.makedirs(key, exist_ok=True)
        return size

    def _check(self, url: Url, is_file: bool = False) -> None:
        if status := self._store.status(url):
            is_input = any(isinstance(i, Url) and url.route_from(i) == "." for i in self._rules.inputs)
            self._rules.check_taken(url, is_input=is_input, is_misfit=status.is_folder and is_file)
