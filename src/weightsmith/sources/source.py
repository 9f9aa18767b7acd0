"""A source: a file, a folder or an archive, and the models in it."""

import os
import posixpath
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from weightsmith.core.errors import InputError
from weightsmith.core.patterns import suggest
from weightsmith.formats.model import Model
from weightsmith.formats.registry import read_model
from weightsmith.sources.chains import LinkedArchive, open_location
from weightsmith.sources.discovery import find_models, is_hidden
from weightsmith.sources.folders import is_training_state
from weightsmith.storage.locations import Location, Place, is_remote, label_of, local_path, place_of
from weightsmith.storage.tree import Tree


@dataclass(frozen=True)
class Source:
    """A whole tree, or if `entry` is given, the one model whose main file that is."""

    label: str  # as the user wrote it, less any credentials
    name: str  # of the file or folder; for an archive, of the one that was packed
    tree: Tree
    entry: str | None
    local: Path | None  # what the user named, if it is on this machine

    @cached_property
    def models(self) -> list[Model]:
        return [read_model(self.tree, self.entry)] if self.entry else find_models(self.tree)

    @property
    def own_models(self) -> list[Model]:
        """Without those in hidden files and folders, which are only ever packed as they are."""
        return [model for model in self.models if self.entry or not is_hidden(model.path)]

    def check(self) -> None:
        """Raise if any of the source's files is named like weights and cannot be read."""
        _ = self.models

    def paths(self) -> list[str]:
        """Every file that travels with the source."""
        if self.entry is None or isinstance(self.tree, LinkedArchive):
            return self.tree.paths()
        return sorted(self.models[0].storages)

    @property
    def size(self) -> int:
        return sum(self.tree.blob(path).size for path in self.paths())

    def inputs(self) -> tuple[Place, ...]:
        """What a job must not replace, here or in a store. An archive's bases count."""
        bases = self.tree.places_of_bases() if isinstance(self.tree, LinkedArchive) else ()
        own = filter(None, map(self.tree.place, self.paths()))
        return (self.local or place_of(self.label), *own, *bases)

    def beside(self, name: str) -> Path:
        """Where an output goes by default: beside a local source, else in the working folder."""
        if self.local is None:
            return Path(name)
        return (self.local if self.local.name not in ("", "..") else self.local.resolve()).with_name(name)

    def model(self, member: str | None = None) -> Model:
        """The one checkpoint here, or the one whose file or folder `member` names."""
        if member is not None:
            return self._member(member)
        models = [model for model in self.own_models if model.checkpoint] or self.own_models
        if not models:
            raise InputError(f"{self.label} holds no weight file.")
        if len(models) > 1:
            raise InputError(
                f"{self.label} holds several checkpoints. Pick one with --member: {_list(models)}. "
                "A batch, with --out-dir, takes them all."
            )
        return models[0]

    def whole_model(self, member: str) -> Model:
        """As `model`, but a shard stands for the model that it belongs to."""
        path = self._member(member).path
        return next(model for model in self.models if path in model.storages)

    def _member(self, member: str) -> Model:
        path = posixpath.normpath(member.replace("\\", "/"))
        if self.tree.has(path) and path in self.paths():
            return read_model(self.tree, path)
        inside = [model for model in self.models if model.path.startswith(f"{path}/") and model.checkpoint]
        weights = [model for model in inside if not is_training_state(model.path)] or inside
        if len(weights) == 1:
            return weights[0]
        hint = f" Its checkpoints are: {_list(self.models)}." if self.models else suggest(path, self.paths())
        raise InputError(f"{self.label} has no single checkpoint at {member!r}.{hint}")


def open_source(location: Location, base: Location | None = None) -> Source:
    """`base` says where an archive's base is, if that is not where it was."""
    tree, entry = open_location(location, base)
    label = label_of(location)
    local = None if is_remote(location) else local_path(location)
    if isinstance(tree, LinkedArchive):
        name = tree.index.name
    else:
        name = entry or (Path(os.path.abspath(local)).name if local else posixpath.basename(tree.label))
    return Source(label, name, tree, entry, local)


def _list(models: list[Model], most: int = 12) -> str:
    more = f" and {len(models) - most} more" if len(models) > most else ""
    return ", ".join(model.path for model in models[:most]) + more
