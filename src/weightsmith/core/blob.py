"""Bytes that can be read at any offset: a local file, a remote one, or a member of an archive."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

CHUNK_BYTES = 4 << 20
_PART_BYTES = 32 << 20  # each may be a request to a server


class Blob(ABC):
    """Read-only bytes of a known size, safe to read from several threads. `label` names it in messages."""

    def __init__(self, label: str, size: int) -> None:
        self.label = label
        self.size = size

    @abstractmethod
    def fill(self, offset: int, out: memoryview) -> None:
        """Fill `out`, which is not empty, from a range that is known to lie inside."""

    def require(self, offset: int, size: int) -> None:
        """Refuse a range that runs past the end."""
        if offset < 0 or size < 0 or offset + size > self.size:
            raise InputError(
                f"{self.label} is truncated or damaged: it has {self.size:,} bytes but refers to byte "
                f"{offset + size:,}. Copy or download it again."
            )

    def kept_open(self) -> AbstractContextManager[object]:
        """Open a span of many reads, for which it may hold on to what each would otherwise acquire."""
        return nullcontext()

    def cuts(self, offset: int, size: int) -> Iterable[int]:
        """Return where to start the parts of a range, to fill them side by side with no work done twice."""
        return range(offset, offset + size, _PART_BYTES)

    def array(self, offset: int, size: int) -> Array:
        """Return a range as a new uint8 array."""
        self.require(offset, size)
        out = np.empty(size, np.uint8)
        if size:
            self.fill(offset, out.data)
        return out

    def read(self, offset: int, size: int) -> bytes:
        return self.array(offset, size).tobytes()

    def head(self, size: int) -> bytes:
        """Return the first bytes, or all if there are fewer."""
        return self.read(0, min(size, self.size))

    def read_bytes(self) -> bytes:
        return self.read(0, self.size)

    def chunks(self, offset: int = 0, size: int | None = None) -> Iterator[Array]:
        """Yield a range, by default the whole, as uint8 arrays of bounded size."""
        stop = self.size if size is None else offset + size
        for start in range(offset, stop, CHUNK_BYTES):
            yield self.array(start, min(CHUNK_BYTES, stop - start))

    def stream(self) -> io.BufferedReader:
        """Return a seekable, buffered file over these bytes."""
        return io.BufferedReader(_BlobFile(self), 1 << 16)


class BytesBlob(Blob):
    def __init__(self, label: str, data: bytes) -> None:
        super().__init__(label, len(data))
        self._data = data

    def fill(self, offset: int, out: memoryview) -> None:
        out[:] = memoryview(self._data)[offset : offset + len(out)]


class RangeBlob(Blob):
    """A range of another blob, as a file of its own."""

    def __init__(self, whole: Blob, offset: int, size: int) -> None:
        whole.require(offset, size)
        super().__init__(whole.label, size)
        self.whole, self.offset = whole, offset

    def fill(self, offset: int, out: memoryview) -> None:
        self.whole.fill(self.offset + offset, out)


class _BlobFile(io.RawIOBase):
    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._blob.size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        out = memoryview(buffer).cast("B")[: max(0, self._blob.size - self._position)]
        if len(out):
            self._blob.fill(self._position, out)
        self._position += len(out)
        return len(out)
