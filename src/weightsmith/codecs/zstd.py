"""zstd, for the bytes that are not tensors, and for tensors that repeat themselves."""

import zstandard

from weightsmith.codecs.blocks import CorruptError
from weightsmith.core.dtypes import Array

_SMALL = 3 << 20  # headers and tokenizers repay a slower search; a large unknown file would take too long


def compress(data: bytes | memoryview, *, quick: bool = False) -> bytes:
    return zstandard.compress(data, 3 if quick or len(data) >= _SMALL else 7)


def decompress(data: Array, size: int) -> bytes:
    """Decode one frame of exactly `size` bytes. Its own claim is checked before memory is taken."""
    try:
        if zstandard.frame_content_size(data.data) != size:
            raise CorruptError("a zstd frame has the wrong size")
        return zstandard.ZstdDecompressor().decompress(data.data, allow_extra_data=False)
    except zstandard.ZstdError:
        raise CorruptError("a zstd frame is malformed") from None
