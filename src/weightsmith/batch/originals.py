"""`verify --against` in a batch: each archive's original, and what else their folder holds."""

from collections.abc import Sequence
from contextlib import suppress

from weightsmith.batch.tasks import Task
from weightsmith.batch.verbs import unpacked_name
from weightsmith.core.errors import WeightsmithError
from weightsmith.sources.chains import open_archive
from weightsmith.sources.expansion import RECEIPTS
from weightsmith.sources.folders import folders_above
from weightsmith.sources.items import Item, files_of
from weightsmith.sources.lists import inside
from weightsmith.storage.locations import address_of, exists, is_within, label_of, locate


def original_of(archive: Item, against: str) -> str:
    """What the archive was packed from: its mirror image in the folder `against`, or else that itself."""
    name = unpacked_name(archive, {}).rstrip("/")
    mirrored = inside(against, name)
    return against if not exists(mirrored) and address_of(against).endswith(f"/{name}") else mirrored


def differences_of(against: str, tasks: Sequence[Task]) -> dict[str, str]:
    """Why the folder `against` must stay, even if each task passes. Archives in it do not count."""
    tree, entry = locate(against)
    if entry is not None:
        return {}
    covered = {address_of(place) for task in tasks for place in _places_of(task)}

    def is_covered(path: str) -> bool:
        places = (inside(against, each) for each in (path, *folders_above(path)))
        return RECEIPTS in path.split("/") or any(address_of(place) in covered for place in places)

    found = {path: "is in no archive" for path in tree.paths() if not is_covered(path)}
    for task in tasks:
        with suppress(WeightsmithError):  # the task reports this
            bases = map(str, open_archive(task.source, task.options.get("base")).places_of_bases())
            if needed := next((base for base in bases if is_within(base, against)), None):
                found[needed] = f"is a base of {label_of(task.source)}"
    return found


def _places_of(task: Task) -> list[str]:
    places = [task.source, original := task.options["against"], *filter(None, [task.output])]
    with suppress(WeightsmithError):  # the task reports this
        tree, entry = locate(original)
        if entry is not None:
            places += (str(tree.place(path) or original) for path in files_of(tree, entry))
    return places
