"""The parts of a transformers model in a source: its weights, and the folder that describes them."""

import posixpath
from dataclasses import dataclass

from weightsmith.formats.model import Model
from weightsmith.sources.source import Source
from weightsmith.storage.local import LocalTree
from weightsmith.storage.tree import Tree

CONFIG = "config.json"
# In the order in which transformers looks for them.
_WEIGHTS = (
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


def weights_of(source: Source, member: str | None = None) -> Model:
    """As `Source.model`, but an optimiser's state or a second format in the folder is passed over."""
    if source.entry is None:
        member = next(
            filter(source.tree.has, (posixpath.join(member or "", name) for name in _WEIGHTS)), member
        )
    return source.model(member)


def description_of(source: Source, weights: Model | None = None) -> Description | None:
    """The folder with the config: that of the weights, the top one, or the one that an archive lies in."""
    places = [(source.tree, posixpath.dirname(weights.path) if weights else ""), (source.tree, "")]
    if source.entry and source.local:
        places.append((LocalTree(source.local.parent), ""))
    for tree, folder in places:
        if tree.has(posixpath.join(folder, CONFIG)):
            return Description(source.label, tree, folder)
    return None
