"""What the verbs that write GGUF share: finding a model's config and tokenizer."""

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.formats.configs import ModelFiles
from weightsmith.formats.gguf.conversion import Conversion, convert_to_gguf
from weightsmith.formats.model import Model
from weightsmith.sources.pretrained import description_of
from weightsmith.sources.source import Source


def conversion_of(source: Source, model: Model, checkpoint: Checkpoint | None = None) -> Conversion:
    """The model as llama.cpp wants it. `checkpoint` stands in for its tensors, if a job has changed them."""
    description = description_of(source, model)
    files = ModelFiles(description.tree, description.folder) if description else ModelFiles(source.tree)
    tensors = model.checkpoint if checkpoint is None else checkpoint
    return convert_to_gguf(tensors, files, source.label)
