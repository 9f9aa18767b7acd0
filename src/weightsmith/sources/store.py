"""A store: a folder of archives, of which some are the bases of others. Their content says which."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from weightsmith.archive.container import is_archive, read_contents
from weightsmith.archive.index import Index
from weightsmith.core.errors import InputError, WeightsmithError
from weightsmith.sources.folders import RECORDS, is_litter
from weightsmith.sources.links import guises, resolve_link, symlink_route
from weightsmith.sources.lists import inside
from weightsmith.storage.fingerprints import fingerprint
from weightsmith.storage.hub_address import is_hub
from weightsmith.storage.locations import (
    Place,
    address_of,
    exists,
    is_remote,
    is_within,
    local_path,
    locate,
    locate_file,
    location_of,
)
from weightsmith.storage.rules import ARCHIVE_SUFFIX
from weightsmith.storage.urls import Url

_REMEMBERED = 1 << 16  # summaries, so that a store is read once however often it is listed
_NOTES = (".md", ".txt", ".html", ".csv", ".log")  # which a folder of archives may hold as well


@dataclass(frozen=True)
class Summary:
    """What an archive holds and what it needs of its base, as the hashes of files."""

    location: str
    content: str
    holds: frozenset[str]
    needs: tuple[str, ...]  # the largest file first
    link: str | None  # where its base lay

    @staticmethod
    def of(location: str, index: Index) -> "Summary":
        needed = sorted(index.base.files, key=lambda file: -file.size) if index.base else []
        return Summary(
            location,
            index.content_hash,
            frozenset(file.hash for file in index.files),
            tuple(file.hash for file in needed),
            resolve_link(location, index.base.location) if index.base else None,
        )

    @staticmethod
    def read(location: str) -> "Summary":
        return _summary(location, address_of(location), fingerprint(locate_file(location, "")))

    def serves(self, other: "Summary") -> bool:
        """Say whether this could be the other's base."""
        return self.holds.issuperset(other.needs)


class Store:
    """Archives by their addresses. Whoever changes one calls `refresh`."""

    def __init__(self, root: str, locations: Iterable[str] = ()) -> None:
        self.root = root
        self.archives: dict[str, Summary] = {}
        self.unreadable: dict[str, str] = {}  # the archives and folders that may hide a dependant, and why
        self.locations: list[str] = []  # of all that were listed, readable or not
        self.closed: dict[str, str] = {}  # the folders that could not be, and why
        self.nearby: set[str] = set()  # the addresses of those that lie outside the root
        self.aliases: dict[str, str] = {}  # for an archive, a symbolic link to it
        self._holding: defaultdict[str, set[str]] = defaultdict(set)  # by the hash of a file
        self._needing: defaultdict[str, set[str]] = defaultdict(set)  # by such a hash, or by an address
        for location in locations:
            self.refresh(location)

    @staticmethod
    def at(root: str) -> "Store":
        """List every archive under a folder."""
        store = Store(root)
        store.locations = sorted(_archives_under(root, store.closed))
        store.unreadable |= store.closed
        for location in store.locations:
            store.refresh(location)
        return store

    @staticmethod
    def near(path: Path) -> "Store":
        """List the archives in and just below the two folders above a path."""
        folders = list(Path(os.path.abspath(path)).parents)[:2]
        found = (each for folder in folders for each in _archives_under(str(folder), {}, depth=1))
        return Store(str(folders[-1]), sorted(set(found)))

    def refresh(self, location: str) -> None:
        """Read what lies at a location now."""
        address, *targets = symlink_route(location)
        if targets and _is_named(targets[-1]):
            self.aliases |= dict.fromkeys(targets, location)
            address = location = targets[-1]
            if address in self.archives:
                return
        self.archives.pop(address, None)
        self.unreadable.pop(address, None)
        try:
            if targets or exists(location):
                self._add(address, Summary.read(location))
        except WeightsmithError as error:
            self.unreadable[address] = str(error)

    def has(self, location: str) -> bool:
        """Say whether it lies in the store's folder, or in one that a link there leads to."""
        return address_of(location) in self.archives or is_within(address_of(location), self.root)

    def holders_of(self, needy: Summary) -> list[Summary]:
        """Return the other archives that could be its base."""
        found = self._known(self._holding.get(needy.needs[0], set()) - {address_of(needy.location)})
        return [each for each in found if each.serves(needy)]

    def stand_in(self, needy: Summary) -> Summary | None:
        """Return a holder that does not in turn need this very archive, if possible one with no base."""

        def is_grounded(holder: Summary, behind: frozenset[Summary]) -> bool:
            further = self.holders_of(holder) if holder.needs else []
            unseen = (each for each in further if each not in behind)
            return not further or any(is_grounded(each, behind.union(further)) for each in unseen)

        own = frozenset({self.archives.get(address_of(needy.location), needy)})
        holders = sorted(self.holders_of(needy), key=lambda each: bool(each.needs))
        return next((each for each in holders if is_grounded(each, own | {each})), None)

    def dependants_of(self, location: str) -> list[Summary]:
        """Return the archives that need this one, now or once their originals are deleted.

        Those are the ones that need its content, unless their link leads to another archive that has it. Of
        what is not a readable archive, only the place can tell.
        """
        own = self.archives.get(address := address_of(location))
        keys = {address, *(own.holds if own else ())}
        found = self._known({each for key in keys for each in self._needing.get(key, ())} - {address})
        return [
            each
            for each in found
            if not keys.isdisjoint(_bases_of(each)) and (own is None or own.serves(each))
        ]

    def behind(self, archive: Summary) -> list[Summary]:
        """Return the archives that it needs at any depth, now or once their originals are deleted."""
        found: dict[str, Summary] = {}
        pending = [archive]
        while pending:
            needy = pending.pop()
            linked = linked_archive(needy)
            for each in [Summary.read(linked)] if linked else self.holders_of(needy) if needy.needs else []:
                if (address := address_of(each.location)) not in found:
                    found[address] = each
                    pending.append(each)
        return list(found.values())

    def with_plain_bases(self) -> "Store":
        """Return a copy with only the archives whose link leads to no archive."""
        return Store(
            self.root, [a.location for a in self.archives.values() if a.needs and not linked_archive(a)]
        )

    def part(self, locations: Iterable[str]) -> "Store":
        """Return a small copy that knows only of these archives, and of what cannot be read."""
        store = Store(self.root, locations)
        store.unreadable |= self.unreadable
        store.nearby = self.nearby.intersection(store.archives)
        return store

    def _add(self, address: str, summary: Summary) -> None:
        self.archives[address] = summary
        for each in summary.holds:
            self._holding[each].add(address)
        for key in _bases_of(summary):
            self._needing[key].add(address)

    def _known(self, addresses: Collection[str]) -> list[Summary]:
        """Return those that are still archives, since the two indexes only grow."""
        return [self.archives[each] for each in sorted(addresses) if each in self.archives]


def root_around(place: Place) -> str:
    """Return the outermost folder above an archive that a batch has packed into, or else its own."""
    folders: list[Place] = [place.parent]
    if isinstance(place, Path):
        folders += [*Path(os.path.realpath(place)).parents, *Path(os.path.abspath(place)).parents]
    while isinstance(last := folders[-1], Url) and last.path:
        folders.append(last.parent)
    marked = next(filter(_is_marked, map(location_of, reversed(folders))), None)
    own = location_of(place.parent)
    return own if marked is None or address_of(marked) == address_of(own) else marked


def widened(root: str) -> str:
    """Return the outermost folder around a store that holds only archives, as `-o` fills them."""
    for folder in () if is_remote(root) else local_path(root).resolve().parents:
        if not _holds_only_archives(folder):
            break
        if sum(not name.startswith(".") for name in os.listdir(folder)) > 1:
            root = str(folder)
    return root


def linked_archive(summary: Summary) -> str | None:
    """Return the archive that its link leads to, if that is its base."""
    for place in guises(summary.link) if summary.link and not is_hub(summary.link) else ():
        with suppress(WeightsmithError):
            if address_of(place) != address_of(summary.location) and Summary.read(place).serves(summary):
                return place
    return None


def _bases_of(summary: Summary) -> list[str]:
    """Return its linked archive's addresses, or else what it needs and where its link may lead."""
    if not summary.needs or (summary.link and is_hub(summary.link)):
        return []
    if archive := linked_archive(summary):
        return symlink_route(archive)
    places = guises(summary.link) if summary.link else []
    return [summary.needs[0], *(address for place in places for address in symlink_route(place))]


@lru_cache(_REMEMBERED)
def _summary(location: str, address: str, version: str) -> Summary:
    if not is_archive(blob := locate_file(location, "")):
        raise InputError(f"{blob.label} is not a Weightsmith archive, or is an empty or damaged one.")
    return Summary.of(location, read_contents(blob).index)


def _is_marked(folder: str) -> bool:
    try:
        return exists(inside(folder, f"{RECORDS}/pack"))
    except (WeightsmithError, OSError):  # the user may have no right to look there
        return False


def _archives_under(root: str, unreadable: dict[str, str], depth: int = -1) -> Iterator[str]:
    """Links to folders are followed, but no folder is entered twice. Only `depth` levels are, if given."""
    if is_remote(root):
        paths = locate(root)[0].paths() if exists(root) else []
        yield from (inside(root, path) for path in paths if _is_named(path) and not is_litter(path))
        return
    pending, seen = [(local_path(root), depth)], set()
    while pending:
        folder, levels = pending.pop(0)
        if (real := os.path.realpath(folder)) in seen or not os.path.lexists(folder):
            continue
        seen.add(real)
        try:
            entries = [each for each in os.scandir(folder) if not is_litter(each.name)]
        except OSError as error:
            if folder.name != "lost+found":
                unreadable[real] = f"{folder} cannot be read: {error.strerror}."
            continue
        for entry in entries:
            # In a store, a link that leads nowhere may be to a disk that is not mounted.
            is_lost = entry.is_symlink() and not os.path.exists(entry) and _is_marked(root)
            if _is_named(entry.name) and not os.path.isdir(entry):
                yield str(folder / entry.name)
            elif levels and (is_lost or os.path.isdir(entry)):
                pending.append((folder / entry.name, levels - 1))


def _holds_only_archives(folder: Path) -> bool:
    failures: list[OSError] = []
    for _, inner, names in os.walk(folder, onerror=failures.append):
        inner[:] = [name for name in inner if not name.startswith(".")]
        if not all(
            name.startswith(".") or name.lower().endswith((ARCHIVE_SUFFIX, *_NOTES)) for name in names
        ):
            return False
    return not failures


def _is_named(path: str) -> bool:
    return path.lower().endswith(ARCHIVE_SUFFIX)
