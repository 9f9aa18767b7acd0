"""Finding the models among a folder's files."""

from weightsmith.core.errors import InputError
from weightsmith.formats.model import Model
from weightsmith.formats.registry import FORMATS, format_of, is_index, read_model
from weightsmith.formats.shards import INDEX_SUFFIX
from weightsmith.storage.tree import Tree

# Many files that are not weights share these suffixes.
_AMBIGUOUS_SUFFIXES = (".bin", ".ckpt")
_WEIGHT_SUFFIXES = tuple(s for format in FORMATS for s in format.suffixes if s not in _AMBIGUOUS_SUFFIXES)


def find_models(tree: Tree) -> list[Model]:
    """Each model once: its shards and data files are not models of their own.

    A file that is named like weights and cannot be read is an error. Any other such file is no model.
    """
    models: list[Model] = []
    taken: set[str] = set()
    # Indexes and graphs first, as they claim other files.
    for path in sorted(tree.paths(), key=lambda path: not path.lower().endswith((INDEX_SUFFIX, ".onnx"))):
        if path not in taken and (model := _try_reading(tree, path)):
            models.append(model)
            taken.update(model.storages)
    return sorted(models, key=lambda model: model.path)


def is_hidden(path: str) -> bool:
    """Such as Git's own copy of each large file, and the `._` twin that macOS gives a file."""
    return any(part.startswith(".") for part in path.split("/"))


def _try_reading(tree: Tree, path: str) -> Model | None:
    name = "" if is_hidden(path) else path.lower()
    blob = tree.blob(path)
    if name.endswith(_WEIGHT_SUFFIXES) or (name.endswith(INDEX_SUFFIX) and is_index(blob)):
        return read_model(tree, path)
    format = format_of(blob)
    if format is None:
        return None
    try:
        return format.reader.read(tree, path)
    except InputError:
        if name.endswith(_AMBIGUOUS_SUFFIXES):
            raise
        return None
