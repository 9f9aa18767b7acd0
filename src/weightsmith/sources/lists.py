"""Lists of sources: CSV files with a `name` column, as spreadsheets save them."""

import codecs
import csv
import io
import os
import posixpath
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from weightsmith.core.blob import Blob
from weightsmith.core.errors import InputError
from weightsmith.core.limits import MAX_HEADER_BYTES, check_limit
from weightsmith.storage.locations import is_remote
from weightsmith.storage.urls import Url

_MARKS = {  # UTF-32's begin with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNMARKED = ("utf-8", "gb18030", "cp1252", "cp932", "cp950", "cp949", "cp1251", "mac-roman")
_DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class Entry:
    line: int
    location: str  # empty if the row has other cells but no name


def read_list(blob: Blob, folder: str) -> list[Entry]:
    """The rows below the header, with their paths taken from `folder`.

    A file states neither its encoding nor its delimiter, so the reading that names the most files wins.
    """
    check_limit(blob.size, MAX_HEADER_BYTES, "size", blob.label)
    data = blob.read(0, blob.size)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{blob.label} is a workbook, not a CSV file. Save it as CSV.")
    readings = [
        entries
        for text in _decodings(data)
        for delimiter in _DELIMITERS
        if (entries := _entries(text, delimiter, folder, blob.label)) is not None
    ]
    if not readings:
        raise InputError(
            f"{blob.label} has no `name` column. Put that heading above the paths, and save as CSV."
        )
    return max(readings, key=lambda entries: sum(os.path.exists(entry.location) for entry in entries))


def _decodings(data: bytes) -> list[str]:
    """Each distinct text that the bytes could be, the likeliest first."""
    marked = [encoding for mark, encoding in _MARKS.items() if data.startswith(mark)]
    texts = []
    for encoding in marked[:1] or (("utf-16-le", "utf-16-be") if b"\0" in data else _UNMARKED):
        with suppress(UnicodeError):
            texts.append(data.decode(encoding).replace("\ufeff", "").rstrip("\x1a"))  # DOS ended files so
    return list(dict.fromkeys(texts))


def _entries(text: str, delimiter: str, folder: str, label: str) -> list[Entry] | None:
    """None if, read this way, no row is a header."""
    rows = _rows(text, delimiter)
    try:
        header = next((cells for _, cells in rows if "name" in map(str.casefold, cells)), None)
        body = [(line, cells) for line, cells in rows if any(cells) and cells != header]
    except csv.Error:
        return None
    if header is None:
        return None
    column, *others = (index for index, cell in enumerate(header) if cell.casefold() == "name")
    if others:
        raise InputError(f"{label} has more than one `name` column. Rename those that do not hold the paths.")
    return [
        Entry(line, _resolve(cells[column] if column < len(cells) else "", folder)) for line, cells in body
    ]


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return ((reader.line_num, [cell.strip() for cell in row]) for row in reader)


def _resolve(cell: str, folder: str) -> str:
    path = cell.strip('"')  # Windows' "Copy as path" adds quotes
    if not path or is_remote(path):
        return path
    path = path.replace("\\", "/").removeprefix("./")
    if is_remote(folder):
        return inside(folder, posixpath.normpath(path))
    # macOS decomposes accents where others compose them, and names are UTF-8 even if the locale is not.
    spellings = dict.fromkeys([path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)])
    paths = [inside(folder, os.path.expanduser(os.fsdecode(text.encode()))) for text in spellings]
    return next(filter(os.path.exists, paths), paths[0])


def inside(folder: str, path: str) -> str:
    """The location of `path` from `folder`, made absolute if its name would pass for a home folder."""
    if is_remote(folder):
        return (Url.parse(folder) / path).reveal()
    location = os.path.join(os.path.expanduser(folder), path)
    return os.path.abspath(location) if os.path.normpath(location).startswith("~") else location
