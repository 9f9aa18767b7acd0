"""Opening an archive with the chain of bases behind it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import TypeAlias

from weightsmith.archive.container import is_archive
from weightsmith.archive.identity import hash_of
from weightsmith.archive.index import BaseLink, FileIdentity
from weightsmith.archive.reader import Archive, Member
from weightsmith.core.blob import Blob
from weightsmith.core.errors import InputError, WeightsmithError
from weightsmith.core.notes import note
from weightsmith.formats.registry import read_model
from weightsmith.sources.links import guises, resolve_link
from weightsmith.sources.store import Store, Summary, root_around
from weightsmith.storage.hub_address import is_hub
from weightsmith.storage.locations import Location, Place, address_of, exists, label_of, locate, place_of
from weightsmith.storage.rules import ARCHIVE_SUFFIX
from weightsmith.storage.tree import Tree

# Reading a tensor decodes it in every link, so `pack` stops lengthening a chain here.
MAX_DEPTH = 16
# A chain can grow after the fact, when a base is packed against an earlier one, so readers go further.
MAX_DEPTH_READ = 64

# A base's location, tree and main file.
Link: TypeAlias = tuple[str, Tree, str | None]


class LinkedArchive(Archive):
    """An archive that finds its base where it lay when the archive was made, or else by content in its store.

    A given `base` stands for the nearest link of the chain whose content it has.
    """

    def __init__(self, location: str, file: Blob, base: Location | None = None, depth: int = 0) -> None:
        super().__init__(file, self._match)
        self.location = location
        self._given = None if base is None else os.fspath(base)
        self._depth = depth
        self._is_checked = False

    def __reduce__(self) -> tuple[object, ...]:
        """Another process opens it afresh, with locks and caches of its own."""
        return LinkedArchive, (self.location, self.file, self._given, self._depth)

    @cached_property
    def base(self) -> Link:
        """The archive must have a base."""
        link = self.index.base
        assert link
        if self._depth >= MAX_DEPTH_READ:
            raise InputError(
                f"The chain of bases at {self.label} loops, or has over {MAX_DEPTH_READ} links. "
                "Unpack one from its middle, and give that with --base."
            )
        if self._given is None:
            return self._own_base(link)
        given = open_location(self._given, depth=self._depth + 1)
        with suppress(InputError):  # then the given one has to serve
            location, tree, entry = self._own_base(link, search=not _may_hold(link, given))
            if isinstance(tree, LinkedArchive) and tree.index.base and _wrong_file(link, given):
                return location, tree, entry
        return self._given, *given

    def links(self) -> Iterator[Link]:
        """Yield the base, its base and so on."""
        tree: Tree = self
        while isinstance(tree, LinkedArchive) and tree.index.base:
            yield tree.base
            tree = tree.base[1]

    def chain(self) -> list[str]:
        """Return the labels of its links, each checked in full against its identity."""
        if (link := self.index.base) is None:
            return []
        if not self._is_checked and (wrong := _wrong_file(link, self.base[1:])):
            # A file of the right size passes for the base until it is read, as the next checkpoint would.
            if self._given is not None or (found := self._stand_in(link)) is None:
                raise self._wrong_base(wrong)
            self.base, self._base = found, None
        self._is_checked = True
        location, tree, _ = self.base
        return [label_of(location), *(tree.chain() if isinstance(tree, LinkedArchive) else ())]

    def places_of_bases(self) -> list[Place]:
        """Return where the bases and their files lie, as far as they can be found."""
        places: list[Place] = []
        tree: Tree = self
        with suppress(InputError):  # whoever needs the base reports this
            while isinstance(tree, LinkedArchive) and tree.index.base:
                archive, (location, tree, _) = tree, tree.base
                places.append(place_of(location))
                places += filter(None, (tree.place(path) for path, _ in archive.base_files()))
        return places

    def note_reading(self) -> None:
        """Note what a user who reads it whole should know."""
        if self.index.lossy:
            note("The archive is lossy: its weights are near the original's, not equal to them.")
        if self._given is not None and self.index.base is None:
            note("The archive has no base, so --base was not used.")

    def _own_base(self, link: BaseLink, search: bool = True) -> Link:
        try:
            found = self._recorded_base(link)
        except InputError:
            if search and (stand_in := self._stand_in(link)):
                return stand_in
            raise
        return found if not search or _may_hold(link, found[1:]) else self._stand_in(link) or found

    def _stand_in(self, link: BaseLink) -> Link | None:
        """Return an archive of its store with its base's content. The last listing is tried first."""
        if is_hub(self.location):
            return None
        own, root = Summary.of(self.location, self.index), root_around(place_of(self.location))
        listing = _last_listing(root, address_of(root))
        for is_fresh in (False, True):
            with suppress(InputError):
                listing[:] = [Store.at(root)] if is_fresh else listing
                if listing and (holder := listing[0].stand_in(own)):
                    found = open_location(holder.location, self._given, self._depth + 1)
                    if not _wrong_file(link, found):
                        return holder.location, *found
        return None

    def _recorded_base(self, link: BaseLink) -> Link:
        recorded = resolve_link(self.location, link.location)
        if recorded is None:
            raise InputError(
                f"{self.label} was packed against {label_of(link.location)}, which is in another store. "
                "An archive is not trusted to name a host: to use that base, give it with --base."
            )
        if not (places := [place for place in guises(recorded) if self._may_hold_base(place)]):
            raise InputError(
                f"{self.label} was packed against {label_of(recorded)}, which is missing. "
                "Put it back, packed or not, or say where it is with `unpack --base`."
            )
        for place in places[:-1]:
            if not _wrong_file(link, found := open_location(place, self._given, self._depth + 1)):
                return place, *found
        return places[-1], *open_location(places[-1], self._given, self._depth + 1)

    def _may_hold_base(self, place: str) -> bool:
        return exists(place) and os.path.realpath(place) != os.path.realpath(self.location)

    def _match(self, link: BaseLink) -> list[tuple[str, Blob]]:
        _, tree, entry = self.base
        files = []
        for identity in link.files:
            if (found := _find(tree, entry, identity)) is None:
                raise self._wrong_base(identity)
            files.append(found)
        return files

    def _wrong_base(self, identity: FileIdentity) -> InputError:
        return InputError(
            f"{label_of(self.base[0])} is not the base that {self.label} was packed against: it has no "
            f"file with the content of {identity.path} ({identity.size:,} bytes). "
            "Give the right one with --base."
        )


def open_location(
    location: Location, base: Location | None = None, depth: int = 0
) -> tuple[Tree, str | None]:
    """Return a tree and its main file as `locate` does, but an archive stands for what it holds."""
    tree, entry = locate(location)
    if entry is None or not is_archive(tree.blob(entry)):
        return tree, entry
    archive = LinkedArchive(os.fspath(location), tree.blob(entry), base, depth)
    return archive, archive.index.entry


def open_archive(location: Location, base: Location | None = None) -> LinkedArchive:
    tree, _ = open_location(location, base)
    if not isinstance(tree, LinkedArchive):
        raise InputError(f"{label_of(location)} is not a Weightsmith archive, or is an empty or damaged one.")
    return tree


def archive_at(location: str) -> LinkedArchive | None:
    """Return the archive that a name ending in .wsz leads to, if its index can be read."""
    with suppress(WeightsmithError):
        return open_archive(location) if location.lower().endswith(ARCHIVE_SUFFIX) else None
    return None


def identify(path: str, blob: Blob) -> FileIdentity:
    """Return a file's identity. An archive knows its files' hashes, and any other file is read."""
    return FileIdentity(
        path, blob.size, blob.entry.hash if isinstance(blob, Member) else hash_of(blob.chunks())
    )


def future_chain(base: str) -> Iterator[str]:
    """Yield `base` and the links behind it, as they will be once packed originals are deleted."""
    location: str | None = base
    for _ in range(MAX_DEPTH_READ):
        if location is None:
            return
        yield location
        current, location = location, None
        for place in filter(exists, guises(current)):
            tree, _ = open_location(place)
            if isinstance(tree, LinkedArchive) and tree.index.base:
                location = resolve_link(place, tree.index.base.location)
                with suppress(InputError):
                    location = tree.base[0]
                break


@lru_cache(maxsize=4)
def _last_listing(root: str, address: str) -> list[Store]:
    """Return a slot for a store's listing, so that it is not listed again for each archive."""
    return []


def _may_hold(link: BaseLink, found: tuple[Tree, str | None]) -> bool:
    """Say whether this could be the base, by a look at the sizes of plain files."""
    with suppress(InputError):
        return all(_find(*found, identity) for identity in link.files)
    return False


def _wrong_file(link: BaseLink, found: tuple[Tree, str | None]) -> FileIdentity | None:
    """Return the first file of the link that this lacks, or None if it is the base."""
    for identity in link.files:
        if not ((file := _find(*found, identity)) and identify(*file).hash == identity.hash):
            return identity
    return None


def _find(tree: Tree, entry: str | None, identity: FileIdentity) -> tuple[str, Blob] | None:
    """Return the file that can be the wanted one. A plain file is hashed only to choose among several."""
    paths = tree.paths() if entry is None or isinstance(tree, Archive) else read_model(tree, entry).storages
    found = [(path, tree.blob(path)) for path in paths if tree.blob(path).size == identity.size]
    found.sort(key=lambda file: file[0] != identity.path)
    if not isinstance(tree, Archive) and (len(found) == 1 or (found and found[0][0] == identity.path)):
        return found[0]
    return next(((path, blob) for path, blob in found if identify(path, blob).hash == identity.hash), None)
