"""What a result is called when the user does not say: beside its source, or in a batch's mirrored tree."""

import posixpath
from pathlib import Path

from weightsmith.core.shard_names import is_index_name, without_index_suffix
from weightsmith.formats.part_names import split_name
from weightsmith.sources.source import Source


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


def stem_of(name: str) -> str:
    if (split := split_name(name)) and posixpath.basename(split.stem):
        return split.stem
    return name[:-1] if name.endswith("/") else posixpath.splitext(without_index_suffix(name))[0]
