"""The parts of a transformers model in a source: its weights, and the folder that describes them."""

import posixpath
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from weightsmith.formats.adapters.settings import ADAPTER_CONFIG
from weightsmith.formats.configs import ModelFiles
from weightsmith.formats.model import Model
from weightsmith.sources.companions import Companions, companions_alone, is_weights
from weightsmith.sources.source import Source
from weightsmith.storage.local import LocalTree
from weightsmith.storage.rules import Chunks
from weightsmith.storage.tree import Tree

CONFIG = "config.json"
# In the order in which transformers looks for them.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class Description:
    """A folder of a tree that holds a config, and most often a tokenizer."""

    label: str
    tree: Tree
    folder: str

    @cached_property
    def _companions(self) -> Companions:
        return companions_alone(self.tree, self.tree.paths(), self.folder, has_card=False)

    def notes(self) -> list[str]:
        """What a folder that is made from `files` lacks, besides the weights that it was made of."""
        left = {path: why for path, why in self._companions.left.items() if not is_weights(path)}
        return Companions(self._companions.kept, left).notes()

    def files(self) -> dict[str, Chunks]:
        """The config, the tokenizer, any code and the licence, by their paths from the folder."""
        return {
            posixpath.relpath(path, self.folder or "."): self.tree.blob(path).chunks()
            for path in self._companions.kept
            if not is_weights(path) and posixpath.basename(path) != ADAPTER_CONFIG
        }


def weights_of(source: Source, member: str | None = None) -> Model:
    """As `Source.model`, but an optimiser's state or a second format in the folder is passed over."""
    usual = (posixpath.join(member or "", name) for name in WEIGHTS if source.entry is None)
    if found := next(filter(source.tree.has, usual), None):
        return source.model(found, is_named=False)
    return source.model(member)


def description_of(source: Source, weights: Model | None = None) -> Description | None:
    """The folder with the config: that of the weights, the top one, or the one that an archive lies in."""
    places = [(weights.tree, posixpath.dirname(weights.path))] if weights else []
    places.append((source.tree, ""))
    if source.entry and source.local:
        places.append((LocalTree(source.local.parent), ""))
    for tree, folder in places:
        if tree.has(posixpath.join(folder, CONFIG)):
            return Description(source.label, tree, folder)
    return None


def folders_around(graph: Model) -> list[ModelFiles]:
    """Where an ONNX model's configs may lie: beside it, or as in the Hub's repositories, above `onnx/`."""
    folder = posixpath.dirname(graph.path)
    folders = [ModelFiles(graph.tree, folder), ModelFiles(graph.tree, "")]
    if (local := graph.tree.local_path(graph.path)) and local.absolute().parent.name == "onnx":
        folders.append(ModelFiles(LocalTree(local.absolute().parents[1]), ""))
    return folders


def generation_setting(graph: Model, *keys: str) -> Any:
    """The first of these that the configs beside an ONNX model give, or None."""
    files = ModelFiles(graph.tree, posixpath.dirname(graph.path))
    configs = [files.fields(name) for name in ("generation_config.json", CONFIG)]
    return next((config[key] for config in configs for key in keys if config.get(key) is not None), None)


def unused_trust(trust_remote_code: bool, runs_on_text: bool) -> list[str]:
    """A note if the option was given to a job that builds no transformers model."""
    if runs_on_text or not trust_remote_code:
        return []
    return ["--trust-remote-code was not used: no transformers model was run."]
