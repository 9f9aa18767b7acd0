"""A deflate stream, read at any offset in bounded memory."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

from zlib_ng import zlib_ng

from weightsmith.core.blob import Blob
from weightsmith.formats.zip.directory import damaged

T = TypeVar("T")

RAW_DEFLATE = -15  # zlib's window size for a stream with no header
_BLOCK_BYTES = 1 << 20
_FEED_BYTES = 32 << 10  # a saved decompressor keeps what it has not used of this


class _RecentCache(Generic[T]):
    """The last few values that were stored."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            return self._values.get(key)

    def put(self, key: Hashable, value: T) -> None:
        with self._lock:
            self._values[key] = value
            self._values.move_to_end(key)
            if len(self._values) > self._capacity:
                self._values.popitem(last=False)


# Shared by all streams, so that memory grows neither with members nor with files: about 30 MB at most.
_blocks = _RecentCache[bytes](12)
_seek_points = _RecentCache[tuple[int, Any]](256)  # the file offset and the decompressor where a block starts


class InflatedBlob(Blob):
    """Inflates block by block from the nearest seek point, so that reading roughly in order is linear."""

    def __init__(self, file: Blob, name: str, offset: int, packed_size: int, size: int) -> None:
        super().__init__(file.label, size)
        self._file = file
        self._name = name
        self._start = offset
        self._stop = offset + packed_size
        self._key = object()
        self._lock = threading.Lock()  # a second thread would only repeat the work of the first

    def __reduce__(self) -> tuple[object, ...]:
        return InflatedBlob, (self._file, self._name, self._start, self._stop - self._start, self.size)

    def fill(self, offset: int, out: memoryview) -> None:
        with self._lock:
            while out:
                index, within = divmod(offset, _BLOCK_BYTES)
                block = _blocks.get((self._key, index)) or self._inflate_up_to(index)
                part = memoryview(block)[within : within + len(out)]
                out[: len(part)] = part
                out = out[len(part) :]
                offset += len(part)

    def _inflate_up_to(self, wanted: int) -> bytes:
        first, position, inflater = self._resume(wanted)
        for index in range(first, wanted + 1):
            remaining = self.size - index * _BLOCK_BYTES
            block, position = self._inflate(inflater, position, min(_BLOCK_BYTES, remaining))
            if remaining > _BLOCK_BYTES:
                _seek_points.put((self._key, index + 1), (position, inflater.copy()))
        _blocks.put((self._key, wanted), block)
        return block

    def _resume(self, wanted: int) -> tuple[int, int, Any]:
        for index in range(wanted, 0, -1):
            if point := _seek_points.get((self._key, index)):
                return index, point[0], point[1].copy()
        return 0, self._start, zlib_ng.decompressobj(RAW_DEFLATE)

    def _inflate(self, inflater: Any, position: int, size: int) -> tuple[bytes, int]:
        """Return the next `size` bytes, and the file offset after them."""
        parts = []
        ahead = memoryview(b"")
        while size:
            ahead = ahead or self._file.array(position, min(_BLOCK_BYTES, self._stop - position)).data
            feed = ahead[:_FEED_BYTES]
            try:
                part = b"" if inflater.eof else inflater.decompress(feed, size)
            except zlib_ng.error:  # type: ignore[misc]  # its stub calls the class an instance
                raise damaged(self._file, f"{self._name!r} does not inflate") from None
            if not part and (inflater.eof or not feed):
                raise damaged(self._file, f"{self._name!r} ends early")
            used = len(feed) - len(inflater.unconsumed_tail)
            ahead = ahead[used:]
            position += used
            size -= len(part)
            parts.append(part)
        return b"".join(parts), position
