"""Making what was written outlast a power cut."""

import io
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

if sys.platform != "win32":
    import fcntl

_WRITEBACK_BYTES = 16 << 20


class FlowingFile(io.BufferedWriter):
    """It sends its bytes on to the disk as it is written, so that `sync_file` finds little left to do."""

    _sent = 0

    def write(self, data: "ReadableBuffer", /) -> int:
        count = super().write(data)
        if hasattr(os, "posix_fadvise") and (waiting := self.tell() - self._sent) >= _WRITEBACK_BYTES:
            with suppress(OSError):  # Linux starts to write such pages, and drops only those that are written
                os.posix_fadvise(self.fileno(), self._sent, waiting, os.POSIX_FADV_DONTNEED)
            self._sent += waiting
        return count


def sync_file(descriptor: int) -> None:
    # On macOS, fsync leaves the bytes in the drive's own cache.
    if sys.platform != "win32" and hasattr(fcntl, "F_FULLFSYNC"):
        with suppress(OSError):  # which network disks do not offer
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_folders(folders: Iterable[Path]) -> None:
    """Flush the folders, since a file's name reaches the disk apart from the file."""
    for folder in dict.fromkeys(folders):
        with suppress(OSError):  # Windows and some network disks cannot, nor can a folder that is write-only
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                sync_file(descriptor)
            finally:
                os.close(descriptor)
