"""The bytes around the blocks: a header, and at the end a table of blocks, the index and a trailer."""

import struct
from dataclasses import dataclass

import numpy as np
import zstandard

from weightsmith.archive.index import Index, MalformedError, NewerError, parse_index
from weightsmith.codecs.blocks import MAX_BLOCK_VALUES, CorruptError, crc32c
from weightsmith.codecs.zstd import decompress
from weightsmith.core.blob import Blob
from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError

MAGIC = b"\x89WSZ\r\n\x1a\n"
VERSION = 1

# A block's size, the checksum of its bytes, and that of what they decode to.
BLOCK_RECORD = np.dtype([("size", "<u4"), ("stored_crc", "<u4"), ("content_crc", "<u4")])

_HEADER = struct.Struct("<8sI")  # magic, version
_TRAILER = struct.Struct("<QQQI")  # blocks, index bytes stored, index bytes, checksum of table and index
_END = b"WSZ."
_HEADER_SIZE = _HEADER.size + 4
_TRAILER_SIZE = _TRAILER.size + 4 + len(_END)
_MAX_BLOCK_BYTES = 24 * MAX_BLOCK_VALUES
_MAX_INDEX_BYTES = 500_000_000


@dataclass(frozen=True)
class Contents:
    index: Index
    blocks: Array  # of BLOCK_RECORD
    offsets: Array  # of each block in the archive


def is_archive(blob: Blob) -> bool:
    """Return whether the file starts nearly as an archive does, so that a damaged one is told as such."""
    head = blob.head(len(MAGIC))
    if head and MAGIC.startswith(head):
        return True
    return sum(a == b for a, b in zip(head, MAGIC, strict=False)) >= len(MAGIC) - 2


def header() -> bytes:
    return _sealed(_HEADER.pack(MAGIC, VERSION))


def footer(index: Index, blocks: Array, size_so_far: int) -> bytes:
    """Return an archive's last bytes. What a reader would refuse is refused here, and so never written."""
    text = index.to_json()
    stored = zstandard.compress(text, 15 if len(text) < 1 << 18 else 5)
    directory = blocks.tobytes() + stored
    if max(len(text), len(stored), blocks.nbytes) > _index_limit(size_so_far + len(directory)):
        raise InputError(f"{index.name} has too many files and tensors for one archive. Pack it in parts.")
    try:
        _parse(blocks, text, size_so_far)
    except (MalformedError, NewerError) as error:
        raise InputError(
            f"{index.name} cannot be packed, since the archive could not be opened: {error}. "
            "Rename the file, or leave it out."
        ) from None
    return directory + _sealed(_TRAILER.pack(len(blocks), len(stored), len(text), crc32c(directory))) + _END


def read_contents(blob: Blob) -> Contents:
    try:
        return _read(blob)
    except (MalformedError, CorruptError) as error:
        raise damaged(blob.label, str(error)) from None
    except NewerError as error:
        raise InputError(
            f"{blob.label} is of a newer format: {error}. Upgrade Weightsmith to read it."
        ) from None


def damaged(label: str, cause: str) -> InputError:
    return InputError(f"{label} is a damaged archive: {cause}. Copy or download it again.")


def _read(blob: Blob) -> Contents:
    if blob.size < _HEADER_SIZE + _TRAILER_SIZE:
        raise MalformedError("it is truncated")
    head = blob.read(0, _HEADER_SIZE)
    magic, version = _HEADER.unpack_from(head)
    if magic == MAGIC and version > VERSION:
        raise NewerError(f"its header gives version {version}, and this release reads up to {VERSION}")
    if head != header():
        raise MalformedError("its header is wrong")

    tail = blob.read(blob.size - _TRAILER_SIZE, _TRAILER_SIZE)
    if tail != _sealed(tail[: _TRAILER.size]) + _END:
        raise MalformedError("it is truncated, or its last bytes have changed")
    count, stored_size, text_size, checksum = _TRAILER.unpack_from(tail)
    table_size = count * BLOCK_RECORD.itemsize
    start = blob.size - _TRAILER_SIZE - stored_size - table_size
    if start < _HEADER_SIZE or max(text_size, stored_size, table_size) > _index_limit(blob.size):
        raise MalformedError("it claims an index larger than it can hold")
    directory = blob.array(start, table_size + stored_size)
    if crc32c(directory) != checksum:
        raise MalformedError("its index does not match its checksum")

    return _parse(
        directory[:table_size].view(BLOCK_RECORD), decompress(directory[table_size:], text_size), start
    )


def _parse(blocks: Array, text: bytes, blocks_end: int) -> Contents:
    offsets = np.cumsum(np.append(_HEADER_SIZE, blocks["size"]), dtype=np.int64)
    if offsets[-1] != blocks_end or blocks["size"].max(initial=0) > _MAX_BLOCK_BYTES:
        raise MalformedError("its blocks do not add up to its size")
    return Contents(parse_index(text, len(blocks)), blocks, offsets)


def _index_limit(archive_size: int) -> int:
    return min(_MAX_INDEX_BYTES, (1 << 20) + 1000 * archive_size)


def _sealed(fields: bytes) -> bytes:
    return fields + crc32c(fields).to_bytes(4, "little")
