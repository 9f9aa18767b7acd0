"""From what a user names (files, folders, lists and folders of lists) to one item for each model."""

import os
import posixpath
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from weightsmith.archive.container import is_archive
from weightsmith.core.errors import InputError, WeightsmithError
from weightsmith.core.notes import note
from weightsmith.core.report import Failure
from weightsmith.core.shard_names import is_index_name, without_index_suffix
from weightsmith.core.units import plural
from weightsmith.formats.part_names import may_own_others
from weightsmith.formats.registry import format_of, is_index, read_model
from weightsmith.formats.shards import is_stale
from weightsmith.formats.table import WEIGHT_SUFFIXES
from weightsmith.sources.folders import (
    ModelFolder,
    is_litter,
    is_step,
    is_training_state,
    model_folders,
)
from weightsmith.sources.items import RUN_TOP, Item, files_of, with_parts_joined
from weightsmith.sources.lists import ListedSource, inside, read_list
from weightsmith.sources.source import open_source
from weightsmith.storage.locations import Location, Place, address_of, is_remote, local_path, locate, place_of
from weightsmith.storage.rules import ARCHIVE_SUFFIX
from weightsmith.storage.tree import Tree, folders_above
from weightsmith.storage.urls import Url, redact

_MODEL_SUFFIXES = (ARCHIVE_SUFFIX, *WEIGHT_SUFFIXES)
_LIST_SUFFIXES = (".csv", ".tsv")


class Unit(Enum):
    """What a search of a folder takes as one item."""

    CHECKPOINT = auto()  # a weight file or archive, with its shards and data files
    MODEL = auto()  # the same, but a folder around one model, with its config and training state, is whole
    FOLDER = auto()  # the same, however many weight files it holds, but a run's checkpoints are apart
    ARCHIVE = auto()
    NAMED = auto()  # the folder itself, unsearched


@dataclass
class Expansion:
    items: list[Item] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    named: set[Item] = field(default_factory=set)  # the files that the user named, and no search found
    lists: list[str] = field(default_factory=list)  # those that were read

    def local_inputs(self) -> tuple[Place, ...]:
        """Return the files that an output must not replace."""
        locations = (*(item.location for item in self.items), *self.lists)
        places = [place_of(location) for location in locations if not location.startswith("hf://")]
        for item in (item for item in self.items if not item.location.startswith("hf://")):
            with suppress(WeightsmithError):  # whoever opens the item reports this
                places += open_source(item.location).inputs()
        return tuple(places)


def expand(
    locations: Iterable[Location],
    unit: Unit = Unit.CHECKPOINT,
    is_output: Callable[[str, str], bool] = lambda folder, path: False,
    was_run: Callable[[Item], bool] = lambda top: False,
) -> Expansion:
    """Return the items in order, each once. What cannot be listed is a failure, and the rest go on.

    One folder is mirrored from within, and each of several under its own name, so that `store` and `store/*`
    give the same tree. The search of a folder passes over the paths in it for which `is_output` holds.
    A model's folder that `was_run` counts as a run even if all its checkpoints have been deleted.
    """
    named = [os.fspath(location) for location in locations]
    walk = _Walk(unit, is_output, was_run)
    for location in named:
        walk.add(location, _name_of(location) if len(named) > 1 else "")
    walk.found.items = with_parts_joined(walk.found.items, walk.named)
    walk.found.named = set(walk.named)
    return walk.found


def is_list(location: str) -> bool:
    """Excel saves UTF-16 as .txt, but such a file is as likely a vocabulary, so its content decides."""
    name = _name_of(location).lower()
    if not name.endswith(".txt"):
        return name.endswith(_LIST_SUFFIXES)
    with suppress(InputError):
        tree, entry = locate(location)
        return entry is not None and bool(read_list(tree.blob(entry), os.path.dirname(location)))
    return False


class _Walk:
    def __init__(
        self, unit: Unit, is_output: Callable[[str, str], bool], was_run: Callable[[Item], bool]
    ) -> None:
        self.found = Expansion()
        self.named: list[Item] = []  # the files that no search of a folder found
        self._unit = unit
        self._is_output = is_output
        self._was_run = was_run
        self._seen: set[str] = set()

    def add(self, location: str, relative: str, origin: str = "") -> None:
        """`relative` is the location's place in the mirrored tree, and empty for the top."""
        try:
            tree, entry = locate(location)
            if not self._is_new(location):
                return
            if entry is None:
                self._add_folder(location, relative, tree)
            elif is_list(location):
                entries = read_list(tree.blob(entry), os.path.dirname(location))
                self._add_list(location, posixpath.dirname(relative), entries)
            else:
                self.named.append(Item(location, relative or entry))
                self.found.items.append(self.named[-1])
        except WeightsmithError as error:
            self.found.failures.append(Failure(redact(location), redact(f"{error}{origin}")))

    def _is_new(self, location: str) -> bool:
        address = address_of(location)
        is_new = address not in self._seen
        self._seen.add(address)
        return is_new

    def _add_list(self, location: str, relative: str, entries: list[ListedSource]) -> None:
        self.found.lists.append(location)
        label = redact(location)
        if not any(entry.location for entry in entries):
            raise InputError(f"{label} lists nothing under its `name` heading.")
        if binary := next((entry for entry in entries if "\0" in entry.location), None):
            raise InputError(f"Line {binary.line} of {label} is not text. Save the list again as CSV.")
        places = _places_of_rows(location, [entry.location for entry in entries if entry.location])
        for entry in entries:
            if entry.location:
                self.add(
                    entry.location, posixpath.join(relative, places[entry.location]), entry.origin(label)
                )
            else:
                note(f"Line {entry.line} of {label} has no name, and was passed over.")

    def _add_folder(self, folder: str, relative: str, tree: Tree) -> None:
        if self._unit is Unit.NAMED:
            self.found.items.append(Item(folder, _name_of(folder), is_folder=True))
            return
        paths = [path for path in tree.paths() if not is_litter(path) and not self._is_output(folder, path)]
        parts = {
            part for path in filter(may_own_others, paths) for part in files_of(tree, path) if part != path
        }
        is_item = _is_archive if self._unit is Unit.ARCHIVE else _is_checkpoint
        models = [path for path in paths if path not in parts and is_item(tree, path)]
        whole = {found.path: found for found in model_folders(paths, models) if self._keeps_whole(found)}
        if self._unit is Unit.FOLDER:
            whole = {part.path: part for each in reversed(whole.values()) for part in each.parts()}
        home = {path: _home_of(path, whole) for path in paths}
        if self._unit is Unit.MODEL:  # training state is no model, but goes with one
            models = [path for path in models if home[path] or not is_training_state(path)] or models
        tables = [path for path in paths if path.lower().endswith(_LIST_SUFFIXES) and not home[path]]
        if not models and not tables:
            wanted = "archive" if self._unit is Unit.ARCHIVE else "weight file"
            raise InputError(f"{redact(folder)} holds no {wanted} and no list.")

        starts = {(around.path if (around := home[path]) else path) for path in models}
        runs = {posixpath.dirname(start) for start in starts if is_step(start)}
        for path in models:
            around = home[path]
            in_run = posixpath.dirname(around.path if around else path) in runs
            if self._is_new(location := inside(folder, path)) and not around:
                self.found.items.append(Item(location, posixpath.join(relative, path), in_run=in_run))
            elif around and path == around.models[0]:
                self._add_model_folder(folder, relative, around, in_run)
        taken = {*models, *parts}
        for path in tables:
            location = inside(folder, path)
            if not models or _lists_weights(tree, path, location):
                self.add(location, posixpath.join(relative, path))
                taken.add(path)
            elif runs.isdisjoint(folders_above(path)) or self._unit is not Unit.FOLDER:
                note(f"{redact(location)} is not a list of weight files, and was passed over.")
                taken.add(path)
        left = [path for path in paths if path not in taken and not home[path]]
        for run in sorted(runs, reverse=True) if self._unit is Unit.FOLDER else ():
            left = self._add_loose_files(folder, relative, tree, run, left)
        if left and self._unit in (Unit.MODEL, Unit.FOLDER):
            note(
                f"Left out of {redact(folder)}: {plural(len(left), 'file')} that no model owns, "
                f"such as {left[0]}."
            )

    def _add_loose_files(self, top: str, relative: str, tree: Tree, run: str, loose: list[str]) -> list[str]:
        """Make one item of the files of a run that no model owns, such as its logs. Returns the others."""
        prefix = posixpath.join(run, "")
        if own := {path.removeprefix(prefix) for path in loose if path.startswith(prefix)}:
            mixed = {folder for path in own for folder in folders_above(path)}
            others = {path.removeprefix(prefix) for path in tree.paths() if path.startswith(prefix)} - own
            without = {
                next((each for each in folders_above(path) if each not in mixed), path) for path in others
            }
            location, name = inside(top, run) if run else top, posixpath.join(relative, run, RUN_TOP)
            self.found.items.append(Item(location, name, True, None, tuple(sorted(without)), True, False))
        return [path for path in loose if not path.startswith(prefix)]

    def _keeps_whole(self, folder: ModelFolder) -> bool:
        weights = folder.weights
        if all(path.lower().endswith(ARCHIVE_SUFFIX) for path in folder.models):
            return False
        return self._unit is Unit.FOLDER or (self._unit is Unit.MODEL and len(weights) == 1)

    def _add_model_folder(self, top: str, relative: str, folder: ModelFolder, in_run: bool) -> None:
        member = None
        if self._unit is Unit.MODEL and len(folder.models) > 1:
            member = posixpath.relpath(folder.weights[0], folder.path or ".")
            if steps := [p for p in folder.models if p != folder.weights[0] and not is_training_state(p)]:
                note(
                    f"Taken as training state: {plural(len(steps), 'earlier checkpoint')}, "
                    f"such as {redact(inside(top, steps[0]))}. Name their folders to work on them."
                )
        location = inside(top, folder.path) if folder.path else top
        if folder.path and not self._is_new(location):
            return
        name = posixpath.join(relative, folder.path).rstrip("/")
        run_top = Item(location, posixpath.join(name, RUN_TOP), True, without=folder.apart, in_run=True)
        if self._unit is Unit.FOLDER and (folder.apart or self._was_run(run_top)):
            self.found.items.append(run_top)
        else:
            self.found.items.append(Item(location, name or _name_of(top), True, member, in_run=in_run))


def _home_of(path: str, whole: Mapping[str, ModelFolder]) -> ModelFolder | None:
    """Return the outermost of the folders around a file, but for a run that leaves it to a checkpoint."""
    around = [whole[folder] for folder in folders_above(path) if folder in whole]
    return next((each for each in around if not each.leaves(path)), None)


def _name_of(location: str) -> str:
    if is_remote(location):
        return Url.parse(location).name
    return os.path.basename(os.path.abspath(local_path(location)))


def _places_of_rows(table: str, rows: list[str]) -> dict[str, str]:
    """Rows are mirrored from the list's folder, and those outside it from the deepest that holds them all."""
    home = posixpath.join(posixpath.dirname(_spelling(table)), "")
    spelt = {row: _spelling(row) for row in rows}
    outside = [posixpath.dirname(path) for path in spelt.values() if not path.startswith(home)]
    shared = posixpath.commonpath(outside or [home])
    return {
        row: posixpath.relpath(path, home if path.startswith(home) else shared) for row, path in spelt.items()
    }


def _spelling(location: str) -> str:
    """Return a path from the root with no `..` in it, so that any tail stays within an output folder."""
    if is_remote(location):
        return posixpath.normpath("/" + redact(location).partition("://")[2].lstrip("/"))
    return "/" + Path(os.path.abspath(local_path(location))).as_posix().replace(":/", "/").lstrip("/")


def _is_archive(tree: Tree, path: str) -> bool:
    with suppress(InputError):
        return path.lower().endswith(ARCHIVE_SUFFIX) or is_archive(tree.blob(path))
    return False


def _is_checkpoint(tree: Tree, path: str) -> bool:
    """Say whether the file is weights, or is named like them."""
    name = path.lower()
    if is_index_name(name) and is_stale(tree, path):
        return False
    if without_index_suffix(name).endswith(_MODEL_SUFFIXES):
        return True
    with suppress(InputError):
        blob = tree.blob(path)
        if is_index_name(name):
            return is_index(blob)
        return is_archive(blob) or (format_of(blob) is not None and bool(read_model(tree, path).checkpoint))
    return False


def _lists_weights(tree: Tree, path: str, location: str) -> bool:
    """Beside weights, a table may as well be a training log, or class labels with a `name` column."""
    try:
        entries = read_list(tree.blob(path), os.path.dirname(location))
    except InputError:
        return False
    return any(e.location.lower().endswith(_MODEL_SUFFIXES) or os.path.exists(e.location) for e in entries)
