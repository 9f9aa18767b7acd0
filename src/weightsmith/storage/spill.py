"""A temporary file for what would otherwise have to stay in memory."""

import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from io import BufferedRandom
from typing import TypeVar

import numpy as np

from weightsmith.core.blob import Blob
from weightsmith.core.dtypes import Array, as_bytes
from weightsmith.core.errors import OutputError
from weightsmith.core.tensor import StoredTensor

T = TypeVar("T")


class Spill(Blob):
    """Arrays go in, and lazy tensors come out. The file lasts as long as any of them."""

    def __init__(self) -> None:
        super().__init__("a temporary file", 0)
        self._lock = threading.Lock()

    @cached_property
    def _file(self) -> BufferedRandom:
        file = tempfile.TemporaryFile(prefix="weightsmith-")  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def keep(self, array: Array) -> StoredTensor:
        with self._lock, _explained():
            offset = self._file.seek(self.size)
            self.size += self._file.write(as_bytes(array).data)
            self._file.flush()
        return StoredTensor(self, offset, array.dtype, array.shape)

    def keep_object(self, value: T) -> Callable[[], T]:
        """Return a function that reads the value back. Only this nameless file of ours is ever unpickled."""
        buffers: list[pickle.PickleBuffer] = []
        head = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        kept = [self.keep(np.frombuffer(each.raw(), np.uint8)) for each in buffers]
        return lambda: pickle.loads(head, buffers=[each.numpy() for each in kept])

    def fill(self, offset: int, out: memoryview) -> None:
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(out)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"A temporary file cannot be written: {error.strerror}. Point TMPDIR at a place with room."
        ) from None
