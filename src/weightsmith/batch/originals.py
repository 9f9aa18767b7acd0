"""`verify --against` in a batch: each archive's original, and what in their folder no archive holds."""

from collections.abc import Sequence
from contextlib import suppress

from weightsmith.batch.tasks import Task
from weightsmith.batch.verbs import unpacked_name
from weightsmith.core.errors import WeightsmithError
from weightsmith.sources.expansion import RECEIPTS
from weightsmith.sources.folders import folders_above
from weightsmith.sources.items import Item, files_of
from weightsmith.sources.lists import inside
from weightsmith.storage.locations import address_of, exists, locate


def original_of(archive: Item, against: str) -> str:
    """What the archive was packed from: its mirror image in the folder `against`, or else that itself."""
    name = unpacked_name(archive, {}).rstrip("/")
    mirrored = inside(against, name)
    return against if not exists(mirrored) and address_of(against).endswith(f"/{name}") else mirrored


def unarchived(against: str, tasks: Sequence[Task]) -> list[str]:
    """The files of the folder `against` that no task checks. Archives and records of batches do not count."""
    tree, entry = locate(against)
    if entry is not None:
        return []
    covered = {address_of(place) for task in tasks for place in _places_of(task)}

    def is_covered(path: str) -> bool:
        places = (inside(against, each) for each in (path, *folders_above(path)))
        return RECEIPTS in path.split("/") or any(address_of(place) in covered for place in places)

    return [path for path in tree.paths() if not is_covered(path)]


def _places_of(task: Task) -> list[str]:
    places = [task.source, original := task.options["against"], *filter(None, [task.output])]
    with suppress(WeightsmithError):  # the task reports this
        tree, entry = locate(original)
        if entry is not None:
            places += (str(tree.place(path) or original) for path in files_of(tree, entry))
    return places
