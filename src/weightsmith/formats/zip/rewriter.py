"""Rewriting a zip file with ranges of some members replaced."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from zlib_ng import zlib_ng

from weightsmith.core.tensor import StoredTensor, Tensor, map_values
from weightsmith.formats.model import Files, Model
from weightsmith.formats.pieces import Piece, Span, chunks_of, splice
from weightsmith.formats.zip import records
from weightsmith.formats.zip.directory import Directory, ZipMember
from weightsmith.formats.zip.members import MemberBlob
from weightsmith.formats.zip.records import ZipEntry
from weightsmith.formats.zip.writer import central_record, directory_and_end, write_member


@dataclass(kw_only=True)
class ZipModel(Model):
    """A model in one zip file. Each of `places` lies in a `MemberBlob`."""

    directory: Directory
    places: Mapping[str, StoredTensor]

    def rewrite(self, changes: Mapping[str, Tensor], name: str, *, exposed: bool = False) -> Files:
        edits: defaultdict[MemberBlob, list[tuple[int, int, Piece]]] = defaultdict(list)
        for key, tensor in changes.items():
            place = self.places[key]
            assert isinstance(place.blob, MemberBlob)
            piece = map_values(tensor, lambda values: values.byteswap()) if place.big_endian else tensor
            edits[place.blob].append((place.offset, place.nbytes, piece))
        contents = {blob.member: (blob, list(splice(blob, own))) for blob, own in edits.items()}
        return {name: _rewritten(self.directory, contents, exposed)}


def _rewritten(
    directory: Directory, contents: Mapping[ZipMember, tuple[MemberBlob, Sequence[Piece]]], exposed: bool
) -> Iterator[Piece]:
    file = directory.blob
    entries: dict[ZipMember, ZipEntry] = {}
    done = 0  # in the old file
    shift = 0  # from offsets in the old file to those in the new
    for member, (start, stop) in directory.ranges.items():
        entry = member.entry._replace(central=member.entry.central._replace(offset=start + shift))
        if member in contents:
            blob, pieces = contents[member]
            yield Span(file, done, start - done)
            if blob.is_plain:
                crc = yield from _patched(blob, pieces, stop)
                entry = entry._replace(central=entry.central._replace(crc=crc))
            else:
                if exposed:
                    entry = entry._replace(central=entry.central._replace(method=records.STORED))
                entry, end = yield from write_member(entry, pieces, _crc(pieces) if exposed else None)
                shift = end - stop
            done = stop
        entries[member] = entry
    yield Span(file, done, directory.start - done)

    central = [_renewed(member, entries[member]) for member in directory.members]
    if shift == 0 and sum(map(len, central)) == directory.stop - directory.start:
        yield b"".join(central)
        yield Span(file, directory.stop, file.size - directory.stop)
    else:
        yield from directory_and_end(central, directory.start + shift, directory.comment)


def _patched(blob: MemberBlob, pieces: Sequence[Piece], stop: int) -> Generator[Piece, None, int]:
    """Yield a stored member, from its header to `stop`, with new content of the same size. Return its CRC."""
    file, central = blob.file, blob.member.entry.central
    end = blob.start + blob.size
    crc = central.crc and _crc(pieces)  # one that was not computed stays so
    old, new = central.crc.to_bytes(4, "little"), crc.to_bytes(4, "little")

    def renew(data: bytes, at: int) -> bytes:
        """Replace the old CRC if it is `at` that offset: writers put it before or after, or both."""
        return data[:at] + new + data[at + 4 :] if data.startswith(old, at) else data

    yield renew(file.read(central.offset, blob.start - central.offset), records.LOCAL_CRC_OFFSET)
    for piece in pieces:
        yield Span(file, blob.start + piece.offset, piece.size) if isinstance(piece, Span) else piece
    descriptor = file.read(end, min(8, stop - end))
    yield renew(descriptor, 4 if descriptor.startswith(records.DESCRIPTOR_MAGIC) else 0)
    yield Span(file, end + len(descriptor), stop - end - len(descriptor))
    return crc


def _renewed(member: ZipMember, entry: ZipEntry) -> bytes:
    """Return the member's central record, byte for byte where nothing but its CRC has changed."""
    if entry.central._replace(crc=member.entry.central.crc) != member.entry.central:
        return central_record(entry)
    at = records.CENTRAL_CRC_OFFSET
    return member.record[:at] + entry.central.crc.to_bytes(4, "little") + member.record[at + 4 :]


def _crc(pieces: Iterable[Piece]) -> int:
    """Return the pieces' CRC. It takes its own pass, since changed tensors must be handed on unread."""
    crc = 0
    for chunk in chunks_of(pieces):
        crc = zlib_ng.crc32(chunk if isinstance(chunk, bytes) else chunk.data, crc)
    return crc
