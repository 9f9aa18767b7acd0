"""Writing members and a directory, front to back."""

import struct
from collections.abc import Generator, Iterable, Iterator, Sequence

from zlib_ng import zlib_ng

from weightsmith.formats.pieces import Piece, chunks_of, size_of
from weightsmith.formats.zip import records
from weightsmith.formats.zip.inflater import RAW_DEFLATE
from weightsmith.formats.zip.records import CENTRAL, END, END64, LOCAL, LOCATOR, OVERFLOW, Central, ZipEntry

# Values from here on need zip64.
_ZIP64_FROM = OVERFLOW
# As torch aligns its members, and with its field, so that they can be mapped.
_ALIGNMENT = 64
_PADDING_FIELD = int.from_bytes(b"FB", "little")


def write_zip(members: Iterable[tuple[str, Sequence[Piece]]]) -> Iterator[Piece]:
    """Yield a zip file of stored members, each a name and its content, which is read once."""
    directory = []
    offset = 0
    for name, pieces in members:
        entry = ZipEntry(Central(size=sum(map(size_of, pieces)), offset=offset), name.encode())
        entry, offset = yield from write_member(entry, pieces)
        directory.append(central_record(entry))
    yield from directory_and_end(directory, offset)


def write_member(
    entry: ZipEntry, pieces: Iterable[Piece], crc: int | None = None
) -> Generator[Piece, None, tuple[ZipEntry, int]]:
    """Yield a member by the entry's method, at its offset. Return the finished entry and the next offset.

    Given the `crc`, a stored member's pieces are handed on unread.
    """
    central = entry.central
    # Deflate can add a little, and the header must choose before that is known.
    zip64 = central.size + central.size // 4 >= _ZIP64_FROM
    central = central._replace(
        flags=central.flags & records.UTF8_NAME | records.HAS_DESCRIPTOR,
        needs=records.ZIP64_VERSION if zip64 else Central().needs,
    )
    header = _local_header(central, entry.name, zip64)
    yield header
    if crc is None:
        crc, packed_size = yield from _content(pieces, central.method)
    else:
        packed_size = central.size
        yield from pieces
    descriptor = struct.pack(
        "<4sI2Q" if zip64 else "<4s3I", records.DESCRIPTOR_MAGIC, crc, packed_size, central.size
    )
    yield descriptor
    finished = entry._replace(central=central._replace(crc=crc, packed_size=packed_size))
    return finished, central.offset + len(header) + packed_size + len(descriptor)


def central_record(entry: ZipEntry) -> bytes:
    central = entry.central
    values = (central.size, central.packed_size, central.offset)
    large = [value for value in values if value >= _ZIP64_FROM]
    fields = [field for field in records.extra_fields(entry.extra) if field[0] != records.ZIP64_FIELD]
    if large:
        fields.insert(0, (records.ZIP64_FIELD, struct.pack(f"<{len(large)}Q", *large)))
    extra = b"".join(records.extra_field(*field) for field in fields)
    size, packed_size, offset = map(_as_32_bits, values)
    central = central._replace(
        needs=max(central.needs, records.ZIP64_VERSION if large else 0),
        size=size,
        packed_size=packed_size,
        offset=offset,
        name_size=len(entry.name),
        extra_size=len(extra),
        comment_size=len(entry.comment),
    )
    return CENTRAL.pack(*central) + entry.name + extra + entry.comment


def directory_and_end(directory: Sequence[bytes], offset: int, comment: bytes = b"") -> Iterator[bytes]:
    """Yield the central records, which start at `offset`, and the end records."""
    count, size = len(directory), sum(map(len, directory))
    yield b"".join(directory)
    if count >= 0xFFFF or offset + size >= _ZIP64_FROM:
        version = records.ZIP64_VERSION
        rest = END64.size - 12  # it does not count its magic and this field
        yield END64.pack(records.END64_MAGIC, rest, version, version, 0, 0, count, count, size, offset)
        yield LOCATOR.pack(records.LOCATOR_MAGIC, 0, offset + size, 1)
    count = min(count, 0xFFFF)
    size, offset = _as_32_bits(size), _as_32_bits(offset)
    yield END.pack(records.END_MAGIC, 0, 0, count, count, size, offset, len(comment)) + comment


def _as_32_bits(value: int) -> int:
    return value if value < _ZIP64_FROM else OVERFLOW


def _local_header(central: Central, name: bytes, zip64: bool) -> bytes:
    extra = records.extra_field(records.ZIP64_FIELD, bytes(16)) if zip64 else b""
    used = central.offset + LOCAL.size + len(name) + len(extra) + records.FIELD.size
    extra += records.extra_field(_PADDING_FIELD, bytes(-used % _ALIGNMENT))
    size = OVERFLOW if zip64 else 0
    fields = (central.needs, central.flags, central.method, central.time, central.date, 0, size, size)
    return LOCAL.pack(records.LOCAL_MAGIC, *fields, len(name), len(extra)) + name + extra


def _content(pieces: Iterable[Piece], method: int) -> Generator[bytes, None, tuple[int, int]]:
    """Yield the content, deflated if the method says so. Return its CRC and its size in the file."""
    deflater = zlib_ng.compressobj(wbits=RAW_DEFLATE) if method == records.DEFLATED else None
    crc = packed_size = 0
    for chunk in map(bytes, chunks_of(pieces)):
        crc = zlib_ng.crc32(chunk, crc)
        packed = deflater.compress(chunk) if deflater else chunk
        packed_size += len(packed)
        yield packed
    if deflater:
        packed = deflater.flush()
        packed_size += len(packed)
        yield packed
    return crc, packed_size
