"""The fixed parts of a zip file's records, as APPNOTE.TXT lays them out."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

STORED = 0
DEFLATED = 8

ENCRYPTED = 1 << 0
HAS_DESCRIPTOR = 1 << 3  # the CRC and sizes follow the data
UTF8_NAME = 1 << 11

# A 32-bit field with this value leaves the real one to the zip64 extra field.
OVERFLOW = 0xFFFF_FFFF
ZIP64_FIELD = 1
ZIP64_VERSION = 45

LOCAL_MAGIC = b"PK\3\4"
CENTRAL_MAGIC = b"PK\1\2"
DESCRIPTOR_MAGIC = b"PK\7\x08"
END_MAGIC = b"PK\5\6"
END64_MAGIC = b"PK\6\6"
LOCATOR_MAGIC = b"PK\6\7"

LOCAL = struct.Struct("<4s5H3I2H")
CENTRAL = struct.Struct("<4s6H3I5H2I")
END = struct.Struct("<4s4H2IH")
END64 = struct.Struct("<4sQ2H2I4Q")
LOCATOR = struct.Struct("<4sIQI")
FIELD = struct.Struct("<2H")

LOCAL_CRC_OFFSET = 14
CENTRAL_CRC_OFFSET = 16


class Central(NamedTuple):
    """A member's record in the central directory, up to its name."""

    magic: bytes = CENTRAL_MAGIC
    made_by: int = ZIP64_VERSION
    needs: int = 20
    flags: int = UTF8_NAME
    method: int = STORED
    time: int = 0
    date: int = 0x21  # the first day that zip can express, so that outputs are reproducible
    crc: int = 0
    packed_size: int = 0
    size: int = 0
    name_size: int = 0
    extra_size: int = 0
    comment_size: int = 0
    disk: int = 0
    internal_attributes: int = 0
    external_attributes: int = 0
    offset: int = 0


class ZipEntry(NamedTuple):
    """All that the central directory says of a member. Sizes and offset are the real ones, however large."""

    central: Central
    name: bytes
    extra: bytes = b""
    comment: bytes = b""


def extra_fields(extra: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the kind and content of each extra field."""
    position = 0
    while position + FIELD.size <= len(extra):
        kind, size = FIELD.unpack_from(extra, position)
        position += FIELD.size + size
        yield kind, extra[position - size : position]


def extra_field(kind: int, content: bytes) -> bytes:
    return FIELD.pack(kind, len(content)) + content
