"""One model among many, and the files that belong to it."""

import re
from contextlib import suppress
from dataclasses import dataclass

from weightsmith.core.errors import InputError, WeightsmithError
from weightsmith.formats.registry import read_model
from weightsmith.formats.shards import INDEX_SUFFIX
from weightsmith.storage.locations import address_of, locate
from weightsmith.storage.tree import Tree

_MAIN_SUFFIXES = (INDEX_SUFFIX, ".onnx")  # of files that name others
_SHARD = re.compile(r"-\d+-of-\d+(\.\w+)$")


@dataclass(frozen=True)
class Item:
    """A model's folder, only file, index or graph, or an archive. It may yet turn out to be unreadable."""

    location: str
    relative: str  # its place in a mirrored tree
    is_folder: bool = False
    member: str | None = None  # the model, in a folder that holds training state too


def files_of(tree: Tree, entry: str | None) -> list[str]:
    """The files of a folder, or those of the model whose main file is `entry`."""
    if entry is None:
        return tree.paths()
    if entry.lower().endswith(_MAIN_SUFFIXES):
        with suppress(InputError):  # whoever opens the item reports this
            return sorted(read_model(tree, entry).storages)
    return [entry]


def with_parts_joined(items: list[Item]) -> list[Item]:
    """A list, or a shell's `*`, names shards and data files one by one. They are still one model."""
    indexes = {index: None for item in items if (index := _index_of(item))}
    named = {address_of(item.location) for item in items} if indexes else set()
    whole = [index for index in indexes if address_of(index.location) not in named]
    items = items + [index for index in whole if (shards := _parts_of(index)) and shards <= named]
    parts = {part for item in items for part in _parts_of(item)}
    return [item for item in items if address_of(item.location) not in parts] if parts else items


def _index_of(shard: Item) -> Item | None:
    """Where its index would be, if it is named like a shard."""
    location, relative = (_SHARD.sub(rf"\1{INDEX_SUFFIX}", name) for name in (shard.location, shard.relative))
    return None if location == shard.location else Item(location, relative)


def _parts_of(item: Item) -> set[str]:
    """The addresses of a model's files, other than its main one."""
    if item.relative.lower().endswith(_MAIN_SUFFIXES):
        with suppress(WeightsmithError):
            tree, entry = locate(item.location)
            places = (tree.place(path) for path in files_of(tree, entry) if entry and path != entry)
            return {address_of(str(place)) for place in places if place}
    return set()
