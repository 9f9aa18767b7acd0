"""Protobuf's wire format: walking a message's fields without reading their payloads, and patching them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from weightsmith.core.blob import Blob
from weightsmith.core.errors import InputError
from weightsmith.core.limits import MAX_HEADER_BYTES, check_limit
from weightsmith.formats.pieces import Piece, Span

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
MAX_VARINT_BYTES = 10
_WINDOW_BYTES = 1 << 15


@dataclass(slots=True, eq=False)
class Field:
    """A field in a file. Its tag is at `head`, and its payload runs from `start` to `stop`."""

    number: int
    kind: int
    head: int
    start: int
    stop: int
    value: int  # of a varint, as a signed 64-bit number
    parent: "Field | None"

    @property
    def size(self) -> int:
        return self.stop - self.start


class Wire:
    """Reads fields through a small window of a blob. One thread at a time."""

    def __init__(self, blob: Blob) -> None:
        self.blob = blob
        self._window = b""
        self._window_start = 0

    def fields(self, message: Field | None) -> Iterator[Field]:
        """Yield the fields in the payload of `message`, or with None, in the whole file."""
        if message is not None and message.kind != DELIMITED:
            raise self.damaged(f"the field at byte {message.head:,} is not a message")
        position, stop = (0, self.blob.size) if message is None else (message.start, message.stop)
        while position < stop:
            field = self.field_at(position, message)
            if field.stop > stop:
                if message is None:
                    self.blob.require(field.start, field.size)
                raise self.damaged(f"the field at byte {position:,} runs past its message")
            yield field
            position = field.stop

    def field_at(self, head: int, parent: Field | None = None) -> Field:
        """Read the field whose tag is at `head`. Its payload may run past the end of the file."""
        tag, start = self._varint(head)
        number, kind, value = tag >> 3, tag & 7, 0
        if number <= 0 or kind not in (VARINT, DELIMITED, FIXED32, FIXED64):
            raise self.damaged(f"byte {head:,} does not start a field")
        if kind == VARINT:
            value, stop = self._varint(start)
        elif kind == DELIMITED:
            size, start = self._varint(start)
            stop = start + size % (1 << 64)
        else:
            stop = start + (4 if kind == FIXED32 else 8)
        return Field(number, kind, head, start, stop, value, parent)

    def payload(self, field: Field) -> bytes:
        at = field.start - self._window_start
        if 0 <= at <= len(self._window) - field.size:
            return self._window[at : at + field.size]
        check_limit(field.size, MAX_HEADER_BYTES, f"field size at byte {field.head:,}", self.blob.label)
        return self.blob.read(field.start, field.size)

    def text(self, field: Field) -> str:
        return self.payload(field).decode(errors="backslashreplace")

    def integers(self, field: Field) -> Iterator[int]:
        """Yield the values in one field of a repeated integer, packed or not."""
        position = field.start
        while position < field.stop:
            value, position = self._varint(position)
            yield value

    def pair(self, entry: Field) -> tuple[str, str]:
        """Return the key and value of an entry in a map of strings."""
        found = {field.number: self.text(field) for field in self.fields(entry)}
        return found.get(1, ""), found.get(2, "")

    def damaged(self, cause: str) -> InputError:
        return InputError(f"{self.blob.label} is a damaged ONNX file: {cause}. Copy or download it again.")

    def _varint(self, position: int) -> tuple[int, int]:
        """Return the value at `position`, and the position after it."""
        at = position - self._window_start
        if not 0 <= at <= len(self._window) - MAX_VARINT_BYTES:
            self._window = self.blob.read(position, max(1, min(_WINDOW_BYTES, self.blob.size - position)))
            self._window_start, at = position, 0
        if (first := self._window[at]) < 0x80:
            return first, position + 1
        value = 0
        for index, byte in enumerate(self._window[at : at + MAX_VARINT_BYTES]):
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return (value + (1 << 63)) % (1 << 64) - (1 << 63), position + index + 1
        self.blob.require(position, MAX_VARINT_BYTES)
        raise self.damaged(f"the number at byte {position:,} does not end")


@dataclass(frozen=True)
class Edit:
    """A whole field, tag included, replaced by pieces of `size` bytes in all. By default it is removed."""

    field: Field
    size: int = 0
    pieces: Iterable[Piece] = ()


def varint(value: int) -> bytes:
    out = bytearray()
    while value >= 0x80:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*out, value])


def prefix(number: int, size: int) -> bytes:
    """Return the tag and length that go before a payload of `size` bytes."""
    return varint(number << 3 | DELIMITED) + varint(size)


def delimited(number: int, payload: bytes) -> bytes:
    return prefix(number, len(payload)) + payload


def patch(blob: Blob, edits: Sequence[Edit]) -> Iterator[Piece]:
    """Yield the file with the edits made, and the lengths of the enclosing messages updated."""
    cuts: list[tuple[int, int, Iterable[Piece]]] = [(e.field.head, e.field.stop, e.pieces) for e in edits]
    growth: Counter[Field | None] = Counter()
    enclosing: set[Field] = set()
    for edit in edits:
        message = edit.field.parent
        growth[message] += edit.size - (edit.field.stop - edit.field.head)
        while message is not None and message not in enclosing:
            enclosing.add(message)
            message = message.parent
    # A message starts after those that enclose it, so going backwards settles the inner ones first.
    for message in sorted(enclosing, key=lambda field: -field.head):
        if growth[message]:
            renewed = prefix(message.number, message.size + growth[message])
            cuts.append((message.head, message.start, [renewed]))
            growth[message.parent] += growth[message] + len(renewed) - (message.start - message.head)
    done = 0
    for start, stop, pieces in sorted(cuts, key=lambda cut: cut[0]):
        yield Span(blob, done, start - done)
        yield from pieces
        done = stop
    yield Span(blob, done, blob.size - done)
