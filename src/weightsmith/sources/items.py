"""One model among many, and the files that belong to it."""

from contextlib import suppress
from dataclasses import dataclass

from weightsmith.core.errors import InputError, WeightsmithError
from weightsmith.core.shard_names import ShardName
from weightsmith.formats.part_names import may_have_peers, may_name_others, may_own_others
from weightsmith.formats.registry import read_model
from weightsmith.storage.locations import address_of, locate, place_of
from weightsmith.storage.tree import Tree

RUN_TOP = "top-level"  # the name of what lies in a training run's folder beside its checkpoints


@dataclass(frozen=True)
class Item:
    """A model's folder, only file, index or graph, or an archive. It may yet turn out to be unreadable."""

    location: str
    relative: str  # its place in a mirrored tree
    is_folder: bool = False
    member: str | None = None  # the model, in a folder that holds training state too
    without: tuple[str, ...] | None = None  # for the top of a run, what lies there and is not its own
    in_run: bool = False  # it is that top, or lies in the run's folder
    has_weights: bool = True


def files_of(tree: Tree, entry: str | None) -> list[str]:
    """Return the files of a folder, or those of the model whose main file is `entry`."""
    if entry is None:
        return tree.paths()
    if may_name_others(entry) or may_have_peers(entry):
        with suppress(InputError):  # whoever opens the item reports this
            return sorted(read_model(tree, entry).storages)
    return [entry]


def with_parts_joined(items: list[Item], named: list[Item]) -> list[Item]:
    """Join the shards and data files that a list, or a shell's `*`, names one by one."""
    if all(may_own_others(item.relative) for item in named):
        return items
    addresses = {item: address_of(item.location) for item in named}
    present = set(addresses.values())
    parts = {part for item in named for part in parts_of(item.location)}
    added = []
    for index in dict.fromkeys(index for item in named for index in _indexes_of(item)):
        shards = set() if address_of(index.location) in present else parts_of(index.location)
        if shards and shards <= present:
            added.append(index)
            parts |= shards
    return [item for item in items if addresses.get(item) not in parts] + added


def _indexes_of(shard: Item) -> list[Item]:
    """Return where its index may be, if it is named like a shard."""
    location, relative = ShardName.of(shard.location), ShardName.of(shard.relative)
    return list(map(Item, location.indexes(), relative.indexes())) if location and relative else []


def parts_of(location: str) -> set[str]:
    """Return the addresses of a model's files, other than its main one."""
    with suppress(WeightsmithError):  # whoever opens the model reports this
        if may_own_others(place_of(location).name):
            tree, entry = locate(location)
            places = (tree.place(path) for path in files_of(tree, entry) if entry and path != entry)
            return {address_of(str(place)) for place in places if place}
    return set()
