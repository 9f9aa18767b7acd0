"""Keeping other runs from changing a file. The lock is on the file itself, and ends with the process."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from weightsmith.core.blob import Blob
from weightsmith.core.errors import OutputError
from weightsmith.storage.fingerprints import fingerprint
from weightsmith.storage.locations import Place, locate_file, location_of

if sys.platform != "win32":
    import fcntl


@contextmanager
def held(place: Place, seen: Blob, *, alone: bool = False) -> Iterator[None]:
    """Lock a file, or raise at once if another run has it or it is no longer the one that was `seen`.

    Buckets, Windows and some network disks have no such locks, so there only the second is checked.
    """
    with ExitStack() as stack:
        if sys.platform != "win32" and isinstance(place, Path):
            with suppress(OSError):
                # NFS locks a file for one holder only if it is open for writing.
                descriptor = os.open(place, os.O_RDWR if alone and os.access(place, os.W_OK) else os.O_RDONLY)
                stack.callback(os.close, descriptor)
                try:
                    fcntl.flock(descriptor, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise OutputError(f"Another run is using {place}. Try again when it has ended.") from None
        require_unchanged(place, seen)
        yield


def require_unchanged(place: Place, seen: Blob) -> None:
    if fingerprint(locate_file(location_of(place), "It was a file just now.")) != fingerprint(seen):
        raise OutputError(f"Another run has just changed {place}. Try again.")
