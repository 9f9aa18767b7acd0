"""Which of llama.cpp's built-in tokenizers follows the rules in a tokenizer.json.

A GGUF file holds only a name for its rules. They are matched whole, and the vocabulary plays no part, so a
fine-tune with added tokens is recognised and a tokenizer that differs in one rule is not.
"""

import json
from dataclasses import dataclass
from typing import Any

from weightsmith.core.errors import InputError
from weightsmith.formats.gguf.config import Config

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes one


@dataclass(frozen=True)
class Builtin:
    """One of llama.cpp's built-in tokenizers."""

    model: str  # llama.cpp's names: "gpt2" for byte-level BPE, "llama" for SentencePiece
    pre_tokenizer: str
    adds_space: bool = False
    caveat: str | None = None

    @property
    def is_sentencepiece(self) -> bool:
        return self.model == "llama"


def _bytes(*, use_regex: bool) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex}


def _split(regex: str) -> list[dict[str, Any]]:
    split = {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
    return [split, _bytes(use_regex=False)]


def _metaspace(scheme: str) -> dict[str, Any]:
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}


_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = _split(_WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES)
_QWEN2 = _split(_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES)
_TEKKEN = _split(
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
)
_DIGITS = {"type": "Digits", "individual_digits": True}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
# It comes after the spaces have been replaced, and so finds none.
_IDLE_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
_FALLBACK, _WHOLE_WORDS = {"type": "BPE", "byte_fallback": True}, {"type": "BPE", "ignore_merges": True}
_BPE = {"type": "BPE"}

_NO_NFC = "llama.cpp does not compose accents (NFC) as this tokenizer does. Most text is already composed."
_MORE_SPACES = (
    "llama.cpp puts a space before the text and after each special token, as SentencePiece does. "
    "This tokenizer leaves some of those out."
)

# The steps of the normalizer, then those of the pre-tokenizer, then the model's options.
_KNOWN: list[tuple[list[dict[str, Any]], Builtin]] = [
    ([_bytes(use_regex=True), _BPE], Builtin("gpt2", "gpt-2")),
    ([_DIGITS, _bytes(use_regex=True), _BPE], Builtin("gpt2", "smollm")),
    ([*_LLAMA3, _WHOLE_WORDS], Builtin("gpt2", "llama-bpe")),
    ([*_LLAMA3, _BPE], Builtin("gpt2", "smaug-bpe")),
    ([*_TEKKEN, _WHOLE_WORDS], Builtin("gpt2", "tekken")),
    ([*_QWEN2, _BPE], Builtin("gpt2", "qwen2")),
    ([{"type": "NFC"}, *_QWEN2, _BPE], Builtin("gpt2", "qwen2", caveat=_NO_NFC)),
    ([{"type": "Prepend", "prepend": SPACE}, _MARK_SPACES, _FALLBACK], Builtin("llama", "default", True)),
    ([_metaspace("first"), _FALLBACK], Builtin("llama", "default", True, _MORE_SPACES)),
    ([_metaspace("always"), _FALLBACK], Builtin("llama", "default", True, _MORE_SPACES)),
    ([_metaspace("never"), _FALLBACK], Builtin("llama", "default")),
    ([_MARK_SPACES, _FALLBACK], Builtin("llama", "default")),
    ([_MARK_SPACES, _IDLE_SPLIT, _FALLBACK], Builtin("llama", "default")),
]
_MODEL_OPTIONS = (
    "byte_fallback",
    "ignore_merges",
    "dropout",
    "continuing_subword_prefix",
    "end_of_word_suffix",
)


def rules_of(tokenizer: Config) -> Builtin:
    model = tokenizer.section("model")
    kind = model.get("type") or ("BPE" if "merges" in model.fields else None)  # early files name none
    steps = [
        *steps_of(tokenizer.get("normalizer")),
        *steps_of(tokenizer.get("pre_tokenizer")),
        {"type": kind} | {key: model.get(key) for key in _MODEL_OPTIONS if model.get(key)},
    ]
    for known, rules in _KNOWN:
        if steps == known:
            return rules
    raise InputError(
        f"{tokenizer.label} has rules that match none of the supported tokenizers: "
        f"{json.dumps(steps, ensure_ascii=False)[:1000]}. Those of GPT-2, SmolLM, Llama 3, Tekken and Qwen2 "
        "are supported, and SentencePiece BPE as in Llama 2, Mistral and Gemma."
    )


def steps_of(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Return a stage of a tokenizer as a flat list of steps, less what has no effect on the tokens."""
    if not stage:
        return []
    if stage["type"] == "Sequence":
        (inner,) = (value for value in stage.values() if isinstance(value, list))
        return [step for each in inner for step in steps_of(each)]
    if stage["type"] == "ByteLevel":
        return [{"use_regex": True} | {key: value for key, value in stage.items() if key != "trim_offsets"}]
    return [stage]
