"""The steps that cut a text into pieces before any merging, compared by what they do to probe texts."""

import itertools
import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

Step = dict[str, Any]  # as tokenizer.json has it

# Each kind of letter, mark, digit, space and sign that some rule treats apart from the others.
_KINDS = "aZsé\u01c5\u02b0中\u0301" + "7²\u0663" + " \t\n\r\u00a0" + "'./_$▁🙂\x01"
_CONTRACTIONS = "s t re ve m ll d n y em"
_RUNS = (*range(1, 13), 33, 600)


@dataclass(frozen=True)
class Steps:
    normalizers: list[Step]
    pre_tokenizers: list[Step]

    def act_as(self, known: "Steps") -> bool:
        """Say whether both give the same pieces of every probe, as the tokenizers library runs them."""
        if any(step["type"] == "Precompiled" for step in self.normalizers):  # it panics at a bad table
            return False
        try:
            pair = self._tokenizer(), known._tokenizer()
        except Exception:  # it raises nothing narrower at a step that it cannot read
            return False
        probes = itertools.chain(probe_texts(), self._own_probes())
        return all(_pieces(pair[0], text) == _pieces(pair[1], text) for text in probes)

    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        fields = {
            "normalizer": {"type": "Sequence", "normalizers": self.normalizers},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": self.pre_tokenizers},
            "model": {"type": "BPE", "vocab": {}, "merges": []},
        }
        return Tokenizer.from_str(json.dumps(fields))

    def _own_probes(self) -> Iterator[str]:
        """Yield the words that the steps look for, which no fixed probe could foresee."""
        for step in (*self.normalizers, *self.pre_tokenizers):
            for pattern in step.get("pattern", {}).values():
                words = re.sub(r"\\[a-zA-Z](\{\w+\})?|[\\?*+()\[\]^$]", "", pattern).split("|")
                yield from (each for word in (pattern, *words) for each in (word, f"{word}a a{word} {word}1"))


def steps_of(stage: Step | None) -> list[Step]:
    """Return a stage of a tokenizer as a flat list of steps, with what has no effect on tokens made equal."""
    if not stage:
        return []
    if stage["type"] == "Sequence":
        (inner,) = (value for value in stage.values() if isinstance(value, list))
        return [step for each in inner for step in steps_of(each)]
    if stage["type"] == "ByteLevel":
        return [{"use_regex": True} | stage | {"trim_offsets": True}]
    return [stage]


def probe_texts() -> Iterator[str]:
    """Yield texts that tell rules apart, the cheapest first."""
    words = [case(end) for end in _CONTRACTIONS.split() for case in (str.lower, str.upper, str.title)]
    yield " ".join(f"It{mark}{word}x {mark}{word}" for word in words for mark in "'\u2019")
    yield from map("".join, itertools.product(("", *_KINDS), _KINDS))  # as a text starts, and as it ends
    for kind in _KINDS:
        yield "".join(f"x{kind * length}x.{kind * length}1" for length in _RUNS)
    yield "".join(map("".join, itertools.product(_KINDS, repeat=3)))
    yield "".join(map("".join, itertools.product("aZ1 \n.'", repeat=4)))
    yield "".join(f"a{c}{c}1{c} {c}.{c}\n" for c in map(chr, range(256)))
    yield _many_characters()


@cache
def _many_characters() -> str:
    """Return a text of the characters in the basic plane, with a sample of ideographs and private ones."""
    codes = (code for code in range(0x10000) if not 0x3400 < code < 0xF900 or code % 64 == 0)
    return "".join(f"1{c}a{c}" for c in map(chr, codes) if unicodedata.category(c) not in ("Cs", "Cn"))


def _pieces(tokenizer: Any, text: str) -> list[str]:
    normal = tokenizer.normalizer.normalize_str(text)
    return [piece for piece, _ in tokenizer.pre_tokenizer.pre_tokenize_str(normal) if piece]
