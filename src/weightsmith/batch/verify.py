"""`verify --against` in a batch: each archive's original, and what else their folder holds."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from weightsmith.batch.unpack import run_top_at, unpacked_name
from weightsmith.batch.verb import Options, Task, Verb
from weightsmith.core.errors import WeightsmithError
from weightsmith.core.notes import note
from weightsmith.core.units import some_of
from weightsmith.sources.chains import archive_at, open_archive
from weightsmith.sources.folders import RECORDS
from weightsmith.sources.items import Item, parts_of
from weightsmith.sources.lists import inside
from weightsmith.steps.dependants import needed_in_turn, plain_base_of
from weightsmith.storage.locations import address_of, exists, is_within, label_of, locate
from weightsmith.storage.rules import ARCHIVE_SUFFIX
from weightsmith.storage.tree import folders_above


class Verify(Verb):
    def select(self, items: Sequence[Item], options: Options, out_dir: str | None) -> dict[Item, Options]:
        """Pair each archive with what is left of its original in the folder `against`.

        One whose original is gone is only checked. So is an older one of a whole run, whose top and
        checkpoints now have their own.
        """
        if (against := _folder_in(options)) is None:
            return super().select(items, options, out_dir)
        found = {item: place for item in items if exists(place := _original_of(item, against))}
        tops = {address_of(place): item for item, place in found.items() if run_top_at(item)}
        found = {item: place for item, place in found.items() if tops.get(address_of(place), item) is item}
        apart: defaultdict[str, list[str]] = defaultdict(list)
        for address in (each for place in found.values() for each in (address_of(place), *parts_of(place))):
            for top in tops.keys() & folders_above(address):
                apart[top].append(address.removeprefix(f"{top}/"))
        if alone := [label_of(item.location) for item in items if item not in found]:
            note(f"Checked without an original, as {label_of(against)} has none: {some_of(alone, 3)}.")
        own: dict[Item, Options] = {item: {"against": None} for item in items}
        for item, place in found.items():
            own[item] = {
                "against": place,
                "without": [*apart[address_of(place)], *_deleted_files(item, place)],
            }
        return own

    def conclude(self, tasks: Sequence[Task], options: Options) -> dict[str, str]:
        """Say why the folder `against` must stay, even if each task passes."""
        if (against := _folder_in(options)) is None:
            return {}
        tree, covered = locate(against)[0], {address for task in tasks for address in _addresses_of(task)}

        def is_covered(path: str) -> bool:
            places = (inside(against, each) for each in (path, *folders_above(path)))
            return RECORDS in path.split("/") or any(address_of(place) in covered for place in places)

        paths = (*tree.paths(), *(f"{folder}/" for folder in tree.empty_folders()))
        found, plain_bases = {path: "is in no archive" for path in paths if not is_covered(path)}, set()
        for task in tasks:
            if is_within(task.source, against):
                found[label_of(task.source)] = (
                    f"lies inside {label_of(against)}, and would be deleted with it"
                )
            with suppress(WeightsmithError):  # the task reports this
                archive = open_archive(task.source, task.options.get("base"))
                if needed := next(
                    (b for b in map(str, archive.places_of_bases()) if is_within(b, against)), None
                ):
                    found[needed] = f"is a base of {label_of(task.source)}"
                elif (plain := plain_base_of(archive)) and plain not in plain_bases:
                    plain_bases.add(plain)
                    if other := needed_in_turn(archive, lambda place: is_within(place, against)):
                        found[label_of(against)] = f"is needed by {other}, which stands in for {plain}"
        return found


def _folder_in(options: Options) -> str | None:
    against = options.get("against")
    return str(against) if against is not None and locate(against)[1] is None else None


def _original_of(archive: Item, against: str) -> str:
    """Return what the archive was packed from: its mirror image in the folder `against`, or that itself."""
    twin = inside(against, archive.relative)  # `pack` gives an archive in the store its own name again
    is_named = archive.relative.lower().endswith(ARCHIVE_SUFFIX)
    if is_named and exists(twin) and not is_within(archive.location, twin):
        return twin
    if run_top_at(archive):
        return inside(against, folder) if (folder := posixpath.dirname(archive.relative)) else against
    name = archive.relative.removesuffix(ARCHIVE_SUFFIX)
    with suppress(WeightsmithError):  # the task reports this
        name = unpacked_name(archive, {}).rstrip("/")
    mirrored = inside(against, name)
    return against if not exists(mirrored) and address_of(against).endswith(f"/{name}") else mirrored


def _deleted_files(item: Item, original: str) -> list[str]:
    archive = archive_at(item.location)
    paths = archive.paths() if archive and archive.index.entry is None else []
    return [path for path in paths if not exists(inside(original, path))]


def _addresses_of(task: Task) -> set[str]:
    """Return those of its archive, its report, and all of the original that it checks."""
    original = task.options["against"]
    places = filter(None, (task.source, task.output, original))
    return {*map(address_of, places), *(parts_of(original) if original else ())}
