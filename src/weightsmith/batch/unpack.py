"""`unpack` in a batch, and what other verbs call the model that an archive holds."""

import posixpath
from collections.abc import Callable

from weightsmith.batch.receipts import Receipt, files_at
from weightsmith.batch.verb import Options, Task, Verb
from weightsmith.core.errors import OutputError
from weightsmith.sources.chains import LinkedArchive, archive_at, open_location
from weightsmith.sources.items import RUN_TOP, Item
from weightsmith.steps.names import stem_of
from weightsmith.storage.rules import ARCHIVE_SUFFIX


class Unpack(Verb):
    def output_name(self, item: Item, options: Options) -> str:
        """Name a run's top as its largest file, since that goes back beside the checkpoints."""
        top = run_top_at(item)
        if files := [file for file in top.index.files if "/" not in file.path] if top else []:
            return posixpath.join(
                posixpath.dirname(item.relative), max(files, key=lambda file: file.size).path
            )
        return unpacked_name(item, options)

    def may_replace(
        self, task: Task, earlier: Receipt | None, claim: Receipt, usual: Callable[[], bool]
    ) -> bool:
        """Even with --force, a lossy archive replaces only what a batch has unpacked."""
        if (archive := archive_at(task.source)) and archive.index.lossy:
            present = files_at(str(task.output), earlier or claim)
            if present and not (earlier and any(earlier.vouches_for(*file) for file in present.items())):
                raise OutputError(
                    f"{task.output} may be the original of this lossy archive, so it stays. Choose another "
                    "--out-dir."
                )
        return usual()


def run_top_at(item: Item) -> LinkedArchive | None:
    """Return the archive, if it is the latest of what lies beside a run's checkpoints."""
    is_named = posixpath.basename(item.relative) == RUN_TOP + ARCHIVE_SUFFIX
    archive = archive_at(item.location) if is_named else None
    return archive if archive and archive.index.is_run_top else None


def unpacked_name(item: Item, options: Options) -> str:
    """Return the item's name. An archive's loses `.wsz`, and gets the suffix of what it holds."""
    if item.is_folder:
        return f"{item.relative}/"
    if not item.relative.lower().endswith(ARCHIVE_SUFFIX):
        return item.relative
    name = item.relative[: -len(ARCHIVE_SUFFIX)]
    if not posixpath.basename(name).strip("."):
        name = item.relative
    tree, entry = open_location(item.location)
    if not isinstance(tree, LinkedArchive):
        return name  # the job says what is wrong with it
    if entry is None:
        return f"{name}/"
    suffix = entry[len(stem_of(entry)) :]
    return name if name.endswith(suffix) else name + suffix
