"""What a family of models tells the converter. Each family is one file in `families/`."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator
from functools import cached_property
from typing import Any, ClassVar

from gguf import MODEL_TENSOR, GGUFWriter

from weightsmith.core.dtypes import Array
from weightsmith.core.limits import MAX_TENSORS, check_limit
from weightsmith.formats.gguf.config import Config
from weightsmith.formats.gguf.experts import Experts
from weightsmith.formats.gguf.parts import Part

TANH_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")  # transformers' names for llama.cpp's GELU
FULL = "full_attention"
THROUGH_LLAMA_CPP = (
    "If llama.cpp runs the model, go through its converter: `python convert_hf_to_gguf.py FOLDER --outfile "
    "floats.gguf`, and then `weightsmith quantize floats.gguf -o model.gguf`."
)


class Family(ABC):
    """A model of one family. It refuses a config that llama.cpp would run otherwise than transformers."""

    architecture: str  # llama.cpp's name
    defaults: ClassVar[dict[str, Any]]  # transformers' values for what a config leaves out
    fixed: ClassVar[dict[str, Any]]  # for each setting that llama.cpp does not read, the values that it runs
    setting_names: ClassVar[dict[str, str]] = {}  # where they are not transformers' usual ones
    has_head = True  # or else llama.cpp always uses the embedding as the head
    embedding_name = "embed_tokens"
    blocks_name = "layers"
    buffers: tuple[str, ...] = ()  # older checkpoints hold these, though the model computes them
    shown_tokens: tuple[str, ...] = ()  # special ones, which llama.cpp's parser of chats must see

    def __init__(self, config: Config, names: Container[str]) -> None:
        self.names = names  # of the checkpoint's tensors
        self.config = config.over({key: values[0] for key, values in self.fixed.items()} | self.defaults)
        for key, values in self.fixed.items():
            self.config.require(key, values)
        self.config.require("is_causal", [True, None])  # transformers reads it in every family

        def count(key: str, default: int | None = None) -> int:
            return self.config.count(self.setting_names.get(key, key), default)

        self.vocabulary = count("vocab_size")
        self.context = count("max_position_embeddings")
        self.blocks = count("num_hidden_layers")
        self.width = count("hidden_size")
        self.inner = count("intermediate_size", 4 * self.width)
        self.heads = count("num_attention_heads")
        self.key_value_heads = count("num_key_value_heads", self.heads)
        self.head_size = count("head_dim", self.width // self.heads)
        experts = self.experts.count if self.experts else 1
        check_limit(self.blocks * experts, MAX_TENSORS, "count of layers", config.label)
        self.settle()

    def settle(self) -> None:  # noqa: B027
        """Read whatever else the family's sizes depend on."""

    @cached_property
    def experts(self) -> Experts | None:
        return None

    @abstractmethod
    def block(self, number: int) -> Iterator[Part]:
        """Yield the parts of one block, named from within it."""

    @abstractmethod
    def outside_blocks(self) -> Iterator[Part]:
        """Yield the other parts, but for the token embedding and the head."""

    def predictor(self) -> Iterator[Part]:
        """Yield the parts of a last block that predicts a further token, under their whole names."""
        yield from ()

    def period(self, usual: str, key: str, default: int) -> int:
        """Return in how many layers one has full attention. It follows the others, of the `usual` kind."""
        if (kinds := self.config.get("layer_types")) is None:
            return self.config.count(key, default)
        for period in range(1, self.blocks + 2):
            if kinds == layer_types(usual, period, self.blocks):
                return period
        raise self.config.refusal("layer_types", f"equal runs of {usual}, each followed by one {FULL}")

    def context_length(self) -> int:
        """Return the number of tokens up to which llama.cpp gives the model's outputs."""
        return self.context

    def add_metadata(self, writer: GGUFWriter) -> None:
        writer.add_vocab_size(self.vocabulary)
        writer.add_context_length(self.context_length())
        writer.add_block_count(self.blocks + (predicts := any(self.predictor())))
        writer.add_embedding_length(self.width)
        writer.add_head_count(self.heads)
        self.add_sizes(writer)
        if predicts:
            writer.add_nextn_predict_layers(1)
        if self.experts:
            self.experts.add_metadata(writer)

    def add_sizes(self, writer: GGUFWriter) -> None:
        """Write those that may differ between blocks."""
        writer.add_feed_forward_length(self.inner)
        writer.add_head_count_kv(self.key_value_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)

    def add_rope(self, writer: GGUFWriter) -> dict[MODEL_TENSOR, Array]:
        """Write any rotary embedding's metadata, and return what llama.cpp takes of it as tensors."""
        return {}


def layer_types(usual: str, period: int, blocks: int) -> list[str]:
    return [usual if (block + 1) % period else FULL for block in range(blocks)]
