"""A transformers model as llama.cpp wants it: tensors, settings and tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass

from gguf import TENSOR_NAMES, GGUFValue, GGUFWriter

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.errors import InputError
from weightsmith.core.tensor import ArrayTensor
from weightsmith.formats.configs import CONFIG, ModelFiles
from weightsmith.formats.gguf.config import Config
from weightsmith.formats.gguf.families import family_of
from weightsmith.formats.gguf.general import add_licence, add_name, add_sampling
from weightsmith.formats.gguf.parts import Converted
from weightsmith.formats.gguf.pooling import pooling_of
from weightsmith.formats.gguf.tensors import TensorMapper
from weightsmith.formats.gguf.tokenizers.vocabulary import add_tokenizer

__all__ = ["Conversion", "Converted", "convert_to_gguf"]


@dataclass(frozen=True)
class Conversion:
    architecture: str
    tensors: dict[str, Converted]  # by GGUF name, in file order
    left_out: list[str]  # tensors of the checkpoint that the language model does not need
    metadata: Mapping[str, GGUFValue]


def convert_to_gguf(checkpoint: Checkpoint, files: ModelFiles, label: str, name: str) -> Conversion:
    """Return the model as llama.cpp wants it, lazily. Raises if it would run wrongly there."""
    if not files.has(CONFIG):
        raise InputError(
            f"{label} has no {CONFIG} beside its weights. GGUF is written from a transformers model, "
            "with its config and its tokenizer."
        )
    family = family_of(Config.read(files, CONFIG))
    writer = GGUFWriter(None, family.architecture)  # it only gathers the metadata
    add_name(writer, name)
    add_licence(writer, files)
    add_sampling(writer, files)
    if pooling := pooling_of(files):
        writer.add_pooling_type(pooling)
    family.add_metadata(writer)
    computed = family.add_rope(writer)

    mapper = TensorMapper(checkpoint, family, label)
    tensors = mapper.tensors(needs_head=not pooling)
    for target, values in computed.items():
        tensors[f"{TENSOR_NAMES[target]}.weight"] = Converted(ArrayTensor(values), ())
    left_out = mapper.left_out()
    add_tokenizer(writer, files, family.vocabulary, label, is_embedder=bool(pooling))
    return Conversion(family.architecture, tensors, left_out, writer.kv_data[0])
