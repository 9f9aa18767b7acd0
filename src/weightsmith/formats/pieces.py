"""A file to be written, as a sequence of pieces that are read only when their turn comes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from weightsmith.core.blob import Blob
from weightsmith.core.dtypes import Array, as_bytes, bits_of, pack_bits
from weightsmith.core.tensor import Tensor
from weightsmith.formats.slabs import ordered_chunks


@dataclass(frozen=True, slots=True)
class Span:
    """Bytes copied from an existing file."""

    blob: Blob
    offset: int
    size: int


# A tensor stands for its little-endian, C-order bytes, with types under 8 bits packed.
Piece: TypeAlias = bytes | Span | Tensor


def whole(blob: Blob) -> Span:
    return Span(blob, 0, blob.size)


def size_of(piece: Piece) -> int:
    if isinstance(piece, Tensor):
        return piece.nbytes
    return piece.size if isinstance(piece, Span) else len(piece)


def chunks_of(pieces: Iterable[Piece]) -> Iterator[bytes | Array]:
    """Yield the bytes of the pieces, in runs of bounded size."""
    for piece in pieces:
        if isinstance(piece, Span):
            yield from piece.blob.chunks(piece.offset, piece.size)
        elif isinstance(piece, Tensor):
            yield from map(pack_bits if bits_of(piece.dtype) < 8 else as_bytes, ordered_chunks(piece))
        else:
            yield piece


def splice(blob: Blob, edits: Iterable[tuple[int, int, Piece]]) -> Iterator[Piece]:
    """Yield the blob with some disjoint ranges, each an offset and a size, replaced by pieces."""
    done = 0
    for offset, size, piece in sorted(edits, key=lambda edit: edit[:2]):
        yield Span(blob, done, offset - done)
        yield piece
        done = offset + size
    yield Span(blob, done, blob.size - done)
