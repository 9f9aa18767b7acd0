"""Text that a causal model writes itself, which is calibration data that no user has to find."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TypeAlias

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError, first_line
from weightsmith.core.notes import note
from weightsmith.core.progress import progress
from weightsmith.text.tokenizer import WINDOW, Tokenizer

# Takes the next token of each text, as [rows, 1], and gives the logits that follow, as [rows, vocabulary].
Step: TypeAlias = Callable[[Array], Array]

LENGTH = 256  # many short texts are more varied than a few long ones
_TOP_P = 0.95
_DRAWS = 4
_CHAT_ONE_IN = 4
_PLACEHOLDER = "\x00"  # stands for what the user says, while the chat template is rendered


class Writer(ABC):
    """Samples text from a model, if it `can_write`."""

    def __init__(self, label: str, tokenizer: Tokenizer) -> None:
        self.label, self.tokenizer = label, tokenizer

    @cached_property
    def can_write(self) -> bool:
        return self._is_causal()

    def write(self, tokens: int, seed: int = 0) -> Array:
        """Sample about `tokens` tokens, and return them with one text in each row.

        Each step reads every weight, so as many texts as fit are written at once.
        """
        length = min(self.tokenizer.window, LENGTH, tokens)
        count, rng = max(1, round(tokens / length)), np.random.default_rng(seed)
        prompter, texts = _Prompter(self.tokenizer, rng), np.empty((count, length), np.int64)
        with self._ready(tokens) as at_once:
            batches = np.array_split(np.arange(count), -(-count // at_once))
            with progress("Writing text", len(batches) * (length - 1)) as advance:
                for rows in map(np.ndarray.tolist, batches):
                    prompts, step = list(map(prompter.opening, rows)), self._start(len(rows))
                    texts[rows, 0] = [prompt.popleft() for prompt in prompts]
                    for place in range(1, length):
                        drawn = [self._draw(each, rng) for each in step(texts[rows, place - 1, None])]
                        texts[rows, place] = list(map(prompter.next_token, rows, prompts, drawn))
                        advance(1)
        return texts

    def _draw(self, logits: Array, rng: np.random.Generator) -> int:
        if not np.isfinite(largest := logits.max()):
            raise InputError(f"{self.label} gives NaN or infinity, so it cannot be run. Repair it.")
        return draw_from_nucleus(np.exp(logits - largest), rng)

    @abstractmethod
    def _is_causal(self) -> bool:
        """Return whether it predicts a token from those before it alone, and keeps a cache of them."""

    @abstractmethod
    def _ready(self, tokens: int) -> AbstractContextManager[int]:
        """Keep the model ready to write, and give the number of texts that it may write at once."""

    @abstractmethod
    def _start(self, rows: int) -> Step:
        """Begin `rows` texts with an empty cache, and return the function that decodes a step."""


def as_windows(texts: Array) -> list[Array]:
    rows = max(1, WINDOW // texts.shape[1])
    return [texts[start : start + rows] for start in range(0, len(texts), rows)]


def draw_from_nucleus(odds: Array, rng: np.random.Generator) -> int:
    """Sample with top-p by rejection, which needs no sorting."""
    sums = odds.cumsum()
    for drawn in np.searchsorted(sums, rng.random(_DRAWS, np.float32) * sums[-1]):
        if odds @ (odds > odds[drawn]) < _TOP_P * sums[-1]:
            break
    return int(drawn)


class _Prompter:
    """Starts each text from a random token, or as a user's turn, which the model then writes too."""

    def __init__(self, tokenizer: Tokenizer, rng: np.random.Generator) -> None:
        self._tokenizer, self._rng, chat = tokenizer, rng, ""
        try:
            chat = tokenizer.chat([{"role": "user", "content": _PLACEHOLDER}], True) if tokenizer.chat else ""
        except Exception as error:  # a template is a program, and may raise anything
            note(f"The model's own samples hold no chats, as its template fails: {first_line(error)}.")
        self._user_turn, self._reply = (tokenizer.encode(x, False) for x in chat.partition(_PLACEHOLDER)[::2])
        self._asking: set[int] = set()  # the rows in which the user has not finished

    def opening(self, row: int) -> deque[int]:
        if self._user_turn and row % _CHAT_ONE_IN == _CHAT_ONE_IN - 1:
            self._asking.add(row)
            return deque(self._user_turn)
        ordinary = self._tokenizer.ordinary or [0]
        return deque([*self._tokenizer.frame[0], ordinary[int(self._rng.integers(len(ordinary)))]])

    def next_token(self, row: int, prompt: deque[int], drawn: int) -> int:
        """Return the prompt's next token, or else the one drawn. A text that ends is followed by another."""
        if not prompt and drawn in self._tokenizer.ends:
            if row in self._asking and self._reply:
                self._asking.remove(row)
                prompt.extend(self._reply)
            else:
                prompt.extend([drawn, *self.opening(row)])
        return prompt.popleft() if prompt else drawn
