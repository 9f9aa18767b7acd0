"""Bytes to text."""

import math
from collections.abc import Sequence
from typing import NamedTuple

UTF_8 = ("utf_8",)
UNICODE = (*UTF_8, "utf_16", "utf_32")  # the last two only with a byte-order mark, as Windows writes them
# What spreadsheets save in on Windows. With more to choose from, a few short names are often misread.
CODE_PAGES = ("gb18030", "cp1252", "cp932")


class Decoded(NamedTuple):
    text: str  # without its byte-order mark
    encoding: str


def decode_text(data: bytes, encodings: Sequence[str]) -> Decoded | None:
    """Decode the bytes in the likeliest of the encodings, or return None if they are in none of them."""
    from charset_normalizer import from_bytes  # slow to import, and most commands read no text

    # Paths and code look like noise to a detector of prose, so no encoding is ruled out for that.
    found = from_bytes(data, cp_isolation=list(encodings), threshold=math.inf, preemptive_behaviour=False)
    best = found.best()
    return None if best is None else Decoded(str(best).replace("\ufeff", ""), best.encoding)
