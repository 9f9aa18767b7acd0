"""Removing archives from a store, without losing those that were packed against them."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from weightsmith.archive.container import is_archive
from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.parallel import thread_count
from weightsmith.core.progress import tell
from weightsmith.core.report import TimedReport, reporting
from weightsmith.sources.store import Store, root_around
from weightsmith.steps.dependants import Scope, released, store_around
from weightsmith.steps.recoding import Recoded
from weightsmith.storage.locations import Location, address_of, label_of, locate, locate_file, place_of
from weightsmith.storage.outputs import output_at
from weightsmith.storage.rules import ARCHIVE_SUFFIX


@dataclass(frozen=True, kw_only=True)
class RemoveReport(TimedReport):
    removed: list[str]
    stores: list[str]  # where dependants were looked for
    recoded: list[Recoded]
    freed_bytes: int  # less what the dependants grew by


@reporting
def remove(
    src: Location | Iterable[Location], *, store: Location | None = None, threads: int | None = None
) -> RemoveReport:
    """Delete archives. Those that need one are first recoded against another base, and verified.

    An archive stays if a dependant that it has recorded cannot be found. `store` names the folder that holds
    all the dependants that are left.
    """
    threads = thread_count(threads)
    given = [os.fspath(each) for each in ([src] if isinstance(src, str | os.PathLike) else src)]
    named = {address_of(each): each for each in given}
    if store is not None and locate(store)[1] is not None:
        raise UsageError(f"--store is a folder of archives, and {label_of(store)} is a file.")
    listed = cache(store_around if store is None else Store.at)
    stores = {}
    for address, location in named.items():
        _require_archive(location)
        stores[address] = listed(root_around(place_of(location)) if store is None else os.fspath(store))
        if store is not None and not stores[address].has(location):
            raise UsageError(
                f"{label_of(location)} is not in {label_of(store)}. Give a --store that holds it and its "
                "dependants."
            )
    recoded: list[Recoded] = []
    freed = 0
    for address in _dependants_first(stores):
        location, scope = named[address], Scope(stores[address], named, is_complete=store is not None)
        with released(location, scope, threads) as own:
            grown = sum(each.output_bytes - each.source_bytes for each in own)
            freed += locate_file(location, "").size - grown
            output_at(location, force=True, is_archive=True).remove()
        scope.store.refresh(location)
        recoded += own
        if len(named) > 1:  # a later one may fail
            tell(f"Removed {label_of(location)}.")
    return RemoveReport(
        removed=list(map(label_of, named.values())),
        stores=list(dict.fromkeys(label_of(each.root) for each in stores.values())),
        recoded=recoded,
        freed_bytes=freed,
    )


def _require_archive(location: str) -> None:
    blob = locate_file(location, "Name the archives in it that are to go.")
    if not is_archive(blob) and not blob.label.lower().endswith(ARCHIVE_SUFFIX):
        raise InputError(f"{blob.label} is not a Weightsmith archive, and `remove` deletes nothing else.")


def _dependants_first(stores: Mapping[str, Store]) -> list[str]:
    """Order the addresses so that none that is to go need be recoded. Links come first."""
    seen: set[str] = set()

    def visit(address: str) -> Iterator[str]:
        if address in stores and address not in seen:
            seen.add(address)
            for each in stores[address].dependants_of(address):
                yield from visit(address_of(each.location))
            yield address

    starts = sorted(stores, key=lambda address: not os.path.islink(address))
    return [address for start in starts for address in visit(start)]
