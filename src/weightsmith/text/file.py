"""`--text`: a file of plain text or of JSON lines, of any size."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from weightsmith.core.blob import Blob, BytesBlob
from weightsmith.core.errors import InputError
from weightsmith.core.fingerprint import Fingerprint
from weightsmith.core.limits import MAX_HEADER_BYTES
from weightsmith.core.text import UNICODE, UTF_8, decode_text
from weightsmith.storage.locations import Location, locate_file

Span: TypeAlias = tuple[float, float]  # shares of the file's bytes
# Gives the text of a list of messages. The second argument names their line, for errors.
ChatTemplate: TypeAlias = Callable[[list[Any], str], str]

WHOLE: Span = (0.0, 1.0)
_PART_BYTES = 1 << 14  # enough for a window of tokens, which in ordinary text takes an eighth of this
_MOST_DECODED_WHOLE = 32 << 20
_FINGERPRINTED_BYTES = 1 << 20  # of a longer file, calibration reads too small a share to spoil the rest
_CUT = re.compile(rb"\A[\x80-\xbf]+|[\xc0-\xff][\x80-\xbf]*\Z")  # a character at either end of a part
_UNPRINTABLE = re.compile("[\x00-\x08\x0e-\x1f\x7f\ufffd]")
_MOST_UNPRINTABLE = 0.1
_IMPOSTORS = {
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` in its repository",
    rb"(?i)\s*<(!doctype html|html[ >])": "a web page. Download the file itself, or save the page's text",
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY|PK\x03\x04": "compressed. Decompress it",
    rb"PAR1\x15|ARROW1\0|\xff{4}": "a Parquet or Arrow table. Save its text column as JSON lines",
    rb"%PDF-": "a PDF. Extract its text",
}


@dataclass(frozen=True)
class TextFile:
    """A file of text, as UTF-8. Whatever reads a part that is no text raises InputError."""

    blob: Blob

    @staticmethod
    def open(location: Location) -> "TextFile":
        blob = locate_file(location, "Give one file of UTF-8 text, or of JSON lines.")
        head = blob.head(64)
        for signature, what in _IMPOSTORS.items():
            if re.match(signature, head):
                raise InputError(f"{blob.label} is not text: it is {what}.")
        if blob.size <= _MOST_DECODED_WHOLE:
            text = _decode(blob.read_bytes(), UNICODE, blob.label)
            blob = BytesBlob(blob.label, re.sub("\r\n?", "\n", text).encode())
        return TextFile(blob)

    @property
    def label(self) -> str:
        return self.blob.label

    def read(self, span: Span, parts: int, template: ChatTemplate | None, size: int = _PART_BYTES) -> str:
        """Return the text of a span, or if that is long, of so many evenly spaced `parts` of it."""
        start, stop = (round(each * self.blob.size) for each in span)
        if self.is_json_lines():
            text = "\n\n".join(filter(None, self._records(range(start, stop), parts, size, template)))
        else:
            if stop - start <= parts * size:
                parts, size = 1, stop - start
            pieces = [self.blob.read(start + part * (stop - start) // parts, size) for part in range(parts)]
            data = pieces[0] if size == self.blob.size else b"\n".join(_CUT.sub(b"", p) for p in pieces)
            text = _decode(data, UTF_8, self.label)
        if len(_UNPRINTABLE.findall(text)) > _MOST_UNPRINTABLE * len(text):
            raise InputError(f"{self.label} is not text: much of it is unprintable. Give prose or code.")
        return text.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair

    def fingerprint(self, span: Span = WHOLE) -> Fingerprint:
        """Return the fingerprint of the start of a span, which no tokenizer or chat template bears on."""
        stop = min(span[1], span[0] + _FINGERPRINTED_BYTES / max(1, self.blob.size))
        return Fingerprint.of_text(self.read((span[0], stop), 1, _contents, _FINGERPRINTED_BYTES))

    def is_json_lines(self) -> bool:
        if self.label.lower().endswith((".jsonl", ".ndjson", ".json")):
            return True
        lines = iter(partial(self.blob.stream().readline, MAX_HEADER_BYTES), b"")
        with suppress(ValueError, RecursionError):
            return isinstance(json.loads(next(filter(bytes.strip, lines), b"")), dict)
        return False

    def _records(self, span: range, parts: int, size: int, template: ChatTemplate | None) -> Iterator[str]:
        """Yield the text of the span's lines that start near the start of a part. A long line is cut."""
        offset, period = -span.start, max(size, len(span) // parts)
        for number, line in enumerate(self.blob.stream(), 1):
            if offset >= len(span):
                return
            is_near = offset % period < size or len(line) > period - offset % period
            if is_near and offset >= 0 and line.strip():
                text = _text_of(line, f"Line {number:,} of {self.label}", template)
                yield text if period == size else text[:size]
            offset += len(line)


def _decode(data: bytes, encodings: tuple[str, ...], label: str) -> str:
    found = decode_text(data, encodings)
    if not found:
        raise InputError(f"{label} is not UTF-8 text. If it is text, convert it, as with iconv.")
    if "\0" in found.text:
        raise InputError(
            f"{label} is not UTF-8 text: it holds NUL bytes, so it is binary, damaged, or UTF-16 with no "
            "byte-order mark. If it is text, convert it, as with iconv."
        )
    return found.text


def _text_of(line: bytes, where: str, template: ChatTemplate | None) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        raise InputError(f"{where} is not JSON in UTF-8. Write one whole object on each line.") from None
    match record:
        case {"messages": [*messages]} if messages and (template or "text" not in record):
            if not template:
                raise InputError(f"{where} has `messages`, and the model has no chat template. Give `text`.")
            text = template(messages, where)
            return text if _contents(messages, where).strip() else ""
        case {"text": str(text)}:
            return text if text.strip() else ""
    raise InputError(f"{where} has neither a `text` string nor a list of `messages`. Give each line one.")


def _contents(messages: list[Any], where: str) -> str:
    """Return what a conversation says, without its roles."""
    if not all(isinstance(each, dict) and "role" in each and len(each) > 1 for each in messages):
        raise InputError(f"{where} has a message that is incomplete. Give each a role and content.")
    return "\n".join(str(value or "") for each in messages for key, value in each.items() if key != "role")
