"""Name patterns: globs over whole dotted parts, a match covering all below it.

`layers.1` matches `model.layers.1.weight`, and never `layers.10`. A pattern may start at any part of a name
unless it begins with `^`. `*` and `?` stay within one part, and the part `**` stands for any number of parts.
Brackets with a range or a comma hold whole numbers, as `inspect` prints them: `[0-11]`, `[0-3, 7]`, `[!0-3]`.
"""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import TypeAlias

from weightsmith.core.errors import InputError, UsageError

Patterns: TypeAlias = str | Iterable[str]

_MOST_CANDIDATES = 20_000  # difflib is slow
_MOST_NUMBERS = 100_000
_TOKEN = re.compile(r"\[!?[\w, -]+\]|\*+|.", re.DOTALL)
_NUMBERS = re.compile(r"\[(!?)((?=.*[-,])\d{1,9}(?:-\d{1,9})?(?:, *\d{1,9}(?:-\d{1,9})?)*)\]")


def as_patterns(patterns: Patterns | None) -> list[str]:
    """Return one pattern, several, or none, as a list."""
    listed = [patterns] if isinstance(patterns, str) else list(patterns or ())
    for pattern in listed:
        if not isinstance(pattern, str):
            raise UsageError(f"A pattern is text, such as 'layers.0', not {pattern!r}.")
    return listed


@dataclass(frozen=True)
class Filter:
    """The patterns of --include, --exclude and --also."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    also: tuple[str, ...] = ()

    @staticmethod
    def of(include: Patterns | None, exclude: Patterns | None, also: Patterns | None = None) -> "Filter":
        return Filter(*(tuple(as_patterns(given)) for given in (include, exclude, also)))

    @property
    def patterns(self) -> tuple[str, ...]:
        return *self.include, *self.exclude, *self.also

    def narrow(self, names: Iterable[str]) -> list[str]:
        """Return the names, in order, that `include` matches (all, if it is empty) and `exclude` does not."""
        names = list(names)
        kept = (select(self.include, names) or set(names)) - select(self.exclude, names)
        return [name for name in names if name in kept]


@lru_cache(maxsize=256)
def _compile(pattern: str) -> re.Pattern[str]:
    """Return a regular expression for a name that has a dot added at each end."""

    def translate(token: re.Match[str]) -> str:
        text = token[0]
        around = token.string[token.start() - 1 : token.start()] + token.string[token.end() : token.end() + 1]
        # As in `[1-9][0-9]` or `[!0-9]*`, where brackets stand for one character.
        is_digit = re.search(r"[][*?\d]", around) and not re.search(r"\d\d|,", text)
        if not is_digit and (numbers := _NUMBERS.fullmatch(text)):
            listed = _any_number(numbers[2], pattern)
            return rf"(?!{listed}(?!\d))\d+" if numbers[1] else listed
        if text[0] == "[" and len(text) > 1:
            return text.replace("[!", "[^.")
        return {"*": "[^.]*", "?": "[^.]"}.get(text[0]) or re.escape(text)

    parts = [
        r"(?:[^.]*\.)*" if part == "**" else _TOKEN.sub(translate, part) + r"\."
        for part in pattern.removeprefix("^").removesuffix(".").split(".")
    ]
    try:
        return re.compile(("^" if pattern.startswith("^") else "") + r"\." + "".join(parts))
    except re.error as error:
        raise InputError(f"The pattern {pattern!r} is not a valid glob: {error.msg}.") from None


def _any_number(runs: str, pattern: str) -> str:
    """Return a regular expression for the numbers in runs such as `0-3, 7`."""
    bounds = [[int(bound) for bound in run.split("-")] for run in runs.split(",")]
    ranges = [range(ends[0], ends[-1] + 1) for ends in bounds]
    if not all(ranges) or sum(map(len, ranges)) > _MOST_NUMBERS:
        raise InputError(
            f"In the pattern {pattern!r}, a range must rise, over {_MOST_NUMBERS:,} numbers at most."
        )
    return f"0*(?:{'|'.join(str(number) for each in ranges for number in each)})"


def matches(pattern: str, name: str) -> bool:
    return _compile(pattern).search(f".{name}.") is not None


def select(patterns: Patterns, names: Iterable[str]) -> set[str]:
    """Return the names that any of the patterns matches. A pattern that matches nothing is an error."""
    names = list(names)
    chosen: set[str] = set()
    for pattern in as_patterns(patterns):
        found = {name for name in names if matches(pattern, name)}
        if not found:
            raise InputError(f"The pattern {pattern!r} matches no name.{suggest(pattern, names)}")
        chosen |= found
    return chosen


def suggest(wanted: str, names: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that offers names or runs of their parts near `wanted`."""
    length = wanted.count(".") + 1
    candidates: dict[str, None] = {}
    for name in islice(names, _MOST_CANDIDATES):
        parts = name.split(".")
        for start in range(max(1, len(parts) - length + 1)):
            candidates[".".join(parts[start : start + length])] = None
    if near := difflib.get_close_matches(wanted, candidates, n=3, cutoff=0.5):
        return f" Did you mean {' or '.join(map(repr, near))}?"
    return f" Names here include {', '.join(map(repr, islice(candidates, 3)))}." if candidates else ""
