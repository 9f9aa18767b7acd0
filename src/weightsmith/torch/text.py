"""Text as windows of tokens: a file's, the model's own, or both."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from weightsmith.core.errors import InputError
from weightsmith.core.units import plural
from weightsmith.sources.corpus import Corpus
from weightsmith.sources.text_file import WHOLE, Span, TextFile
from weightsmith.torch.errors import explained
from weightsmith.torch.sampler import WINDOW, Writer, as_windows, special_tokens_around, window_length

_EVALUATED_TOKENS = 4096
_EVALUATION_SEED = 1  # calibration's samples have 0, so the two share none
_RUN = 8  # tokens in a row, which seldom come twice by chance
# These count tokens that are not repeats.
_LEAST_TOKENS = 32
_LEAST_NAMED = 128  # to evaluate on alone, if the user chose that very text
_LEAST_HELD_OUT = 1024  # and if it is the end of the text that they gave to calibrate on


@dataclass(frozen=True)
class Mix:
    """Windows of a file, and how many tokens the model is to write besides, as `corpus` describes."""

    corpus: Corpus
    read: list[torch.Tensor]
    own_tokens: int

    def windows(self, writer: Writer, seed: int = 0) -> list[torch.Tensor]:
        return self.read + (as_windows(writer.write(self.own_tokens, seed)) if self.own_tokens else [])


def writes_own(corpus: Corpus, writer: Writer) -> bool:
    """Say whether calibration takes the model's own samples. Raises if it must, and the model cannot."""
    if corpus.file is not None and not corpus.blend:
        return corpus.blend is None and writer.can_write
    if not writer.can_write:
        remedy = "Give it some with --text FILE" if corpus.file is None else "Leave out --blend"
        raise InputError(f"{writer.label} cannot write its own text. {remedy}.")
    return True


def calibration_mix(corpus: Corpus, writer: Writer, tokens: int) -> Mix:
    """Return about so many `tokens`, of which a blend takes half from each side."""
    corpus = replace(corpus, blend=writes_own(corpus, writer))
    if corpus.file is None:
        return Mix(corpus, [], tokens)
    own_tokens, file = max(2, tokens // 2) if corpus.blend else 0, TextFile.open(corpus.file)
    ids = _tokens_of(file, corpus.span, writer, tokens - own_tokens)
    distinct = _require_text(file, ids)
    if not own_tokens and distinct < min(len(ids) // 4, WINDOW):
        raise InputError(
            f"{file.label} repeats the same {distinct} tokens or so, which is too little to calibrate on "
            "alone. Give varied text."
        )
    return Mix(corpus, _cut(ids, writer, tokens - own_tokens), own_tokens)


def evaluation_windows(corpus: Corpus, writer: Writer) -> tuple[Corpus, list[torch.Tensor]]:
    """Return what is really evaluated on, and its windows. The model's own text makes up a shortfall."""
    mix = _evaluation_mix(corpus, writer)
    return mix.corpus, mix.windows(writer, _EVALUATION_SEED)


def _evaluation_mix(corpus: Corpus, writer: Writer) -> Mix:
    if corpus.file is None:
        return calibration_mix(corpus, writer, _EVALUATED_TOKENS)
    file, least = TextFile.open(corpus.file), _LEAST_NAMED
    _require_text(file, ids := _tokens_of(file, WHOLE, writer, _EVALUATED_TOKENS))
    if corpus.span != WHOLE:
        is_seen = file.fingerprint(corpus.span).is_in(file.fingerprint((0.0, corpus.span[0])))
        ids = [] if is_seen else _tokens_of(file, corpus.span, writer, _EVALUATED_TOKENS)
        least = _LEAST_HELD_OUT
    distinct = _count_distinct(ids)
    if distinct >= least or not writer.can_write:
        if distinct < _LEAST_TOKENS:
            raise InputError(
                f"Nothing is left to evaluate on: {corpus} is too short, or repeats the rest, and "
                f"{writer.label} cannot write its own text. Give more text, and varied."
            )
        return Mix(corpus, _cut(ids, writer, _EVALUATED_TOKENS), 0)
    if distinct < _LEAST_TOKENS:
        return Mix(Corpus(), [], _EVALUATED_TOKENS)
    read = _cut(ids, writer, distinct)
    return Mix(replace(corpus, blend=True), read, _EVALUATED_TOKENS - sum(each.numel() for each in read))


def _tokens_of(file: TextFile, span: Span, writer: Writer, tokens: int) -> list[int]:
    """Return the tokens of enough of a span to cut so many `tokens` from."""
    tokenizer = writer.tokenizer
    template = partial(_chat, tokenizer) if tokenizer.chat_template else None
    text = file.read(span, max(1, tokens // WINDOW), template)
    ids: list[int] = (
        tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"] if text.strip() else []
    )
    if max(ids, default=0) >= getattr(writer.config, "vocab_size", np.inf):
        raise InputError(
            f"{file.label} gives token {max(ids):,}, which the model lacks. Use its own tokenizer."
        )
    return ids


def _chat(tokenizer: Any, messages: list[Any], where: str) -> str:
    with explained(f"{where} does not fit the chat template", "Give each message a role and content."):
        return str(tokenizer.apply_chat_template(messages, tokenize=False))


def _require_text(file: TextFile, ids: Sequence[int]) -> int:
    """Return the number of tokens that are not repeats. Raises if that is a handful."""
    if (distinct := _count_distinct(ids)) >= _LEAST_TOKENS:
        return distinct
    if len(ids) >= _LEAST_TOKENS:
        cause = "it repeats the same few tokens"
    elif ids:
        cause = f"it has only {plural(len(ids), 'token')}"
    else:
        cause = "each line's `text` or `messages` is empty" if file.is_json_lines() else "it is blank"
    raise InputError(f"{file.label} holds too little text: {cause}. Give a few pages of varied text or more.")


def _count_distinct(ids: Sequence[int]) -> int:
    return len({tuple(ids[at : at + _RUN]) for at in range(len(ids))})


def _cut(ids: list[int], writer: Writer, tokens: int) -> list[torch.Tensor]:
    """Return about so many `tokens`, as evenly spaced [1, length] windows that the model can take."""
    opening, closing = special_tokens_around(writer.tokenizer)
    length = max(2, window_length(writer.tokenizer, writer.config) - len(opening) - len(closing))
    starts = range(0, len(ids) - 1, length)
    count = min(len(starts), max(1, round(tokens / length)))
    chosen = (starts[index * len(starts) // count] for index in range(count))
    return [torch.tensor([opening + ids[start : start + length] + closing]) for start in chosen]
