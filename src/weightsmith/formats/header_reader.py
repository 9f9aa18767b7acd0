"""Reading a binary header field by field."""

import struct
from typing import Any, Literal

from weightsmith.core.blob import Blob


class HeaderReader:
    """A buffered position in a blob. Going past the end is refused as truncation, before any allocation."""

    def __init__(self, blob: Blob, byte_order: Literal["<", ">"] = "<") -> None:
        self.blob = blob
        self.position = 0
        self._byte_order = byte_order
        self._stream = blob.stream()

    def take(self, size: int) -> bytes:
        self.blob.require(self.position, size)
        self.position += size
        return self._stream.read(size)

    def skip(self, size: int) -> None:
        self.blob.require(self.position, size)
        self.position += size
        self._stream.seek(self.position)

    def skip_sized(self, count: int, code: str, limit: int) -> int:
        """Pass over runs of bytes that each follow their size, as a tokenizer's many strings do.

        Returns how many are left, if the next would end past `limit` or the blob.
        """
        size, end = struct.Struct(self._byte_order + code), min(limit, self.blob.size)
        read, position = self._stream.read, self.position
        while count and position + size.size <= end:
            (length,) = size.unpack(read(size.size))
            if position + size.size + length > end:
                break
            read(length)
            position, count = position + size.size + length, count - 1
        self.position = self._stream.seek(position)
        return count

    def unpack(self, layout: str) -> tuple[Any, ...]:
        """Return the next fields, given a `struct` format with no byte order."""
        layout = self._byte_order + layout
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def integer(self, code: str) -> int:
        return int(self.unpack(code)[0])
