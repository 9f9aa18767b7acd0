"""An encoder and its decoder, run as one model."""

from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.formats.model import Model
from weightsmith.onnx.runtime.cache import Feeds
from weightsmith.onnx.runtime.sessions import ModelInput, Session
from weightsmith.sources.generators import DECODER_IDS, ENCODED, IDS, LOGITS, MASK, STATES, STATES_MASK, Pair

_TOKENS = ModelInput(DECODER_IDS, np.dtype(np.int64), ("batch_size", "decoder_sequence_length"))


class Chain:
    """It takes the encoder's inputs and `decoder_input_ids`, and gives the logits."""

    def __init__(self, label: str, encoder: Session, decoder: Session) -> None:
        if ENCODED not in encoder.output_names or decoder.cache is None:
            raise InputError(
                f"The graphs of {label} do not have the inputs and outputs that `export --cache` gives them. "
                "Pick one with --member."
            )
        self.label, self.encoder, self.decoder = label, encoder, decoder
        self.is_random, self.threads = encoder.is_random or decoder.is_random, encoder.threads

    def starts_empty(self, given: Collection[str]) -> bool:
        return True

    def inputs_from(self, given: Collection[str]) -> list[ModelInput]:
        return [*self.encoder.inputs, *([_TOKENS] if DECODER_IDS in given else [])]

    def outputs_from(self, given: Collection[str]) -> list[str]:
        return [LOGITS]

    def for_decoder(self, feeds: Feeds) -> dict[str, Array]:
        return _handed_over(feeds, self.encoder.run(feeds))

    def run(self, feeds: Feeds) -> dict[str, Any]:
        return self.decoder.run(self.for_decoder(feeds), [LOGITS])

    def timed(self, feeds: Feeds) -> tuple[dict[str, Any], float]:
        encoded, reading = self.encoder.timed(feeds)
        outputs, writing = self.decoder.timed(_handed_over(feeds, encoded))
        return outputs, reading + writing

    def timed_by_token(self, feeds: Feeds) -> tuple[dict[str, Any], float]:
        """Return the outputs and the seconds for a token, with its share of the encoder's time."""
        encoded, reading = self.encoder.timed(feeds)
        outputs, step = self.decoder.timed_by_token(_handed_over(feeds, encoded))
        return outputs, step + reading / feeds[DECODER_IDS].shape[1]


Runnable: TypeAlias = Session | Chain


def start(model: Model, threads: int | None) -> Runnable:
    return chain_of(model, threads) if isinstance(model, Pair) else Session(model, threads=threads)


def chain_of(pair: Pair, threads: int | None) -> Chain:
    return Chain(pair.label, Session(pair.encoder, threads=threads), Session(pair.decoder, threads=threads))


def _handed_over(feeds: Feeds, encoded: Feeds) -> dict[str, Array]:
    states = encoded[ENCODED]
    mask = feeds[MASK] if MASK in feeds else np.ones(states.shape[:2], np.int64)
    return {IDS: feeds[DECODER_IDS], STATES: states, STATES_MASK: mask}
