"""Telling a Hub repository's models by their names, since to open a file there is to download it."""

import posixpath

from weightsmith.core.errors import InputError
from weightsmith.core.shard_names import ShardName
from weightsmith.core.units import some_of
from weightsmith.formats.table import INDEX_SUFFIX, PYTORCH, SAFETENSORS, format_by_suffix
from weightsmith.sources.discovery import is_hidden
from weightsmith.sources.folders import is_training_state
from weightsmith.storage.hub import HubTree
from weightsmith.storage.hub_copies import MAIN_MODEL

_LEAST_PICKLE = 1 << 20  # a smaller one may hold only settings


def named_models(tree: HubTree) -> list[str]:
    """Return the main file of each model that is sure to be one. Opening other files may find more."""
    paths = [path for path in tree.paths() if not is_hidden(path) and not is_training_state(path)]
    indexes = [path for path in paths if path.endswith(INDEX_SUFFIX) and _kind(path)[1]]
    sharded = set(map(_kind, indexes))
    return sorted(indexes + [path for path in paths if _kind(path) not in sharded and _is_model(tree, path)])


def main_model(tree: HubTree) -> str | None:
    """Return the model that transformers would load, if all others are in other formats."""
    own = [path for path in named_models(tree) if _kind(path)[1] == SAFETENSORS.name]
    return own[0] if len(own) == 1 and own[0] in MAIN_MODEL else None


def model_under(tree: HubTree, folder: str) -> str | None:
    """Return the one model in a folder, or None if only opening the files can tell."""
    models = named_models(tree)
    inside = [path for path in models if path.startswith(f"{folder}/")]
    is_folder = any(path.startswith(f"{folder}/") for path in tree.paths())
    if len(inside) > 1 or (models and not is_folder):
        raise InputError(
            f"{tree.label} has no single checkpoint at {folder!r}. Its checkpoints are: "
            f"{some_of(inside or models, 12)}."
        )
    return inside[0] if inside else None


def _kind(path: str) -> tuple[str, str]:
    """Return the folder and format, which an index shares with its shards."""
    format = format_by_suffix(path.removesuffix(INDEX_SUFFIX))
    return posixpath.dirname(path), format.name if format else ""


def _is_model(tree: HubTree, path: str) -> bool:
    format, shard = format_by_suffix(path), ShardName.of(path)
    if format is None or (shard and int(shard.number) != 1):
        return False
    # Any file at all may be a .bin.
    return format is not PYTORCH or (tree.listed_size(path) >= _LEAST_PICKLE and not path.endswith(".bin"))
