"""From what a user names (files, folders, lists and folders of lists) to one item for each model."""

import os
import posixpath
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from weightsmith.core.errors import InputError, WeightsmithError
from weightsmith.formats.registry import FORMATS, format_of, is_index, read_model
from weightsmith.formats.shards import INDEX_SUFFIX
from weightsmith.sources.lists import Entry, inside, read_list
from weightsmith.storage.locations import Location, is_remote, locate
from weightsmith.storage.tree import Tree

_WEIGHT_SUFFIXES = (".wsz", *(suffix for format in FORMATS for suffix in format.suffixes))
_LIST_SUFFIXES = (".csv", ".tsv")
# Excel saves UTF-16 as .txt. In a folder, though, such a file is far more likely a vocabulary.
_NAMED_LIST_SUFFIXES = (*_LIST_SUFFIXES, ".txt")


@dataclass(frozen=True)
class Item:
    """A model's only file, index or graph, or an archive. It may yet turn out to be unreadable."""

    location: str
    relative: str  # its path from the folder that it was found in, else its name


@dataclass(frozen=True)
class Failure:
    source: str
    error: str


@dataclass
class Expansion:
    items: list[Item] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    lists: list[str] = field(default_factory=list)  # those that were read
    notes: list[str] = field(default_factory=list)

    def local_inputs(self) -> tuple[Path, ...]:
        """The files that an output must not replace."""
        locations = (*(item.location for item in self.items), *self.lists)
        return tuple(Path(location).expanduser() for location in locations if not is_remote(location))


def expand(locations: Iterable[Location]) -> Expansion:
    """The items in order, each once. What cannot be found or listed is a failure, and the rest go on."""
    walk = _Walk()
    for location in locations:
        walk.add(os.fspath(location))
    return walk.found


class _Walk:
    def __init__(self) -> None:
        self.found = Expansion()
        self._seen: set[str] = set()

    def add(self, location: str, origin: str = "") -> None:
        try:
            tree, entry = locate(location)
            if not self._is_new(location):
                return
            if entry is None:
                self._add_folder(location, tree)
            elif entry.lower().endswith(_NAMED_LIST_SUFFIXES):
                self._add_list(location, read_list(tree.blob(entry), os.path.dirname(location)))
            else:
                self.found.items.append(Item(location, entry))
        except WeightsmithError as error:
            self.found.failures.append(Failure(location, f"{error}{origin}"))

    def _is_new(self, location: str) -> bool:
        """Files are told apart by name and real folder: in the Hub's cache, many names link to one blob."""
        if not is_remote(location):
            path = Path(location).expanduser()
            location = str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
        is_new = location not in self._seen
        self._seen.add(location)
        return is_new

    def _add_list(self, location: str, entries: list[Entry]) -> None:
        self.found.lists.append(location)
        if not any(entry.location for entry in entries):
            raise InputError(f"{location} lists nothing under its `name` heading.")
        for entry in entries:
            if not entry.location:
                self.found.notes.append(f"Line {entry.line} of {location} has no name, and was passed over.")
            elif "\0" in entry.location:
                raise InputError(f"Line {entry.line} of {location} is not text. Save the list again as CSV.")
            else:
                self.add(entry.location, f" It is named on line {entry.line} of {location}.")

    def _add_folder(self, folder: str, tree: Tree) -> None:
        models = _model_paths(tree)
        tables = [path for path in tree.paths() if path.lower().endswith(_LIST_SUFFIXES)]
        if not models and not tables:
            raise InputError(f"{folder} holds no weight file and no list.")
        for path in models:
            if self._is_new(location := inside(folder, path)):
                self.found.items.append(Item(location, path))
        for path in tables:
            location = inside(folder, path)
            if not models or _lists_weights(tree, path, location):
                self.add(location)
            else:
                self.found.notes.append(f"{location} is not a list of weight files, and was passed over.")


def _model_paths(tree: Tree) -> list[str]:
    """Files that are weights or are named like them, less the shards and data files of others."""
    paths = [path for path in tree.paths() if not posixpath.basename(path).startswith("._")]  # macOS's forks
    parts: set[str] = set()
    for path in paths:
        if path.lower().endswith((INDEX_SUFFIX, ".onnx")):
            with suppress(InputError):  # whoever opens the item reports this
                parts.update(read_model(tree, path).storages.keys() - {path})
    return [path for path in paths if path not in parts and _is_item(tree, path)]


def _is_item(tree: Tree, path: str) -> bool:
    name = path.lower()
    if name.endswith(_WEIGHT_SUFFIXES) or name.removesuffix(INDEX_SUFFIX).endswith(_WEIGHT_SUFFIXES):
        return True
    with suppress(InputError):
        blob = tree.blob(path)
        if name.endswith(INDEX_SUFFIX):
            return is_index(blob)
        return format_of(blob) is not None and bool(read_model(tree, path).checkpoint)
    return False


def _lists_weights(tree: Tree, path: str, location: str) -> bool:
    """Beside weights, a table may as well be a training log, or class labels with a `name` column."""
    try:
        entries = read_list(tree.blob(path), os.path.dirname(location))
    except InputError:
        return False
    return any(e.location.lower().endswith(_WEIGHT_SUFFIXES) or os.path.exists(e.location) for e in entries)
