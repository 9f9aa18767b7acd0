"""Text as windows of tokens: a file's, the model's own, or both."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError, first_line
from weightsmith.core.units import plural
from weightsmith.text.corpus import Corpus
from weightsmith.text.file import WHOLE, Span, TextFile
from weightsmith.text.sampler import Writer, as_windows
from weightsmith.text.tokenizer import WINDOW

_LEAST_CALIBRATED = 8192
_TOKENS_PER_INPUT = 2  # of the widest layer. With fewer vectors than inputs, a Hessian is singular.
EVALUATED_TOKENS = 4096
REFITTED_TOKENS = 8192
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
    read: list[Array]
    own_tokens: int

    @property
    def tokens(self) -> int:
        return self.own_tokens + sum(each.size for each in self.read)

    def windows(self, writer: Writer, seed: int = 0) -> list[Array]:
        return self.read + (as_windows(writer.write(self.own_tokens, seed)) if self.own_tokens else [])


def _writes_own(corpus: Corpus, writer: Writer) -> bool:
    """Say whether calibration takes the model's own samples. Raises if it must, and the model cannot."""
    if corpus.file is not None and not corpus.blend:
        return corpus.blend is None and writer.can_write
    if not writer.can_write:
        remedy = "Give it some with --text FILE" if corpus.file is None else "Leave out --blend"
        raise InputError(f"{writer.label} cannot write its own text. {remedy}.")
    return True


def default_mix(writer: Writer, corpus: Corpus, widest: int) -> Mix:
    """Return the corpus's `tokens`, or else enough for a model whose widest layer has so many inputs."""
    enough = max(_LEAST_CALIBRATED, -(-_TOKENS_PER_INPUT * widest // WINDOW) * WINDOW)
    return calibration_mix(corpus, writer, corpus.tokens or enough)


def calibration_mix(corpus: Corpus, writer: Writer, tokens: int) -> Mix:
    """Return about so many `tokens`, of which a blend takes half from each side."""
    corpus = replace(corpus, blend=_writes_own(corpus, writer))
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


def evaluation_windows(corpus: Corpus, writer: Writer) -> tuple[Corpus, list[Array]]:
    """Return what is really evaluated on, and its windows. The model's own text makes up a shortfall."""
    mix = _evaluation_mix(corpus, writer)
    return mix.corpus, mix.windows(writer, _EVALUATION_SEED)


def _evaluation_mix(corpus: Corpus, writer: Writer) -> Mix:
    if corpus.file is None:
        return calibration_mix(corpus, writer, corpus.tokens or EVALUATED_TOKENS)
    file, least = TextFile.open(corpus.file), _LEAST_NAMED
    _require_text(file, ids := _tokens_of(file, WHOLE, writer, EVALUATED_TOKENS))
    if corpus.span != WHOLE:
        is_seen = file.fingerprint(corpus.span).is_in(file.fingerprint((0.0, corpus.span[0])))
        ids = [] if is_seen else _tokens_of(file, corpus.span, writer, EVALUATED_TOKENS)
        least = _LEAST_HELD_OUT
    distinct = _count_distinct(ids)
    if distinct >= least or not writer.can_write:
        if distinct < _LEAST_TOKENS:
            raise InputError(
                f"Nothing is left to evaluate on: {corpus} is too short, or repeats the rest, and "
                f"{writer.label} cannot write its own text. Give more text, and varied."
            )
        return Mix(corpus, _cut(ids, writer, EVALUATED_TOKENS), 0)
    if distinct < _LEAST_TOKENS:
        return Mix(Corpus(), [], EVALUATED_TOKENS)
    read = _cut(ids, writer, distinct)
    return Mix(replace(corpus, blend=True), read, EVALUATED_TOKENS - sum(each.size for each in read))


def _tokens_of(file: TextFile, span: Span, writer: Writer, tokens: int) -> list[int]:
    """Return the tokens of enough of a span to cut so many `tokens` from."""
    tokenizer = writer.tokenizer
    text = file.read(
        span, max(1, tokens // WINDOW), partial(_chat, tokenizer.chat) if tokenizer.chat else None
    )
    ids = tokenizer.encode(text, False) if text.strip() else []
    if max(ids, default=0) >= tokenizer.size:
        raise InputError(
            f"{file.label} gives token {max(ids):,}, which the model lacks. Use its own tokenizer."
        )
    return ids


def _chat(render: Callable[[list[Any], bool], str], messages: list[Any], where: str) -> str:
    try:
        return render(messages, False)
    except Exception as error:  # a template is a program, and may raise anything
        raise InputError(
            f"{where} does not fit the chat template: {first_line(error)}. Give each message a role and "
            "content."
        ) from error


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


def _cut(ids: list[int], writer: Writer, tokens: int) -> list[Array]:
    """Return about so many `tokens`, as evenly spaced [1, length] windows that the model can take."""
    (opening, closing), window = writer.tokenizer.frame, writer.tokenizer.window
    length = max(2, window - len(opening) - len(closing))
    starts = range(0, len(ids) - 1, max(window, length))  # as llama-perplexity cuts a text
    count = min(len(starts), max(1, round(tokens / length)))
    chosen = (starts[index * len(starts) // count] for index in range(count))
    return [np.array([opening + ids[start : start + length] + closing], np.int64) for start in chosen]
