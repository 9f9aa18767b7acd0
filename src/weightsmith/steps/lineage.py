"""Opening the base that an archive is to be coded against."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from weightsmith.archive.bases import BaseTensors
from weightsmith.archive.writer import Base
from weightsmith.core.errors import InputError, UsageError
from weightsmith.sources.chains import MAX_DEPTH, LinkedArchive, future_chain, identify
from weightsmith.sources.kinship import choose_bases, packed_in
from weightsmith.sources.links import link_to
from weightsmith.sources.sketch import Sketch
from weightsmith.sources.source import Source, open_source
from weightsmith.sources.store import Store, root_around
from weightsmith.storage.hub import HubTree
from weightsmith.storage.locations import Location, Place, is_within, location_of, place_of
from weightsmith.storage.locks import held


@dataclass(frozen=True)
class Lineage:
    """A base, and the chain behind it."""

    source: Source
    chain: list[str]  # the base itself first

    @staticmethod
    def behind(location: Location) -> "Lineage":
        return Lineage(open_source(location), list(future_chain(os.fspath(location))))

    @staticmethod
    def of(location: Location, packed: Source) -> "Lineage":
        lineage = Lineage.behind(location)
        source = lineage.source
        if not any(model.checkpoint for model in source.own_models):
            raise InputError(f"{source.label} holds no weights, so it cannot be a base.")
        if any(is_within(link, packed.label) for link in lineage.chain):
            raise UsageError(
                f"The base {source.label} is part of {packed.label} or depends on it, so the archive could "
                "never replace it. Choose another base."
            )
        return lineage

    @property
    def is_too_deep(self) -> bool:
        return len(self.chain) > MAX_DEPTH

    def places(self) -> tuple[Place, ...]:
        return tuple(map(place_of, self.chain))

    def held(self) -> AbstractContextManager[None]:
        """Lock the base, so that no other run removes it before the new archive is there to be seen."""
        tree = self.source.tree
        return held(place_of(tree.location), tree.file) if isinstance(tree, LinkedArchive) else nullcontext()

    def base_for(self, archive: Location) -> Base:
        tree, entry = self.source.tree, self.source.entry
        location = tree.address(entry) if isinstance(tree, HubTree) else link_to(self.source.label, archive)
        return Base(
            BaseTensors(self.source.own_models),
            location,
            lambda path: identify(path, tree.blob(path)),
            tree if isinstance(tree, LinkedArchive) else None,
        )


def base_in_store(source: Source, output: Place, threads: int | None) -> str | None:
    """Return the archive near `output` that predicts the source best, if any does."""
    store = Store.at(root_around(output))
    apart = [each for each in store.locations if is_within(each, source.label)]
    old = packed_in(store, [location_of(output), source.label, *apart], threads)
    return choose_bases({"": Sketch.of(source)}, old)[""]
