"""Captions as the five text inputs of an exported GroundingDINO."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.core.extras import require_extra
from weightsmith.storage.locations import locate

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# BERT's ids for [CLS], [SEP], "." and "?". The model was trained with these between phrases.
START, END, PERIOD, QUESTION = SEPARATORS = (101, 102, 1012, 1029)


def text_inputs(captions: Sequence[Sequence[int]]) -> dict[str, Array]:
    """Return the text inputs for a batch of token ids, padded to the longest.

    A token attends only within its phrase, which runs up to and includes the next separator, and its
    position counts from the start of that phrase.
    """
    shape = rows, length = len(captions), max(map(len, captions))
    ids, positions = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    present = np.zeros(shape, bool)
    together = np.tile(np.eye(length, dtype=bool), (rows, 1, 1))
    for row, caption in enumerate(captions):
        ids[row, : len(caption)] = caption
        present[row, : len(caption)] = True
        start = 0
        # A separator in the last column closes no phrase: that is how the model was trained.
        for stop in (np.flatnonzero(np.isin(ids[row, :-1], SEPARATORS)) + 1).tolist():
            together[row, start:stop, start:stop] = True
            positions[row, start:stop] = np.arange(stop - start)
            start = stop
    return {
        "input_ids": ids,
        "attention_mask": present,
        "position_ids": positions,
        "token_type_ids": np.zeros(shape, np.int64),
        "text_token_mask": together,
    }


@lru_cache(maxsize=4)
def load_tokenizer(location: str) -> "Tokenizer":
    """Load a tokenizer.json or vocab.txt, or the one that a folder or `hf:

    ` address holds.
    """
    require_extra("onnx", "Reading a caption", "tokenizers")
    from tokenizers import BertWordPieceTokenizer, Tokenizer

    tree, entry = locate(location)
    name = entry or next(filter(tree.has, ("tokenizer.json", "vocab.txt")), None)
    if name is None:
        raise InputError(f"{location} holds no tokenizer.json or vocab.txt. Give BERT's.")
    path = str(tree.local_path(name))
    try:
        if name.endswith(".json"):
            tokenizer = Tokenizer.from_file(path)
        else:
            tokenizer = Tokenizer.from_str(BertWordPieceTokenizer(path).to_str())
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{path} is not a tokenizer: {error}. Give BERT's.") from error
    if tuple(map(tokenizer.token_to_id, ("[CLS]", "[SEP]", ".", "?"))) != SEPARATORS:
        raise InputError(f"{path} numbers its separators unlike bert-base-uncased. Give that tokenizer.")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
