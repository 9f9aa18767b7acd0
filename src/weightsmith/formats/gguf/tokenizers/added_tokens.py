"""The tokens that are matched whole, and where llama.cpp matches them otherwise than transformers."""

from collections.abc import Iterator

from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.core.units import some_of
from weightsmith.formats.gguf.tokenizers.rules import Builtin
from weightsmith.formats.tokenizer import Token, TokenizerFiles


def added_tokens(tokenizer: TokenizerFiles, rules: Builtin, rows: int) -> list[Token]:
    """Return the added tokens that have one of the embedding's `rows`. Raises if a learnt one has none."""
    learnt = {id: text for text, id in tokenizer.vocabulary.items()}
    if (needed := max(learnt) + 1) > rows:
        raise InputError(
            f"{tokenizer.label} has {needed:,} tokens, and the model's embedding only {rows:,}. "
            "Give the tokenizer that belongs to this model."
        )
    for text, token in tokenizer.added.items():
        if learnt.get(id := token["declared_id"], text) != text and text not in tokenizer.vocabulary:
            raise InputError(
                f"{tokenizer.label} and its added tokens give the id {id} to both {learnt[id]!r} and "
                f"{text!r}. A token that is renamed must be so in the vocabulary too."
            )
    added = {text: token for text, token in tokenizer.added.items() if token["id"] < rows}
    if moved := [
        f"{text} is {each['id']}" for text, each in added.items() if each["id"] != each["declared_id"]
    ]:
        note(f"As in transformers, added tokens do not have the ids that their files give: {some_of(moved)}.")
    if beyond := [text for text in tokenizer.added if text not in added]:
        note(f"These added tokens have no row in the embedding, and were left out: {some_of(beyond)}.")

    options = ["lstrip", "single_word"] + ["rstrip"] * (not rules.strips_as_phi3)
    if rules.adds_space and not rules.caveat:  # a normalizer does that, and so to these tokens too
        options.append("normalized")
    if odd := [text for text, token in added.items() if any(map(token.get, options))]:
        note(f"llama.cpp treats the spaces around these added tokens differently: {some_of(odd)}.")
    return list(added.values())


def note_overlaps(tokenizer: TokenizerFiles, tokens: list[str]) -> None:
    """Note each text in which llama.cpp, which takes the longest token first, finds other tokens."""
    normalized = {text for text in tokens if tokenizer.added.get(text, {}).get("normalized")}
    if texts := [repr(text) for text in dict.fromkeys(_split_otherwise(tokens, normalized))]:
        note(
            "Some added tokens overlap. llama.cpp takes the longest first and transformers does not, so they "
            f"split these texts differently, and no file can change that: {some_of(texts, 4)}."
        )


def _split_otherwise(tokens: list[str], normalized: set[str]) -> Iterator[str]:
    """transformers takes the leftmost token, but first all those that are not `normalized`."""

    def size(text: str) -> int:
        return len(text.encode())

    every, by_size = set(tokens), sorted(tokens, key=size)
    longest_from = {text[:cut]: text for text in by_size for cut in range(1, len(text))}
    for first in tokens:
        for cut in range(1, len(first)):
            if not (second := longest_from.get(first[cut:])):
                continue
            text = first[:cut] + second
            leftmost = next(text[:end] for end in range(len(text), 0, -1) if text[:end] in every)
            if (first in normalized) == (second in normalized):
                differs = leftmost != second and size(leftmost) <= size(second)
            else:
                differs = size(first) >= size(second) if first in normalized else size(first) <= size(second)
            if differs:
                yield text
        if first in normalized:
            parts = (first[start:end] for end in range(len(first) + 1) for start in range(end))
            if any(part in every and part not in normalized for part in parts):
                yield first
