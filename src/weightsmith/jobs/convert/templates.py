"""The names in a rule: whole tensor names with blanks in them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from typing import TypeAlias

Blanks: TypeAlias = Mapping[str, str]

_BLANK = re.compile(r"(\{[A-Za-z_]\w*\}|\*\*?)")
_WILDCARDS = {"*": r"[^.]+", "**": r".+"}
_NUMBER = r"[0-9]{1,9}"


@dataclass(frozen=True)
class Template:
    """`{n}` is a layer's number, `*` stands for text within one part, and `**` for one or more parts.

    A numbered blank is known by its name, and a wildcard by its place among the wildcards.
    """

    text: str
    literals: tuple[str, ...]  # around the blanks
    keys: tuple[str, ...]  # of each blank
    # For each numbered blank, the text before it, which says what it counts: `layers.#.experts.`.
    stacks: Mapping[str, str]
    _pattern: re.Pattern[str]

    @staticmethod
    def parse(text: str) -> "Template":
        tokens = _BLANK.split(text)
        if not text or any(set(literal) & set("{}") for literal in tokens[::2]):
            raise ValueError(f"{text!r} is not a name. Write a layer's number as {{n}}.")
        wildcards = count()
        keys: list[str] = []
        stacks: dict[str, str] = {}
        pattern, prefix = re.escape(tokens[0]), tokens[0]
        for blank, literal in zip(tokens[1::2], tokens[2::2], strict=True):
            key = f"wildcard_{next(wildcards)}" if blank in _WILDCARDS else f"number_{blank[1:-1]}"
            pattern += f"(?P={key})" if key in keys else f"(?P<{key}>{_WILDCARDS.get(blank, _NUMBER)})"
            pattern += re.escape(literal)
            keys.append(key)
            if blank not in _WILDCARDS:
                stacks.setdefault(key, prefix)
            prefix += (f"{{{key}}}" if blank in _WILDCARDS else "#") + literal
        return Template(text, tuple(tokens[::2]), tuple(keys), stacks, re.compile(pattern, re.DOTALL))

    def match(self, name: str) -> Blanks | None:
        found = self._pattern.fullmatch(name)
        return found.groupdict() if found else None

    def wildcards(self, blanks: Blanks) -> tuple[tuple[str, str], ...]:
        """Return the blanks that are not numbers."""
        return tuple((key, blanks[key]) for key in self.keys if key in blanks and key not in self.stacks)

    def stacks_for(self, blanks: Blanks) -> list[str]:
        """Return `stacks` with wildcards filled, as `*.layers.` may stand for several of different depths."""
        return [stack.format_map(defaultdict(lambda: "*", blanks)) for stack in self.stacks.values()]

    def fill(self, blanks: Blanks) -> str:
        """Return the name with these blanks filled, and `*` in any other."""
        filled = (blanks.get(key, "*") + text for key, text in zip(self.keys, self.literals[1:], strict=True))
        return self.literals[0] + "".join(filled)
