"""Telling cheaply whether a file is still the one that it was."""

import xxhash

from weightsmith.core.blob import Blob
from weightsmith.storage.local import FileBlob
from weightsmith.storage.remote import RemoteBlob


def fingerprint(blob: Blob) -> str:
    """Return its size, with its ETag or time of change. Only a file that has neither is read."""
    if isinstance(blob, FileBlob | RemoteBlob) and blob.version:
        return f"{blob.size}:{blob.version}"
    hasher = xxhash.xxh3_128()
    for chunk in blob.chunks():
        hasher.update(chunk.data)
    return f"{blob.size}:{hasher.hexdigest()}"
