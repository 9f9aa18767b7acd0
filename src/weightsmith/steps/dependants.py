"""The one guard before an archive is removed or replaced: those that need it are recoded, or it stays.

A base is known by the hashes of its files, and recoding keeps them. So only direct dependants change, and
whenever the work stops, every archive unpacks.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from weightsmith.archive.container import is_archive
from weightsmith.archive.index import Index
from weightsmith.core.context import setting
from weightsmith.core.errors import InputError, OutputError, WeightsmithError
from weightsmith.core.progress import tell
from weightsmith.core.units import some_of
from weightsmith.sources.chains import LinkedArchive, open_archive
from weightsmith.sources.records import recording, records_around, records_of
from weightsmith.sources.store import Store, Summary, root_around, widened
from weightsmith.steps.recoding import Recoded, rebase
from weightsmith.storage.hub_address import is_hub
from weightsmith.storage.locations import (
    STDOUT,
    Place,
    address_of,
    exists,
    is_folder,
    is_remote,
    label_of,
    local_path,
    locate_file,
    location_of,
    place_of,
)
from weightsmith.storage.locks import held
from weightsmith.storage.outputs import Output


@dataclass(frozen=True)
class Scope:
    """Where dependants are looked for. Work on many archives lists its store once, and shares this."""

    store: Store
    leaving: Collection[str] = ()  # addresses of archives that are to go too, and so become nobody's base
    is_complete: bool = False  # the user has said that no dependant lies elsewhere


_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)


def store_around(root: str) -> Store:
    """Return a store with the archives that lie beside it or are recorded near it, which may need its own."""
    store = Store.at(widened(root))
    if not is_remote(root):
        near = Store.near(local_path(store.root) / "_").archives.values()
        beside = (each.location for each in near if each.needs)
        for location in (*beside, *filter(None, (each.location for each in records_around(store)))):
            if (address := address_of(location)) not in store.archives and address not in store.unreadable:
                store.refresh(location)
                store.nearby.add(address)
                store.unreadable.pop(address, None)
    return store


def plain_base_of(archive: LinkedArchive) -> str | None:
    """Return the file or folder at the end of its chain, unless that is an archive or on the Hub."""
    location, tree, _ = [(archive.location, archive, None), *archive.links()][-1]
    return None if isinstance(tree, LinkedArchive) or is_hub(location) else location


def needed_in_turn(archive: LinkedArchive, is_deleted: Callable[[str], bool]) -> str | None:
    """Return the label of an archive that stands in for its plain base, and itself needs what is deleted.

    That base may have been vouched for, and be deleted too.
    """
    if (plain := plain_base_of(archive)) is None:
        return None
    store = store_around(root_around(place_of(archive.location)))
    for each in () if is_remote(plain) else Store.near(local_path(plain)).archives.values():
        store.refresh(each.location)
    for each in store.behind(Summary.of(archive.location, archive.index)):
        if each.link and not is_hub(each.link) and is_deleted(each.link):
            return label_of(each.location)
    return None


def within(scope: Scope | None) -> AbstractContextManager[None]:
    """Jobs that run inside this look for dependants there, and list no store themselves."""
    return setting(_scope, scope)


@contextmanager
def replacing(
    output: Output, places: Iterable[Place], threads: int | None, successor: Index | None = None
) -> Iterator[None]:
    """Inside this, the `output` may write over the files at `places`.

    If it is an archive with the index `successor`, the dependants that this serves are left as they are.
    """
    own = None if output.path is STDOUT else location_of(output.path)
    new = Summary.of(own, successor) if own and successor and output.is_archive else None
    with ExitStack() as stack:
        archives, originals = [], []
        for place in places if own and output.force else ():
            if not exists(location := location_of(place)) or is_folder(place):
                continue
            Output(place, True, output.inputs, is_archive=True)  # refuses an input before anything is recoded
            if is_archive(locate_file(location, "")):
                archives.append(location)
            elif isinstance(place, Path):
                originals.append(place)
        recoded = _release_originals(originals, output.path, threads)
        for location in archives:
            recoded += stack.enter_context(released(location, _scope.get() if new else None, threads, new))
        if new and not archives:
            stack.enter_context(recording(new.location, new))
        if recoded:
            names = some_of([each.path for each in recoded], 5)
            tell(f"Coded against another base, as {output.location} is replaced: {names}.")
        yield


@contextmanager
def released(
    location: str, scope: Scope | None, threads: int | None, successor: Summary | None = None
) -> Iterator[list[Recoded]]:
    """Inside this, no archive needs the one at `location`, and no run can make one that does."""
    place, address = place_of(location), address_of(location)
    with held(place, locate_file(location, "Name one archive."), alone=True):
        old = Store(location, [location]).archives.get(address)
        loses_nothing = bool(old and successor and successor.holds >= old.holds)
        recoded = []
        if not (loses_nothing and successor and not successor.needs):
            scope = scope or Scope(store_around(root_around(place)))
            try:
                if not loses_nothing:
                    _require_known(location, scope, is_removed=successor is None)
                recoded = _release(location, scope, threads, successor)
            except InputError as error:
                raise InputError(
                    f"{label_of(location)} stays, as other archives may need it. {error}"
                ) from None
        with recording(location, successor):
            yield recoded


def _require_known(location: str, scope: Scope, is_removed: bool) -> None:
    """Add the recorded dependants to the store, and raise unless it then has them all."""
    store, address = scope.store, address_of(location)
    store.refresh(location)
    for record in records_of(location, own.holds) if (own := store.archives.get(address)) else ():
        if record.location:
            store.refresh(record.location)
        there = record.location and store.archives.get(address_of(record.location))
        if any(
            each.content == record.content
            for each in chain([there] if there else [], store.archives.values())
        ):
            continue
        if not scope.is_complete:
            raise InputError(
                f"{label_of(record.location or record.link)} was packed against it, and has been moved or "
                f"deleted. Say where to look with `weightsmith remove {label_of(location)} --store DIR`: "
                "what is not under DIR then counts as deleted."
            )
        record.delete()
    for other, why in store.unreadable.items():
        if other != address and other not in scope.leaving:
            raise InputError(f"{why} Mend that, or move it out of {label_of(store.root)}.")
    if is_removed and os.path.islink(alias := store.aliases.get(address, "")):
        raise InputError(f"{alias} is a link to it. Remove that first.")


def _release(location: str, scope: Scope, threads: int | None, successor: Summary | None) -> list[Recoded]:
    store, address = scope.store, address_of(location)
    store.refresh(location)
    found = store.dependants_of(location)
    behind = {address_of(each.location) for each in store.behind(successor)} if found and successor else ()
    if circular := next((each for each in found if address_of(each.location) in behind), None):
        raise InputError(
            f"Its successor needs {label_of(circular.location)}, which needs it. Choose another base."
        )
    found = [each for each in found if not (successor and successor.serves(each))]
    if not (found := [each for each in found if not _has_own_base(each, store)]):
        return []
    archives = [_opened(each.location, location) for each in found]
    recoded = rebase(
        archives, lambda link: (own := address_of(link)) == address or own in scope.leaving, threads
    )
    for each in found:
        store.refresh(each.location)
    if not isinstance(place_of(location), Path) and _has_new_records(location, store, successor):
        raise OutputError(
            f"Another run has just packed against {label_of(location)}, so it stays. Try again."
        )
    return recoded


def _has_own_base(dependant: Summary, store: Store) -> bool:
    """Say whether an archive outside the store was packed against a plain base that is still as it was."""
    if address_of(dependant.location) in store.nearby and dependant.link and exists(dependant.link):
        with suppress(WeightsmithError):
            (archive := open_archive(dependant.location)).chain()
            return not isinstance(archive.base[1], LinkedArchive)
    return False


def _has_new_records(location: str, store: Store, successor: Summary | None) -> bool:
    """Say whether a dependant has appeared meanwhile, as it may in a bucket, which has no locks."""
    for record in records_of(location, Summary.read(location).holds):
        if record.location:
            store.refresh(record.location)
    return any(not (successor and successor.serves(each)) for each in store.dependants_of(location))


def _opened(dependant: str, base: str) -> LinkedArchive:
    """Open a dependant and check its chain, by `base` if its own link leads nowhere."""
    with suppress(InputError):
        (archive := open_archive(dependant)).chain()
        return archive
    (archive := open_archive(dependant, base)).chain()
    return archive


def _release_originals(files: list[Path], output: Place, threads: int | None) -> list[Recoded]:
    """Recode the archives nearby that were packed against these files, which keep no record of them."""
    if not files or not isinstance(output, Path):
        return []
    store = scope.store if (scope := _scope.get()) else Store.near(output)
    addresses = {address_of(str(file)) for file in files}
    places = {*addresses, *(str(folder) for address in addresses for folder in Path(address).parents)}
    recoded = []
    for place in sorted(places):
        archives = []
        for each in store.dependants_of(place):
            with suppress(WeightsmithError):  # then it cannot be unpacked as it is
                archive = open_archive(each.location)
                if not addresses.isdisjoint(address_of(str(needed)) for needed in archive.places_of_bases()):
                    archive.chain()
                    archives.append(archive)
        recoded += rebase(archives, lambda link: False, threads) if archives else []
    return recoded
