"""What reading and writing text need of a tokenizer, whichever engine supplies it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

WINDOW = 512


@dataclass(frozen=True, kw_only=True)
class Tokenizer:
    encode: Callable[[str, bool], list[int]]  # a text, and whether to put special tokens around it
    chat: Callable[[list[Any], bool], str] | None  # renders messages, and if asked, the start of a reply
    size: float  # of the model's vocabulary
    ordinary: Sequence[int]  # the tokens that are not special
    ends: Collection[int]  # those that end a text or a turn
    limits: Sequence[int | None]  # on the length of a text, where any is known

    @property
    def window(self) -> int:
        return min([WINDOW, *(each for each in self.limits if each and each > 0)])

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The tokens that go before and after any text."""
        bare, framed = (self.encode("a", flag) for flag in (False, True))
        start = next((at for at in range(len(framed)) if framed[at : at + len(bare)] == bare), None)
        return ([], []) if start is None else (framed[:start], framed[start + len(bare) :])
