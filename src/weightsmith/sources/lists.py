"""Lists of sources: CSV files with a `name` column, as spreadsheets save them."""

import csv
import io
import os
import posixpath
import re
import unicodedata
from dataclasses import dataclass

from weightsmith.core.blob import Blob
from weightsmith.core.errors import InputError
from weightsmith.core.limits import MAX_HEADER_BYTES, check_limit
from weightsmith.core.text import CODE_PAGES, UNICODE, decode_text
from weightsmith.storage.locations import is_remote, local_path
from weightsmith.storage.urls import Url

# The `name` heading, with the delimiter before or after it, unless it is the only column.
_HEADING = re.compile(r'(?:^|[\r\n]|([,;\t|]))[ \xa0"]*name[ \xa0"]*(?:([,;\t|])|[\r\n]|$)', re.IGNORECASE)


@dataclass(frozen=True)
class ListedSource:
    line: int
    location: str  # empty if the row has other cells but no name
    encoding: str  # that the list was read in

    def origin(self, label: str) -> str:
        """Return the sentences that trace a failure of this source to its row in the list `label`."""
        named = f" It is named on line {self.line} of {label}"
        if self.encoding in UNICODE:
            return f"{named}."
        return f"{named}, which was read as {self.encoding}. If the name is garbled, save the list as UTF-8."


def read_list(blob: Blob, folder: str) -> list[ListedSource]:
    """Return the rows below the header, with their paths taken from `folder`."""
    check_limit(blob.size, MAX_HEADER_BYTES, "size", blob.label)
    data = blob.read_bytes()
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{blob.label} is a workbook, not a CSV file. Save it as CSV.")
    # Unicode goes first, since a short name in UTF-8 can look likelier in a code page.
    decoded = decode_text(data, UNICODE) or decode_text(data, CODE_PAGES)
    if decoded is None or "\0" in decoded.text[:2]:
        raise InputError(f"{blob.label} is not text in a known encoding. Save it as CSV in UTF-8.")
    rows = iter(_rows(decoded.text.rstrip("\x1a"), blob.label))  # DOS ended files with that character
    header = next((cells for _, cells in rows if "name" in map(str.casefold, cells)), None)
    if header is None:
        raise InputError(
            f"{blob.label} has no `name` column. Put that heading above the paths, and save as CSV."
        )
    column, *others = (index for index, cell in enumerate(header) if cell.casefold() == "name")
    if others:
        raise InputError(f"{blob.label} has more than one `name` column. Rename all but that of the paths.")
    return [
        ListedSource(line, _resolve(cells[column] if column < len(cells) else "", folder), decoded.encoding)
        for line, cells in rows
        if any(cells) and cells != header
    ]


def _rows(text: str, label: str) -> list[tuple[int, list[str]]]:
    """Return each row's line number and cells, cut at the header's delimiter."""
    heading = _HEADING.search(text)
    delimiter = (heading and (heading[1] or heading[2])) or "\t"  # with one column, a comma is part of a path
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        return [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise InputError(f"Line {reader.line_num} of {label} is not CSV: {error}. Save it as CSV.") from None


def _resolve(cell: str, folder: str) -> str:
    path = cell.rstrip(",;").strip('"')  # an empty cell may follow, and Windows' "Copy as path" adds quotes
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
    """Return the location of `path` from `folder`, made absolute if its name would pass for a home folder."""
    if is_remote(folder):
        return (Url.parse(folder) / path).reveal()
    location = os.path.join(local_path(folder) if "://" in folder else os.path.expanduser(folder), path)
    return os.path.abspath(location) if os.path.normpath(location).startswith("~") else location
