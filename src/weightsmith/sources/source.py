"""A source: a file, a folder or an archive, and the models in it."""

import os
import posixpath
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.core.patterns import suggest
from weightsmith.core.units import some_of
from weightsmith.formats.model import Model
from weightsmith.formats.registry import read_model
from weightsmith.formats.table import SURE_SUFFIXES
from weightsmith.sources.chains import LinkedArchive, open_location
from weightsmith.sources.discovery import Findings, find_model, find_models, is_hidden
from weightsmith.sources.folders import ModelFolder, is_training_state
from weightsmith.sources.hub_models import main_model, model_under, named_models
from weightsmith.sources.parts import describe_part, require_whole
from weightsmith.storage.hub import HubTree
from weightsmith.storage.locations import Location, Place, is_remote, label_of, local_path, place_of
from weightsmith.storage.tree import Tree, TreeWithout

_MOST_NOTES = 5


@dataclass(frozen=True)
class Source:
    """A whole tree, or if `entry` is given, the one model whose main file that is."""

    label: str  # as the user wrote it, less any credentials
    name: str  # of the file or folder; for an archive, of the one that was packed
    tree: Tree
    entry: str | None
    local: Path | None  # what the user named, if it is on this machine
    adapter: "Source | None" = None  # that the user named with it
    any_base: bool = False  # that adapter is merged even if it names another model

    @cached_property
    def _found(self) -> Findings:
        return find_model(self.tree, self.entry) if self.entry else find_models(self.tree)

    @property
    def models(self) -> list[Model]:
        """Return all that can be listed and packed. To read their values, use `usable_models` or `model`."""
        return self._found.models

    @property
    def own_models(self) -> list[Model]:
        """Return the models that are not hidden. Hidden ones are only ever packed as they are."""
        return [model for model in self.models if self.entry or not is_hidden(model.path)]

    def usable_models(self, *, parts: bool = False) -> list[Model]:
        """Return its own models, for a job that reads them all. Raises if it would miss any weights.

        So is a part of a model in a folder, unless `parts` allows it. Training state beside a model may be
        one rank's.
        """
        self._require_read()
        for model in self.own_models:
            model.require_flawless()
        weights = [each for each in self.own_models if each.checkpoint and not is_training_state(each.path)]
        for model in () if parts or self.entry else weights or self.own_models:
            require_whole(model)
        return self.own_models

    @property
    def hub_folder(self) -> HubTree | None:
        """Return the tree, if the source is all of a folder on the Hub."""
        return self.tree if self.entry is None and isinstance(self.tree, HubTree) else None

    def without(self, paths: Collection[str] | None) -> "Source":
        """Return the source without some of its files and folders."""
        return replace(self, tree=TreeWithout(self.tree, paths)) if paths and self.entry is None else self

    def check(self) -> None:
        """Raise if any of the source's files is named like weights and is damaged."""
        _ = self.models

    def note_oddities(self) -> None:
        """Note what is odd about files that can be packed all the same."""
        odd = [*self._found.unread.values(), *(model.flaw for model in self.own_models if model.flaw)]
        notes = [f"Packed as it is: {why}" for why in odd]
        notes += filter(None, map(describe_part, self.own_models))
        if len(notes) > _MOST_NOTES + 1:
            notes[_MOST_NOTES:] = [f"{len(notes) - _MOST_NOTES:,} more files are unfamiliar or only parts."]
        note(*notes)

    def paths(self) -> list[str]:
        """Return every file that travels with the source."""
        if self.entry is None or isinstance(self.tree, LinkedArchive):
            return self.tree.paths()
        return sorted(self.models[0].storages) if self.models else [self.entry]

    def empty_folders(self) -> list[str]:
        return self.tree.empty_folders() if self.entry is None else []

    @property
    def size(self) -> int:
        return sum(self.tree.blob(path).size for path in self.paths())

    def inputs(self) -> tuple[Place, ...]:
        """Return what a job must not replace, here or in a store. An archive's bases count."""
        bases = self.tree.places_of_bases() if isinstance(self.tree, LinkedArchive) else ()
        own = filter(None, map(self.tree.place, self.paths()))
        return (
            self.local or place_of(self.label),
            *own,
            *bases,
            *(self.adapter.inputs() if self.adapter else ()),
        )

    def beside(self, name: str) -> Path:
        """Return where an output goes by default: beside a local source, else in the working folder."""
        if self.local is None:
            return Path(name)
        return (self.local if self.local.name not in ("", "..") else self.local.resolve()).with_name(name)

    def model(self, member: str | None = None, *, usual: Sequence[str] = ()) -> Model:
        """Return the one checkpoint here, or the one whose file or folder `member` names.

        Training state beside a model is passed over, with a note. A part of a model is
        refused unless `member` is that very file. If the folder has one of the `usual` files, the first wins.
        """
        paths = (posixpath.join(member or "", name) for name in usual if self.entry is None)
        found = next(filter(self.tree.has, paths), None)
        return self._usable(self.listed_model(found or member), None if found else member)

    def _usable(self, model: Model, member: str | None) -> Model:
        model.require_flawless()
        if self.entry is None and not (member and _normal(member) in model.storages):
            require_whole(model)
        return model

    def listed_model(self, member: str | None = None) -> Model:
        """Return the same checkpoint as `model`, even if it has a flaw or is a part."""
        model = self._choose(member)
        note(*filter(None, [describe_part(model)]), *model.notes)
        # Where the choice needed no search, as on the Hub, none is made for the sake of a note.
        if member is None and "_found" in vars(self):
            others = sorted({*(each.path for each in self.own_models), *self._found.unread} - {model.path})
            if others:
                note(
                    f"This is {model.path}. {self.label} also holds {some_of(others, 12)}. "
                    "--member picks another checkpoint."
                )
        return model

    def _choose(self, member: str | None) -> Model:
        if member is not None:
            return self._member(member)
        if hub := self.hub_folder:
            if main := main_model(hub):
                return read_model(hub, main)
            if len(paths := named_models(hub)) > 1:
                raise self._several(paths)
        self._require_read()
        models = _without_training_state([m for m in self.own_models if m.checkpoint]) or self.own_models
        if not models:
            raise InputError(f"{self.label} holds no weight file.")
        if len(models) > 1:
            raise self._several([model.path for model in models])
        return models[0]

    def _require_read(self) -> None:
        """Raise if a file that cannot be read may be the very model, so that no other is taken for it."""
        has_weights = any(m.checkpoint and not is_training_state(m.path) for m in self.own_models)
        for path, why in self._found.unread.items():
            if not has_weights or (path.lower().endswith(SURE_SUFFIXES) and not is_training_state(path)):
                raise InputError(why)

    def _several(self, paths: list[str]) -> InputError:
        return InputError(
            f"{self.label} holds several checkpoints. Pick one with --member: {some_of(paths, 12)}. "
            "A batch, with --out-dir, takes them all."
        )

    def whole_model(self, member: str) -> Model:
        """Return the model that `member` names, or whose shard it is."""
        path = self._member(member).path
        return self._usable(next(model for model in self.models if path in model.storages), member)

    def _member(self, member: str) -> Model:
        path = _normal(member)
        if self.tree.has(path) and path in self.paths():
            return read_model(self.tree, path)
        if self.hub_folder and (main := model_under(self.hub_folder, path)):
            return read_model(self.tree, main)
        inside = [model for model in self.models if model.path.startswith(f"{path}/") and model.checkpoint]
        weights = [model for model in inside if not is_training_state(model.path)] or inside
        if len(weights) == 1:
            return weights[0]
        hint = f" Its checkpoints are: {_list(self.models)}." if self.models else suggest(path, self.paths())
        raise InputError(f"{self.label} has no single checkpoint at {member!r}.{hint}")


def open_source(
    location: Location, base: Location | None = None, adapter: Location | None = None, any_base: bool = False
) -> Source:
    """Open a file, a folder or an archive. `base` says where an archive's base is, if it has moved."""
    source = source_of(location, *open_location(location, base))
    return source if adapter is None else replace(source, adapter=open_source(adapter), any_base=any_base)


def source_of(location: Location, tree: Tree, entry: str | None) -> Source:
    """Return the source at a location that has been opened."""
    label = label_of(location)
    local = None if is_remote(location) else local_path(location)
    if isinstance(tree, LinkedArchive):
        name = tree.index.name
    else:
        name = entry or (Path(os.path.abspath(local)).name if local else posixpath.basename(tree.label))
    return Source(label, name, tree, entry, local)


def require_whole_at(location: Location, member: str | None = None) -> None:
    """Refuse a part of a model that a search of a folder found, and that the user thus did not name."""
    source = open_source(location)
    if not isinstance(source.tree, LinkedArchive) and (source.entry or member):
        for model in [source._member(member)] if member else source.models:
            require_whole(model)


def note_unused_base(base: Location | None, *sources: Source) -> None:
    if base is not None and not any(isinstance(s.tree, LinkedArchive) and s.tree.index.base for s in sources):
        note(
            "--base was not used. It says where the base of an archive is, and no archive with a base was "
            "given. To merge an adapter, name its base as the source, and add --adapter."
        )


def _normal(member: str) -> str:
    return posixpath.normpath(member.replace("\\", "/"))


def _without_training_state(models: list[Model]) -> list[Model]:
    weights = set(ModelFolder("", [model.path for model in models]).weights)
    return [model for model in models if model.path in weights] or models


def _list(models: list[Model]) -> str:
    return some_of([model.path for model in models], 12)
