"""Telling files apart by their content."""

from collections.abc import Iterable

import xxhash

from weightsmith.core.dtypes import Array

Hasher = xxhash.xxh3_128


def hash_of(chunks: Iterable[bytes | Array]) -> str:
    hasher = Hasher()
    for chunk in chunks:
        hasher.update(memoryview(chunk))  # type: ignore[arg-type]
    return hasher.hexdigest()
