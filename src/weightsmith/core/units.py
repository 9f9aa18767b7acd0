"""Quantities as people read them."""

import math
from collections.abc import Sequence


def format_bytes(count: float) -> str:
    """Return the count in decimal units, as disks and the Hub use."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= 0.9995 * size:
            return f"{count / size:.{1 if abs(count) >= 10 * size else 2}f} {unit}"
    return f"{count:.0f} B"


def format_bytes_above(count: float) -> str:
    """Return a size of three digits that is no less than the count, as one would type it."""
    step = 10 ** max(0, len(str(math.ceil(count))) - 3)
    return format_bytes(math.ceil(count / step) * step).replace(" ", "")


def format_share(part: float, whole: float = 1) -> str:
    return f"{part / whole:.1%}" if whole else "-"


def format_resize(before: int, after: int) -> str:
    return f"{format_bytes(before)} to {format_bytes(after)} ({format_share(after, before)})"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def some_of(names: list[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def format_duration(seconds: float) -> str:
    """Return a forecast, which is never exact."""
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= 1.5 * length:
            return f"about {plural(round(seconds / length), unit)}"
    return "a minute or less"
