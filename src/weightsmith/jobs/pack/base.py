"""Opening the base that an archive is to be coded against."""

import os
from dataclasses import dataclass
from pathlib import Path

from weightsmith.archive.bases import BaseTensors
from weightsmith.archive.writer import Base
from weightsmith.core.errors import InputError, UsageError
from weightsmith.sources.chains import MAX_DEPTH, future_chain, identify, link_to
from weightsmith.sources.source import Source, open_source
from weightsmith.storage.hub import HubTree
from weightsmith.storage.locations import Location, is_remote, local_path


@dataclass(frozen=True)
class Lineage:
    """A base, and the chain behind it."""

    source: Source
    chain: list[str]  # the base itself first

    @staticmethod
    def of(location: Location, packed: Source) -> "Lineage":
        source = open_source(location)
        if not any(model.checkpoint for model in source.models):
            raise InputError(f"{source.label} holds no weights, so it cannot be a base.")
        lineage = Lineage(source, list(future_chain(os.fspath(location))))
        if packed.local and any(
            link.resolve().is_relative_to(packed.local.resolve()) for link in lineage.local_links()
        ):
            raise UsageError(
                f"The base {source.label} is part of {packed.label} or depends on it, so the archive could "
                "never replace it. Choose another base."
            )
        return lineage

    @property
    def is_too_deep(self) -> bool:
        return len(self.chain) > MAX_DEPTH

    def local_links(self) -> tuple[Path, ...]:
        return tuple(local_path(link) for link in self.chain if not is_remote(link))

    def base_for(self, archive: Location) -> Base:
        tree, entry = self.source.tree, self.source.entry
        location = tree.address(entry) if isinstance(tree, HubTree) else link_to(self.source.label, archive)
        return Base(BaseTensors(self.source.models), location, lambda path: identify(path, tree.blob(path)))
