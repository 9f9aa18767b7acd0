"""Rows as CSV that is safe to open in a spreadsheet."""

import csv
import io
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import astuple, fields

from weightsmith.jobs.survey.tally import SurveyRow


def rows_as_csv(rows: Iterable[SurveyRow], order: int, signed: str) -> bytes:
    columns = [*(field.name for field in fields(SurveyRow)), "order", "signed"]
    return to_csv(columns, ((*astuple(row), order, signed) for row in rows))


def to_csv(columns: Sequence[str], rows: Iterable[Iterable[object]]) -> bytes:
    # Text is always quoted, or a spreadsheet that splits at semicolons could start a cell inside it.
    stream = io.StringIO()
    csv.writer(stream).writerow(columns)
    csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_inert, row) for row in rows)
    text = stream.getvalue()
    # Excel reads UTF-8 only after a byte-order mark, which scripts do not expect: add it only if needed.
    return text.encode("ascii" if text.isascii() else "utf-8-sig", "backslashreplace")


def _inert(cell: object) -> object:
    # An apostrophe makes a spreadsheet take what follows as text.
    if isinstance(cell, str) and unicodedata.normalize("NFKC", cell).lstrip(" ").startswith(
        tuple("=+-@\t\r\n")
    ):
        return f"'{cell}"
    return cell
