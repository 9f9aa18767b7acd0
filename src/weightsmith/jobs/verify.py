"""Checking an archive against its own hashes, and against the original."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from weightsmith.core.blob import Blob
from weightsmith.core.dtypes import Array
from weightsmith.core.parallel import thread_count
from weightsmith.core.progress import Advance, progress
from weightsmith.core.report import TimedReport, reporting
from weightsmith.sources.chains import LinkedArchive, open_archive
from weightsmith.sources.source import Source, open_source
from weightsmith.steps.dependants import needed_in_turn
from weightsmith.storage.locations import Location, is_within, label_of, place_of
from weightsmith.storage.tree import TreeWithout


@dataclass(frozen=True, kw_only=True)
class VerifyReport(TimedReport):
    source: str
    against: str | None
    passed: bool
    lossy: bool
    files: list[str]
    bases: list[str]  # unpacking needs each of them
    differences: dict[str, str]  # for each path that would not come back as it is in `against`, why
    left_out: list[str]  # files of `against` that were not compared: a Hub model's copies in other formats
    source_bytes: int
    content_bytes: int


@reporting
def verify(
    src: Location,
    *,
    base: Location | None = None,
    against: Location | None = None,
    without: Collection[str] | None = None,
    threads: int | None = None,
) -> VerifyReport:
    """Decode all of an archive and check its hashes. Damage raises an error.

    With `against`, the report has `passed` only if that could be deleted and every byte of it come back, from
    the archive and its `bases`. A batch names in `without` the paths of a folder that it checks apart, or
    that have been deleted.
    """
    threads = thread_count(threads)
    archive = open_archive(src, base)
    bases = archive.chain()
    originals: dict[str, Blob] = {}
    differences: dict[str, str] = {}
    hub = None
    if against is not None:
        originals, differences = _pair(
            archive, original := open_source(against).without(without), without or ()
        )
        hub = original.hub_folder
        differences |= _needed(archive, bases, original, is_alone=without is None)
        if hub and not hub.is_listed:
            differences[original.label] = "cannot be listed while the Hub is out of reach"
    size = sum(file.size for file in archive.index.files)
    with progress("Verifying", size) as advance:
        for path in archive.paths():
            member = archive.blob(path)
            if fault := _compare(member.checked_chunks(threads), member.size, originals.get(path), advance):
                differences[path] = fault
    archive.note_reading()
    if hub:
        hub.note_gaps()
    return VerifyReport(
        source=label_of(src),
        against=None if against is None else label_of(against),
        passed=not differences,
        lossy=archive.index.lossy,
        files=archive.paths(),
        bases=bases,
        differences=differences,
        left_out=hub.copies() if hub else [],
        source_bytes=archive.file.size,
        content_bytes=size,
    )


def _pair(
    archive: LinkedArchive, original: Source, without: Collection[str]
) -> tuple[dict[str, Blob], dict[str, str]]:
    """Return the original's files by their paths in the archive, and the paths that only one side has."""
    paths = {path: path for path in original.paths()}
    if original.entry and archive.index.entry and not archive.has(original.entry):
        paths[archive.index.entry] = paths.pop(original.entry)  # either may have been renamed
    blobs = {path: original.tree.blob(own) for path, own in paths.items() if archive.has(path)}
    differences = {
        path: "is not in the archive"
        for path, own in paths.items()
        if path not in blobs and not _is_itself(archive, original, own)
    }
    if original.entry is None:
        extra = set(TreeWithout(archive, without).paths()) - blobs.keys()
        differences |= dict.fromkeys(sorted(extra), "is only in the archive")
        kept = [f"{path}/" for path in (*archive.paths(), *archive.empty_folders())]
        for folder in original.tree.empty_folders():
            if not any(path.startswith(f"{folder}/") for path in kept):
                differences[f"{folder}/"] = "is not in the archive"
    return blobs, differences


def _needed(archive: LinkedArchive, bases: list[str], original: Source, is_alone: bool) -> dict[str, str]:
    """Return what unpacking needs and deleting the original would take away."""
    # An index or a graph is deleted with the files that it names, which lie beside it and not within.
    parts = map(original.tree.place, original.paths() if original.entry else ())
    deleted = [original.label, *map(str, filter(None, parts))]

    def is_deleted(location: Location) -> bool:
        return any(is_within(location, each) for each in deleted)

    if is_deleted(archive.location):
        if isinstance(original.tree, LinkedArchive):
            return {original.label: "is the archive itself"}
        return {label_of(archive.location): f"lies inside {original.label}, and would be deleted with it"}
    needed = {base: "is a base of the archive" for base in bases if is_deleted(base)}
    if not needed and any(is_deleted(str(place)) for place in archive.places_of_bases()):
        needed[original.label] = "is part of a base of the archive"
    if is_alone and not needed and (other := needed_in_turn(archive, is_deleted)):
        needed[original.label] = f"is needed by {other}, which stands in for a base of the archive"
    return needed


def _is_itself(archive: LinkedArchive, original: Source, path: str) -> bool:
    """Say whether the file is the archive, or a link to it, in the folder that it was made from."""
    file, own = original.tree.place(path), place_of(archive.location)
    if isinstance(file, Path) and isinstance(own, Path):
        return os.path.realpath(file) == os.path.realpath(own)
    return file == own


def _compare(chunks: Iterable[Array], size: int, original: Blob | None, advance: Advance) -> str | None:
    """Read all the chunks, and say how they differ from the original, if there is one."""
    fault = None
    if original and original.size != size:
        fault = f"has {original.size:,} bytes, and would come back with {size:,}"
    offset = 0
    for chunk in chunks:
        if original and not fault and (unequal := original.array(offset, len(chunk)) != chunk).any():
            fault = f"differs from byte {offset + int(np.argmax(unequal)):,}"
        offset += len(chunk)
        advance(len(chunk))
    return fault
