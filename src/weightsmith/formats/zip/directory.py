"""The central directory, which says what a zip file holds and where."""

from dataclasses import dataclass
from itertools import pairwise

from weightsmith.core.blob import Blob
from weightsmith.core.errors import InputError, UnfamiliarError
from weightsmith.core.limits import MAX_HEADER_BYTES, MAX_TENSORS, check_expansion, check_limit
from weightsmith.formats.zip import records
from weightsmith.formats.zip.records import CENTRAL, END, END64, LOCAL, LOCATOR, OVERFLOW, Central, ZipEntry

_LONGEST_COMMENT = 0xFFFF


@dataclass(frozen=True, slots=True, eq=False)
class ZipMember:
    name: str
    entry: ZipEntry
    record: bytes  # the entry as the file has it


@dataclass(frozen=True)
class Directory:
    blob: Blob
    members: list[ZipMember]  # in the directory's order
    ranges: dict[ZipMember, tuple[int, int]]  # in the file's order, from each header to the next
    start: int
    stop: int
    comment: bytes


def damaged(blob: Blob, cause: str) -> InputError:
    return InputError(f"{blob.label} is a truncated or damaged zip file: {cause}. Copy or download it again.")


def member_names(head: bytes, blob: Blob) -> list[str]:
    """Return the members' names: none if it is no zip file, and only the first if it is truncated."""
    if not head.startswith(records.LOCAL_MAGIC) or len(head) < LOCAL.size:
        return []
    try:
        return [member.name for member in read_directory(blob).members]
    except InputError:
        name_size = LOCAL.unpack_from(head)[-2]
        return [_decode(head[LOCAL.size : LOCAL.size + name_size])]


def read_directory(blob: Blob) -> Directory:
    start, size, comment = _read_end(blob)
    check_limit(size, MAX_HEADER_BYTES, "zip directory's size", blob.label)
    data = blob.read(start, size)
    members: list[ZipMember] = []
    position = 0
    while position < size:
        members.append(_read_member(blob, data, position))
        position += len(members[-1].record)
    check_limit(len(members), MAX_TENSORS, "number of zip members", blob.label)

    ordered = sorted(members, key=lambda member: member.entry.central.offset)
    bounds = pairwise([*(member.entry.central.offset for member in ordered), start])
    ranges = dict(zip(ordered, bounds, strict=True))
    if any(stop - offset < LOCAL.size for offset, stop in ranges.values()):
        raise damaged(blob, "its members overlap")
    inflated = sum(member.entry.central.size for member in members)
    check_expansion(inflated, blob.size, "inflated size", blob.label)
    return Directory(blob, members, ranges, start, start + size, comment)


def _read_end(blob: Blob) -> tuple[int, int, bytes]:
    """Return the directory's offset and size, and the file's comment."""
    tail_size = min(blob.size, LOCATOR.size + END.size + _LONGEST_COMMENT)
    tail = blob.read(blob.size - tail_size, tail_size)
    at = tail.rfind(records.END_MAGIC, 0, max(0, tail_size - END.size + len(records.END_MAGIC)))
    if at < 0:
        raise damaged(blob, "the directory at its end is missing")
    *_, size, start, comment_size = END.unpack_from(tail, at)
    stop = blob.size - tail_size + at
    if at >= LOCATOR.size and tail.startswith(records.LOCATOR_MAGIC, at - LOCATOR.size):
        stop -= END64.size + LOCATOR.size
        magic, *_, size, start = END64.unpack(blob.read(stop, END64.size))
        if magic != records.END64_MAGIC:
            raise damaged(blob, "its zip64 end record is missing")
    before = stop - size - start
    if before >= END.size and blob.read(before - END.size, END.size).startswith(records.END_MAGIC):
        raise UnfamiliarError(
            f"{blob.label} is several zip files joined together, as a .distcp file of "
            "torch.distributed.checkpoint is. Give it its old name, and put it with its .metadata."
        )
    if before:
        raise damaged(blob, "it has lost bytes, or is pieces of several files joined together")
    return start, size, tail[at + END.size : at + END.size + comment_size]


def _read_member(blob: Blob, data: bytes, position: int) -> ZipMember:
    name_at = position + CENTRAL.size
    if name_at > len(data) or not data.startswith(records.CENTRAL_MAGIC, position):
        raise damaged(blob, "its directory is malformed")
    central = Central._make(CENTRAL.unpack_from(data, position))
    extra_at = name_at + central.name_size
    comment_at = extra_at + central.extra_size
    stop = comment_at + central.comment_size
    if stop > len(data):
        raise damaged(blob, "its directory is malformed")
    name, extra = data[name_at:extra_at], data[extra_at:comment_at]
    if OVERFLOW in (central.size, central.packed_size, central.offset):
        central = _with_zip64(central, extra)
    return ZipMember(
        _decode(name), ZipEntry(central, name, extra, data[comment_at:stop]), data[position:stop]
    )


def _with_zip64(central: Central, extra: bytes) -> Central:
    field = dict(records.extra_fields(extra)).get(records.ZIP64_FIELD, b"")
    wide = (int.from_bytes(field[at : at + 8], "little") for at in range(0, len(field), 8))
    size, packed_size, offset = (
        next(wide, value) if value == OVERFLOW else value
        for value in (central.size, central.packed_size, central.offset)
    )
    return central._replace(size=size, packed_size=packed_size, offset=offset)


def _decode(name: bytes) -> str:
    """Decode a name as UTF-8 if it can be, since many writers use that without setting its flag."""
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name.decode("cp437")
