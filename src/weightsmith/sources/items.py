"""One model among many, and the files that belong to it."""

import re
from contextlib import suppress
from dataclasses import dataclass

from weightsmith.core.errors import InputError, WeightsmithError
from weightsmith.formats.registry import read_model
from weightsmith.formats.shards import INDEX_SUFFIX
from weightsmith.storage.locations import address_of, locate, place_of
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


def with_parts_joined(items: list[Item], named: list[Item]) -> list[Item]:
    """A list, or a shell's `*`, names shards and data files one by one. They are still one model."""
    if all(item.relative.lower().endswith(_MAIN_SUFFIXES) for item in named):
        return items
    addresses = {item: address_of(item.location) for item in named}
    present = set(addresses.values())
    parts = {part for item in named for part in parts_of(item.location)}
    added = []
    for index in dict.fromkeys(filter(None, map(_index_of, named))):
        if (
            address_of(index.location) not in present
            and (shards := parts_of(index.location))
            and shards <= present
        ):
            added.append(index)
            parts |= shards
    return [item for item in items if addresses.get(item) not in parts] + added


def _index_of(shard: Item) -> Item | None:
    """Where its index would be, if it is named like a shard."""
    location, relative = (_SHARD.sub(rf"\1{INDEX_SUFFIX}", name) for name in (shard.location, shard.relative))
    return None if location == shard.location else Item(location, relative)


def parts_of(location: str) -> set[str]:
    """The addresses of a model's files, other than its main one."""
    with suppress(WeightsmithError):  # whoever opens the model reports this
        if place_of(location).name.lower().endswith(_MAIN_SUFFIXES):
            tree, entry = locate(location)
            places = (tree.place(path) for path in files_of(tree, entry) if entry and path != entry)
            return {address_of(str(place)) for place in places if place}
    return set()
