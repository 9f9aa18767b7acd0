"""A transformers model as llama.cpp wants it: tensors, settings and tokenizer."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from gguf import TENSOR_NAMES, GGUFWriter, WriterState

from weightsmith.core.blob import BytesBlob
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.core.tensor import ArrayTensor
from weightsmith.formats.configs import CONFIG, ModelFiles
from weightsmith.formats.gguf.config import Config
from weightsmith.formats.gguf.families import family_of
from weightsmith.formats.gguf.general import add_licence, add_name, add_sampling
from weightsmith.formats.gguf.header import Header
from weightsmith.formats.gguf.parts import Converted
from weightsmith.formats.gguf.pooling import pooling_of
from weightsmith.formats.gguf.tensors import TensorMapper
from weightsmith.formats.gguf.tokenizers.vocabulary import add_tokenizer
from weightsmith.formats.modules import TOWER


@dataclass(frozen=True)
class Conversion:
    tensors: dict[str, Converted]  # by GGUF name, in file order
    left_out: list[str]  # tensors of the checkpoint that the language model does not need
    header: Header  # whose metadata the file gets

    def setting(self, key: str) -> int:
        """Return one of the architecture's numbers, such as block_count, or 0 if it has none."""
        metadata = self.header.metadata
        text = metadata.get(f"{metadata.get('general.architecture')}.{key}", "")
        return int(text) if text.isdecimal() else 0


class MetadataWriter(GGUFWriter):
    """Writes to memory, where the package would open a local file."""

    def __init__(self, architecture: str) -> None:
        super().__init__(None, architecture)
        self._buffer = io.BytesIO()

    def open_output_file(self, path: Path | None = None) -> None:
        self.fout, self.state = [cast(Any, self._buffer)], WriterState.EMPTY

    def header(self) -> Header:
        self.write_header_to_file()
        self.write_kv_data_to_file()
        return Header(BytesBlob("The metadata", self._buffer.getvalue()))


def convert_to_gguf(checkpoint: Checkpoint, files: ModelFiles, label: str, name: str) -> Conversion:
    """Return the model as llama.cpp wants it, lazily. Raises if it would run wrongly there."""
    if not files.has(CONFIG):
        raise InputError(
            f"{label} has no {CONFIG} beside its weights. GGUF is written from a transformers model, "
            "with its config and its tokenizer."
        )
    family = family_of(Config.read(files, CONFIG), checkpoint)
    writer = MetadataWriter(family.architecture)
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
    if any(map(TOWER.match, left_out := mapper.left_out())):
        note("Only the language model was written. For images or sound, add the model's --mmproj file.")
    rules = add_tokenizer(writer, files, family, label, is_embedder=bool(pooling))
    add_name(writer, name, rules.strips_as_phi3)
    return Conversion(tensors, left_out, writer.header())
