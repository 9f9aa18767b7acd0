"""A base's record of its dependants, in a hidden folder beside it.

It tells of those that no search of the base's store would find, so that the base is not removed under them.
A record lies under the hash that its dependant needs, so it holds when the base is renamed.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from weightsmith.archive.identity import hash_of
from weightsmith.core.errors import WeightsmithError
from weightsmith.sources.chains import LinkedArchive, open_archive
from weightsmith.sources.folders import RECORDS
from weightsmith.sources.links import link_to, resolve_link, symlink_route
from weightsmith.sources.lists import inside
from weightsmith.sources.store import Store, Summary, linked_archive
from weightsmith.storage.locations import (
    address_of,
    exists,
    is_remote,
    local_path,
    locate,
    location_of,
    place_of,
)
from weightsmith.storage.outputs import output_at


@dataclass(frozen=True)
class Record:
    file: str
    content: str  # the dependant's content hash
    link: str  # where it was written, from the base
    location: str | None  # where that leads; None if to another host

    def delete(self) -> None:
        with suppress(WeightsmithError):
            output_at(self.file, force=True).remove()


def records_of(base: str, hashes: Collection[str]) -> list[Record]:
    """Return the records of the archives that need a file of the base with one of these hashes."""
    base, records = _real(base), []
    if exists(top := _folder_beside(base)):
        for folder in filter(exists, (inside(top, each) for each in sorted(hashes))):
            tree = locate(folder)[0]
            for name in (name for name in tree.paths() if not name.startswith(".")):
                link = tree.blob(name).read_bytes().decode(errors="surrogateescape")
                records.append(
                    Record(inside(folder, name), name.partition("-")[0], link, resolve_link(base, link))
                )
    return records


def records_around(store: Store) -> list[Record]:
    """Return the records for the store's archives from in, above and beside it, as they may have moved."""
    root = local_path(store.root).absolute()
    folders = {root, *root.parents, *root.parent.glob("*/")} | {Path(each).parent for each in store.archives}
    held = {file for each in store.archives.values() for file in each.holds}
    records = []
    for stand_in in (str(folder / "_") for folder in sorted(folders)):
        with suppress(OSError, WeightsmithError):  # the store's own folders are reported by its listing
            records += records_of(stand_in, held.intersection(os.listdir(_folder_beside(stand_in))))
    return records


@contextmanager
def recording(location: str, new: Summary | None) -> Iterator[None]:
    """Keep the records true while the archive at `location` is replaced by the `new` one, or removed.

    A kill leaves one too many, which only stops a removal. A base in a read-only place gets none.
    """
    old, fresh = _records_for(location), new and _record_for(new, linked_archive(new))
    if fresh:
        with suppress(WeightsmithError):
            output_at(fresh.file, force=True).write_file([fresh.link.encode(errors="surrogateescape")])
    stale = [fresh] if fresh and fresh not in old else []
    try:
        yield
        stale = [each for each in old if each != fresh]
    finally:
        for each in stale:
            each.delete()


def _record_for(dependant: Summary, base: str | None) -> Record | None:
    if base is None:
        return None
    link = link_to(dependant.location, base := _real(base))
    name = f"{dependant.needs[0]}/{dependant.content}-{hash_of([ascii(link).encode()])[:8]}"
    return Record(inside(_folder_beside(base), name), dependant.content, link, resolve_link(base, link))


def _records_for(location: str) -> list[Record]:
    """Return an archive's own record. After a move, that is the one of its content that leads nowhere."""
    with suppress(WeightsmithError):
        archive = open_archive(location)
        if archive.index.base and isinstance(archive.base[1], LinkedArchive):
            own, base = Summary.of(location, archive.index), archive.base[0]
            if (record := _record_for(own, base)) and exists(record.file):
                return [record]
            alike = (each for each in records_of(base, own.needs[:1]) if each.content == own.content)
            return [each for each in alike if not (each.location and exists(each.location))][:1]
    return []


def _real(archive: str) -> str:
    """Return the archive that a symbolic link leads to, unless that is a nameless blob of a cache."""
    target = archive if is_remote(archive) else symlink_route(archive)[-1]
    return target if target.endswith(place_of(archive).suffix) else address_of(archive)


def _folder_beside(archive: str) -> str:
    return inside(location_of(place_of(archive).parent), f"{RECORDS}/dependants")
