"""Opening the base that an archive is to be coded against."""

import os
from dataclasses import dataclass

from weightsmith.archive.bases import BaseTensors
from weightsmith.archive.writer import Base
from weightsmith.core.errors import InputError, UsageError
from weightsmith.sources.chains import MAX_DEPTH, future_chain, identify, link_to
from weightsmith.sources.source import Source, open_source
from weightsmith.storage.hub import HubTree
from weightsmith.storage.locations import Location, Place, is_within, place_of


@dataclass(frozen=True)
class Lineage:
    """A base, and the chain behind it."""

    source: Source
    chain: list[str]  # the base itself first

    @staticmethod
    def of(location: Location, packed: Source) -> "Lineage":
        source = open_source(location)
        if not any(model.checkpoint for model in source.own_models):
            raise InputError(f"{source.label} holds no weights, so it cannot be a base.")
        lineage = Lineage(source, list(future_chain(os.fspath(location))))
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

    def base_for(self, archive: Location) -> Base:
        tree, entry = self.source.tree, self.source.entry
        location = tree.address(entry) if isinstance(tree, HubTree) else link_to(self.source.label, archive)
        return Base(
            BaseTensors(self.source.own_models), location, lambda path: identify(path, tree.blob(path))
        )
