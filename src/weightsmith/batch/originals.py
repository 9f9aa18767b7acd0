"""`verify --against` in a batch: each archive's original, and what else their folder holds."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from weightsmith.batch.archives import archive_at
from weightsmith.batch.tasks import Task
from weightsmith.batch.verbs import is_run_top, unpacked_name
from weightsmith.core.errors import WeightsmithError
from weightsmith.formats.table import ARCHIVE_SUFFIX
from weightsmith.sources.chains import open_archive
from weightsmith.sources.folders import RECORDS, folders_above
from weightsmith.sources.items import Item, parts_of
from weightsmith.sources.lists import inside
from weightsmith.storage.locations import address_of, exists, is_within, label_of, locate


def originals_of(archives: Sequence[Item], against: str) -> dict[Item, dict[str, Any]]:
    """The options that compare each archive with what is left of its original in the folder `against`.

    An archive whose original is gone is only checked. So is an older one of a whole run, whose top and
    checkpoints now have their own.
    """
    found = {item: place for item in archives if exists(place := _original_of(item, against))}
    tops = {address_of(place): item for item, place in found.items() if is_run_top(item)}
    found = {item: place for item, place in found.items() if tops.get(address_of(place), item) is item}
    apart: defaultdict[str, list[str]] = defaultdict(list)
    for address in map(address_of, found.values()):
        for top in tops.keys() & folders_above(address):
            apart[top].append(address.removeprefix(f"{top}/"))
    return {item: {"against": None} for item in archives} | {
        item: {"against": place, "without": [*apart[address_of(place)], *_deleted_files(item, place)]}
        for item, place in found.items()
    }


def differences_of(against: str, tasks: Sequence[Task]) -> dict[str, str]:
    """Why the folder `against` must stay, even if each task passes."""
    tree, entry = locate(against)
    if entry is not None:
        return {}
    covered = {address for task in tasks for address in _addresses_of(task)}

    def is_covered(path: str) -> bool:
        places = (inside(against, each) for each in (path, *folders_above(path)))
        return RECORDS in path.split("/") or any(address_of(place) in covered for place in places)

    paths = (*tree.paths(), *(f"{folder}/" for folder in tree.empty_folders()))
    found = {path: "is in no archive" for path in paths if not is_covered(path)}
    for task in tasks:
        if is_within(task.source, against):
            found[label_of(task.source)] = f"lies inside {label_of(against)}, and would be deleted with it"
        if needed := next((base for base in bases_of(task) if is_within(base, against)), None):
            found[needed] = f"is a base of {label_of(task.source)}"
    return found


def bases_of(task: Task) -> list[str]:
    """Where the bases of its source lie, and their files, if that is an archive."""
    with suppress(WeightsmithError):  # the task reports this
        given = None if task.verb == "pack" else task.options.get("base")
        return [str(place) for place in open_archive(task.source, given).places_of_bases()]
    return []


def _original_of(archive: Item, against: str) -> str:
    """What the archive was packed from: its mirror image in the folder `against`, or else that itself."""
    twin = inside(against, archive.relative)  # `pack` gives an archive in the store its own name again
    is_named = archive.relative.lower().endswith(ARCHIVE_SUFFIX)
    if is_named and exists(twin) and not is_within(archive.location, twin):
        return twin
    if is_run_top(archive):
        return inside(against, folder) if (folder := posixpath.dirname(archive.relative)) else against
    name = archive.relative.removesuffix(ARCHIVE_SUFFIX)
    with suppress(WeightsmithError):  # the task reports this
        name = unpacked_name(archive, {}).rstrip("/")
    mirrored = inside(against, name)
    return against if not exists(mirrored) and address_of(against).endswith(f"/{name}") else mirrored


def _deleted_files(item: Item, original: str) -> list[str]:
    with suppress(WeightsmithError):  # the task reports this
        tree, entry = locate(original)
        if entry is None and (archive := archive_at(item.location)):
            return [path for path in archive.paths() if not tree.has(path)]
    return []


def _addresses_of(task: Task) -> set[str]:
    """Of its archive, its report, and all of the original that it checks."""
    original = task.options["against"]
    places = filter(None, (task.source, task.output, original))
    return {*map(address_of, places), *(parts_of(original) if original else ())}
