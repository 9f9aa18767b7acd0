"""What a result is called when the user does not say: beside its source, or in a batch's mirrored tree."""

import os
import posixpath
from pathlib import Path

from weightsmith.core.shard_names import is_index_name, without_index_suffix
from weightsmith.formats.adapters.settings import ADAPTER_WEIGHTS
from weightsmith.formats.configs import WEIGHTS
from weightsmith.formats.part_names import split_name
from weightsmith.sources.source import Source
from weightsmith.storage.hub_address import cached_repo


def beside(source: Source, tag: str = "", suffix: str | None = None) -> Path:
    """Return the source's name with `_tag`, and with another `suffix` if one is given.

    A result that is a folder again, or shards, is named as a folder.
    """
    stem, own = posixpath.splitext(source.name) if source.entry else (source.name, "")
    if suffix is None and is_index_name(source.name):
        stem, own = source.name.partition(".")[0], ""
    elif source.entry and split_name(source.name):
        stem, own = stem_of(source.name), ""
    return source.beside(stem + (tag and f"_{tag}") + (own if suffix is None else suffix))


def mirrored(name: str, suffix: str | None = None) -> str:
    """Return a result's path under --out-dir, where no tag is needed. A folder's ends in a slash."""
    if suffix is None:
        return mirrored(name, "/") if is_index_name(name) or split_name(name) else name
    return stem_of(name) + suffix


def model_name(source: Source) -> str:
    """Return the name of the model's folder or repository, then that of its adapter. It is never a path."""
    path = stem_of(source.name) if source.entry else source.name
    has_usual_name = source.name in (*WEIGHTS, *ADAPTER_WEIGHTS)
    if source.local and (has_usual_name or source.local.is_dir()):
        path = Path(os.path.abspath(source.local.parent if has_usual_name else source.local)).as_posix()
    elif has_usual_name:
        path = source.tree.label
    is_snapshot = posixpath.dirname(path).endswith("/snapshots")
    name = posixpath.basename((is_snapshot and cached_repo(path)) or path.rstrip("/"))
    return name + (f" + {model_name(source.adapter)}" if source.adapter else "")


def stem_of(name: str) -> str:
    if (split := split_name(name)) and posixpath.basename(split.stem):
        return split.stem
    return name[:-1] if name.endswith("/") else posixpath.splitext(without_index_suffix(name))[0]
