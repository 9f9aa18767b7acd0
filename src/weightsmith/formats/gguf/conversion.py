"""A transformers model as llama.cpp wants it: tensors, settings and tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass

from gguf import MODEL_TENSOR, TENSOR_NAMES, GGUFValue, GGUFWriter

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.tensor import ArrayTensor
from weightsmith.formats.gguf.config import Folder
from weightsmith.formats.gguf.families import family_of
from weightsmith.formats.gguf.rope import add_rope
from weightsmith.formats.gguf.settings import add_settings, sizes_of
from weightsmith.formats.gguf.tensors import Converted, TensorMapper
from weightsmith.formats.gguf.vocabulary import add_tokenizer
from weightsmith.storage.tree import Tree

__all__ = ["Conversion", "Converted", "convert_to_gguf"]


@dataclass(frozen=True)
class Conversion:
    architecture: str
    tensors: dict[str, Converted]  # by GGUF name, in file order
    notes: list[str]
    left_out: list[str]  # tensors of the checkpoint that the language model does not need
    metadata: Mapping[str, GGUFValue]


def convert_to_gguf(checkpoint: Checkpoint, tree: Tree, folder: str, label: str) -> Conversion:
    """Reads the config and the tokenizer in `folder`, and no weights. Raises if llama.cpp would differ."""
    files = Folder(tree, folder)
    family, config = family_of(files.config("config.json"))
    sizes = sizes_of(family, config)
    notes: list[str] = []
    writer = GGUFWriter(None, family.architecture)  # it only gathers the metadata
    add_settings(writer, family, config, sizes, notes)

    mapper = TensorMapper(checkpoint, family, config, sizes, label)
    tensors = mapper.tensors()
    left_out = mapper.left_out(notes)
    if family.rope_types and (divisors := add_rope(writer, family, config, sizes)) is not None:
        name = f"{TENSOR_NAMES[MODEL_TENSOR.ROPE_FREQS]}.weight"
        tensors[name] = Converted(ArrayTensor(divisors), (), None, False)
    add_tokenizer(writer, files, sizes.vocabulary, label, notes)
    return Conversion(family.architecture, tensors, notes, left_out, writer.kv_data[0])
