"""What an archive holds, or which archives a store has, and which of them need which."""

import os
from dataclasses import dataclass

from weightsmith.core.errors import InputError, WeightsmithError
from weightsmith.core.parallel import ordered_map, thread_count
from weightsmith.core.progress import announced
from weightsmith.core.report import Failure, Report
from weightsmith.sources.chains import LinkedArchive, open_archive
from weightsmith.sources.store import Store, root_around
from weightsmith.storage.locations import Location, address_of, label_of, locate, place_of


@dataclass(frozen=True, kw_only=True)
class ListedFile:
    path: str
    bytes: int


@dataclass(frozen=True, kw_only=True)
class ListedArchive:
    path: str
    lossy: bool
    stored_bytes: int
    content_bytes: int
    files: list[ListedFile]
    base: str | None  # where it is, or else where it was
    depth: int  # the links behind it, as far as they can be followed
    dependants: list[str]  # the archives of the store whose own base it is
    problem: str | None  # why it cannot be unpacked


@dataclass(frozen=True, kw_only=True)
class ListReport(Report):
    source: str
    store: str
    archives: list[ListedArchive]
    stored_bytes: int
    content_bytes: int
    failures: list[Failure]  # the archives that cannot be opened or unpacked


def list_archives(src: Location, *, quick: bool = False, threads: int | None = None) -> ListReport:
    """List one archive, or all under a folder.

    The archives that they need as bases are read through for damage, unless `quick`. Nothing is decoded: that
    is for `verify`.
    """
    named, threads = os.fspath(src), thread_count(threads)
    is_one = locate(named)[1] is not None
    store = Store.at(root_around(place_of(named)) if is_one else named)
    if not is_one and not store.locations:
        raise InputError(f"{label_of(named)} holds no archive.")
    links = _Links()
    failures = [] if is_one else [Failure(label_of(named), why) for why in store.closed.values()]
    for location in [named] if is_one else store.locations:
        try:
            links.follow(open_archive(location))
        except WeightsmithError as error:
            if is_one:
                raise
            failures.append(Failure(label_of(location), str(error)))
    if not quick:
        links.check_bases(threads)
    archives = [links.entry(each, store) for each in links.listed]
    return ListReport(
        source=label_of(named),
        store=label_of(store.root),
        archives=archives,
        stored_bytes=sum(each.stored_bytes for each in archives),
        content_bytes=sum(each.content_bytes for each in archives),
        failures=failures + [Failure(each.path, each.problem) for each in archives if each.problem],
    )


class _Links:
    """Archives by their addresses, with the base of each, so that a long chain is followed once."""

    def __init__(self) -> None:
        self.listed: list[LinkedArchive] = []
        self._archives: dict[str, LinkedArchive] = {}
        self._bases: dict[str, str] = {}
        self._problems: dict[str, str] = {}

    def follow(self, archive: LinkedArchive) -> None:
        self.listed.append(archive)
        while (address := address_of(archive.location)) not in self._archives:
            self._archives[address] = archive
            if archive.index.base is None:
                return
            try:
                self._bases[address], tree, _ = archive.base
                archive.base_files()
            except WeightsmithError as error:
                self._problems[address] = str(error)
                return
            if not isinstance(tree, LinkedArchive):
                return
            archive = tree

    def check_bases(self, threads: int) -> None:
        def damage(address: str) -> str | None:
            try:
                self._archives[address].check_blocks()
            except WeightsmithError as error:
                return str(error)
            return None

        needed = sorted(self._archives.keys() & map(address_of, self._bases.values()))
        found = announced("Checking bases", ordered_map(damage, needed, threads), len(needed))
        self._problems |= {address: why for address, why in zip(needed, found, strict=True) if why}

    def entry(self, archive: LinkedArchive, store: Store) -> ListedArchive:
        index, chain = archive.index, [address_of(archive.location)]
        while chain[-1] in self._bases and chain[-1] not in chain[:-1]:
            chain.append(address_of(self._bases[chain[-1]]))
        label = label_of(archive.location)
        problem = next((self._problems[each] for each in chain if each in self._problems), None)
        if problem and chain[0] not in self._problems:
            problem = f"{label} needs a base that cannot be read. {problem}"
        elif chain[-1] in chain[:-1]:
            problem = f"The chain of bases at {label} loops."
        return ListedArchive(
            path=label,
            lossy=index.lossy,
            stored_bytes=archive.file.size,
            content_bytes=sum(file.size for file in index.files),
            files=[ListedFile(path=file.path, bytes=file.size) for file in index.files],
            base=label_of(self._bases.get(chain[0], index.base.location)) if index.base else None,
            depth=len(chain) - 1,
            dependants=[label_of(each.location) for each in store.dependants_of(archive.location)],
            problem=problem,
        )
