"""Finding the models among a folder's files."""

from dataclasses import dataclass, field

from weightsmith.core.errors import InputError, UnfamiliarError
from weightsmith.core.shard_names import is_index_name
from weightsmith.formats.model import Model
from weightsmith.formats.part_names import may_name_others, may_own_others
from weightsmith.formats.registry import format_of, is_foreign_model, is_index, read_as, read_model
from weightsmith.formats.shards import StaleIndexError
from weightsmith.formats.table import AMBIGUOUS_SUFFIXES, SURE_SUFFIXES
from weightsmith.storage.tree import Tree


@dataclass(frozen=True)
class Findings:
    models: list[Model] = field(default_factory=list)
    unread: dict[str, str] = field(default_factory=dict)  # for each sound file that we cannot read, why


def find_models(tree: Tree) -> Findings:
    """Return each model once: its shards and data files are not models of their own.

    A file that is named like weights and is damaged is an error. Any other damaged file is no model.
    """
    found = Findings()
    taken: set[str] = set()
    # Indexes and graphs first, as they claim other files.
    for path in sorted(tree.paths(), key=lambda path: not may_own_others(path)):
        try:
            if path not in taken and (model := _try_reading(tree, path)):
                found.models.append(model)
                taken.update(model.storages)
        except UnfamiliarError as error:
            found.unread[path] = str(error)
    found.models.sort(key=lambda model: model.path)
    return found


def find_model(tree: Tree, entry: str) -> Findings:
    """Return the one model whose main file is `entry`, or else why it cannot be read."""
    try:
        return Findings([read_model(tree, entry)])
    except UnfamiliarError as error:
        blob = tree.blob(entry)
        format = format_of(blob)
        has_others = may_name_others(entry) or is_index(blob) or (format and format.has_graph)
        if has_others and not isinstance(error, StaleIndexError):  # which we could not list, and would lose
            raise InputError(f"{error} To pack it as it is, name its folder.") from None
        return Findings(unread={entry: str(error)})


def is_hidden(path: str) -> bool:
    """Return whether a path is hidden, as are Git's copies of large files and macOS's `._` twins."""
    return any(part.startswith(".") for part in path.split("/"))


def _try_reading(tree: Tree, path: str) -> Model | None:
    name = "" if is_hidden(path) else path.lower()
    blob = tree.blob(path)
    if name.endswith(SURE_SUFFIXES) or (is_index_name(name) and is_index(blob)):
        return read_model(tree, path)
    format = format_of(blob)
    if name and not format and is_foreign_model(blob):
        return read_model(tree, path)  # which says what it is
    try:
        return read_as(format, tree, path) if format else None
    except InputError:
        if name.endswith(AMBIGUOUS_SUFFIXES):
            raise
        return None
