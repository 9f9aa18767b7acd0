"""`--text`: windows of tokens, spread evenly over a file of any size."""

import codecs
from typing import Any

import numpy as np
import torch

from weightsmith.core.errors import InputError
from weightsmith.storage.locations import Location, locate_file

WINDOW = 512
_MOST_BYTES_PER_TOKEN = 32  # ordinary text has about 4


def read_windows(location: Location, tokenizer: Any, config: Any, tokens: int) -> list[torch.Tensor]:
    """About `tokens` tokens, or all if there are fewer, as [1, length] windows that the model can take."""
    label, text = _read_spread(location, max(1, tokens // WINDOW))
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if len(ids) < 2:
        raise InputError(f"{label} holds too little text: it needs two tokens at the very least.")
    config = config.get_text_config()
    if max(ids) >= getattr(config, "vocab_size", np.inf):
        raise InputError(f"{label} gives token {max(ids):,}, which the model lacks. Use its own tokenizer.")
    opening, closing = _frame(tokenizer)
    limits = (WINDOW, tokenizer.model_max_length, getattr(config, "max_position_embeddings", None))
    length = max(2, min(each for each in limits if each and each > 0) - len(opening) - len(closing))
    starts = range(0, len(ids) - 1, length)
    count = min(len(starts), max(1, round(tokens / length)))
    chosen = (starts[index * len(starts) // count] for index in range(count))
    return [torch.tensor([opening + ids[start : start + length] + closing]) for start in chosen]


def _read_spread(location: Location, parts: int) -> tuple[str, str]:
    """The file's label and its text, or if that is long, evenly spaced parts of it."""
    blob = locate_file(location, "Give one file of UTF-8 text.")
    size = WINDOW * _MOST_BYTES_PER_TOKEN
    is_short = blob.size <= parts * size
    spans = [(0, blob.size)] if is_short else [(part * blob.size // parts, size) for part in range(parts)]
    try:
        # A part may begin or end within a character.
        data = (blob.read(*span).lstrip(bytes(range(0x80, 0xC0))) for span in spans)
        return blob.label, "\n".join(codecs.getincrementaldecoder("utf-8-sig")().decode(d) for d in data)
    except UnicodeDecodeError:
        raise InputError(f"{blob.label} is not UTF-8 text. Convert it, as with iconv.") from None


def _frame(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens that go before and after any text. Some models are lost without them."""
    bare, framed = (tokenizer("a", add_special_tokens=flag)["input_ids"] for flag in (False, True))
    start = next((at for at in range(len(framed)) if framed[at : at + len(bare)] == bare), None)
    return ([], []) if start is None else (framed[:start], framed[start + len(bare) :])
