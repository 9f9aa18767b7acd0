"""Samples for an encoder and its decoder, made from those that the user gave for the encoder."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.core.progress import announced
from weightsmith.formats.configs import ModelFiles
from weightsmith.onnx.runtime.cache import Feeds
from weightsmith.onnx.runtime.chains import Chain
from weightsmith.onnx.runtime.samples import Samples
from weightsmith.sources.generators import DECODER_IDS
from weightsmith.sources.inputs import Inputs
from weightsmith.storage.spill import Spill

_MOST_TOKENS = 64


def with_decoder_ids(inputs: Inputs, chain: Chain) -> Inputs:
    """Give samples with no `decoder_input_ids` those that the model writes."""
    samples = Samples(inputs, chain)
    batches = announced("Generating", samples.batches(), samples.count, lambda each: each.count)
    completed = (
        each.feeds if DECODER_IDS in each.feeds else {**each.feeds, DECODER_IDS: _written(chain, each.feeds)}
        for each in batches
    )
    return _kept(inputs, completed)


def for_decoder(inputs: Inputs, chain: Chain) -> Inputs:
    """Return the decoder's own inputs, for samples that have `decoder_input_ids`."""
    samples = Samples(inputs, chain)
    batches = announced("Encoding", samples.batches(), samples.count, lambda each: each.count)
    return _kept(inputs, (chain.for_decoder(batch.feeds) for batch in batches))


def _kept(inputs: Inputs, runs: Iterable[Feeds]) -> Inputs:
    spill = Spill()
    return replace(inputs, made=[{name: spill.keep(each) for name, each in feeds.items()} for feeds in runs])


def _written(chain: Chain, feeds: Feeds) -> Array:
    """Generate tokens greedily, until every row has ended."""
    assert chain.decoder.file
    setting = ModelFiles.beside(chain.decoder.file).generation_setting
    first, last = setting("decoder_start_token_id"), setting("eos_token_id")
    if not isinstance(first, int):
        raise InputError(
            f"No config of {chain.label} gives `decoder_start_token_id`, so it cannot write its own tokens. "
            f"Add {DECODER_IDS!r} to the inputs."
        )
    most = min(_MOST_TOKENS, setting("max_target_positions", "max_position_embeddings") or _MOST_TOKENS)
    ids = [np.full((len(feeds[chain.encoder.inputs[0].name]), 1), first)]
    decoding = chain.decoder.decoding(chain.for_decoder({**feeds, DECODER_IDS: ids[0]}))
    while len(ids) < most and not np.isin(token := decoding.step(ids[-1]).argmax(-1), last).all():
        ids.append(token)
    return np.hstack(ids)
