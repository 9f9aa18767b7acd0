"""A member's content as a blob."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from weightsmith.core.blob import CHUNK_BYTES, Blob
from weightsmith.core.errors import InputError, UnfamiliarError
from weightsmith.formats.zip import records
from weightsmith.formats.zip.checksum import Checksum
from weightsmith.formats.zip.directory import Directory, ZipMember, damaged
from weightsmith.formats.zip.inflater import InflatedBlob
from weightsmith.formats.zip.records import DEFLATED, LOCAL, STORED


class MemberBlob(Blob):
    """A member's content. The read that completes it checks its CRC, as does every read after that."""

    def __init__(self, directory: Directory, member: ZipMember) -> None:
        file, central = directory.blob, member.entry.central
        super().__init__(file.label, central.size)
        if central.flags & records.ENCRYPTED or central.method not in (STORED, DEFLATED):
            raise UnfamiliarError(
                f"{file.label}: {member.name!r} is encrypted, or compressed by a method other than deflate. "
                "Extract the file and zip it again."
            )
        magic, *_, name_size, extra_size = LOCAL.unpack(file.read(central.offset, LOCAL.size))
        if magic != records.LOCAL_MAGIC or (central.method == STORED and central.packed_size != central.size):
            raise damaged(file, f"{member.name!r} is not as the directory describes it")
        self.file = file
        self.member = member
        self.start = central.offset + LOCAL.size + name_size + extra_size
        if self.start + central.packed_size > directory.ranges[member][1]:
            raise damaged(file, "its members overlap")
        self._inflated = (
            InflatedBlob(file, member.name, self.start, central.packed_size, central.size)
            if central.method == DEFLATED
            else None
        )
        self._checksum = Checksum(central.size) if central.crc else None  # 0 means "not computed"
        self._gaps: deque[tuple[int, int]] = deque()

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Declare the only ranges that are sure to be read. The first read takes in the rest, for the CRC."""
        done = 0
        for start, stop in [*sorted(ranges), (self.size, self.size)] if self._checksum else ():
            if start > done:
                self._gaps.append((done, start))
            done = max(done, stop)

    @property
    def is_plain(self) -> bool:
        """Whether the content lies in the file as it is, from `start` on."""
        return self._inflated is None

    def fill(self, offset: int, out: memoryview) -> None:
        with suppress(IndexError):  # another thread took the last gap
            while self._gaps:
                start, stop = self._gaps.popleft()
                for at in range(start, stop, CHUNK_BYTES):
                    self._fill(at, memoryview(bytearray(min(CHUNK_BYTES, stop - at))))
        self._fill(offset, out)

    def _fill(self, offset: int, out: memoryview) -> None:
        if self._inflated:
            self._inflated.fill(offset, out)
        else:
            self.file.fill(self.start + offset, out)
        if self._checksum and self._checksum.add(offset, out) not in (None, self.member.entry.central.crc):
            raise InputError(
                f"{self.label} is damaged: {self.member.name!r} fails its CRC checksum. "
                "Copy or download it again."
            )

    def verify(self) -> None:
        """Read the whole member, so that its CRC is checked."""
        for _ in self.chunks():
            pass
