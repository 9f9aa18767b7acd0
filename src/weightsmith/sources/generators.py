"""The names that Optimum gives ONNX files, inputs and outputs, and an encoder and decoder as one model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.errors import InputError
from weightsmith.core.tensor import Tensor
from weightsmith.formats.model import Files, Model
from weightsmith.sources.source import Source

GRAPH = "model.onnx"  # of a folder that has only one
ENCODER, DECODER = "encoder_model.onnx", "decoder_model_merged.onnx"
# What follows a graph's name in that of its data file. Clients fetch a folder's by this name alone.
DATA_IN_FOLDER, DATA_OF_FILE = "_data", ".data"
MARK = "weightsmith.cache"  # in the metadata of any graph that we wrote into a folder with its companions

IDS, MASK, POSITIONS, LOGITS = "input_ids", "attention_mask", "position_ids", "logits"
PAST, PRESENT = "past_key_values.", "present."  # then the layer, and `key` or `value`
CROSS = ".encoder."  # in the names of cross-attention's cache, which is made once
ENCODED, STATES, STATES_MASK = "last_hidden_state", "encoder_hidden_states", "encoder_attention_mask"
EMBEDDING = "sentence_embedding"
USES_CACHE = "use_cache_branch"
DECODER_IDS = "decoder_input_ids"  # the decoder's tokens, where they come together with the encoder's inputs
ENCODER_PREFIX, DECODER_PREFIX = "encoder_model.", "decoder_model."

T = TypeVar("T")


@dataclass(kw_only=True)
class Pair(Model):
    """A model that reads with one graph and writes with another. Each name has its graph's prefix."""

    encoder: Model
    decoder: Model

    @property
    def label(self) -> str:
        return self.tree.label

    def tensors_by_node(self) -> Mapping[str, set[str]]:
        return {
            prefix + node: {prefix + name for name in names}
            for prefix, graph in with_prefixes(self.encoder, self.decoder)
            for node, names in graph.tensors_by_node().items()
        }

    def rewrite(self, changes: Mapping[str, Tensor], name: str, *, exposed: bool = False) -> Files:
        raise InputError(f"{self.label} holds two graphs. Pick one with --member.")


def pair_in(source: Source, member: str | None) -> Pair | None:
    """Return the encoder and decoder of a folder that has both, unless `member` picks one."""
    if (
        source.entry
        or source.adapter
        or member is not None
        or not all(map(source.tree.has, (ENCODER, DECODER)))
    ):
        return None
    encoder, decoder = source.model(ENCODER), source.model(DECODER)
    aliases = (
        {name: prefix + first for name, first in graph.checkpoint.aliases.items()}
        for prefix, graph in with_prefixes(encoder, decoder)
    )
    return Pair(
        format=decoder.format,
        tree=source.tree,
        path=DECODER,
        checkpoint=Checkpoint(prefixed(encoder.checkpoint, decoder.checkpoint), aliases=prefixed(*aliases)),
        storages={**encoder.storages, **decoder.storages},
        fixed=prefixed(encoder.fixed, decoder.fixed),
        stored_axes=prefixed(encoder.stored_axes, decoder.stored_axes),
        encoder=encoder,
        decoder=decoder,
    )


def with_prefixes(encoder: T, decoder: T) -> list[tuple[str, T]]:
    return [(ENCODER_PREFIX, encoder), (DECODER_PREFIX, decoder)]


def prefixed(encoders: Mapping[str, T], decoders: Mapping[str, T]) -> dict[str, T]:
    """Join two mappings, giving each name its graph's prefix."""
    parts = with_prefixes(encoders, decoders)
    return {prefix + name: value for prefix, part in parts for name, value in part.items()}


def under(prefix: str, named: Mapping[str, T]) -> dict[str, T]:
    """Return one graph's share of what `prefixed` gives."""
    return {name.removeprefix(prefix): named[name] for name in named if name.startswith(prefix)}
