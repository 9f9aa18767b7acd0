"""The output folder of a batch, whose tree mirrors that of the sources."""

import os
import posixpath
import shutil
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from weightsmith.batch.receipts import place_hash, read_receipt, receipt_location
from weightsmith.core.errors import OutputError
from weightsmith.sources.folders import RECORDS
from weightsmith.sources.items import Item
from weightsmith.sources.lists import inside
from weightsmith.storage.disk import SCRATCH_NAME
from weightsmith.storage.locations import address_of, exists, is_remote, local_path, locate
from weightsmith.storage.rules import ARCHIVE_SUFFIX
from weightsmith.storage.tree import folders_above, is_safe_path
from weightsmith.storage.urls import redact


class Mirror:
    def __init__(self, folder: str, verb: str) -> None:
        if not is_remote(folder) and os.path.lexists(local_path(folder)) and not local_path(folder).is_dir():
            raise OutputError(f"{folder} is not a folder. Give --out-dir a folder, or a new name.")
        self.folder = folder
        self._verb = verb
        self._prefix = posixpath.join(address_of(folder), "")
        self._prefix_of = cache(lambda folder: posixpath.join(address_of(folder), ""))
        self._receipts = cache(self._list_receipts)

    def output(self, name: str) -> str:
        return inside(self.folder, name)

    def receipt(self, name: str) -> str:
        return receipt_location(self.folder, self._verb, name)

    def is_output(self, folder: str, path: str) -> bool:
        """Say whether a search of `folder` must pass over `path`.

        That is all of an output folder within it. Where sources and outputs share a folder, receipts decide.
        """
        searched = self._prefix_of(folder)
        if not (searched + path).startswith(self._prefix):
            return False
        if not searched.startswith(self._prefix):
            return True
        name = (searched + path).removeprefix(self._prefix)
        return any(f"{output}.json" in self._receipts() for output in (name, *folders_above(name)))

    def was_run(self, top: Item) -> bool:
        """Say whether an earlier batch packed this folder as the top of a run."""
        name = top.relative + ARCHIVE_SUFFIX
        receipt = read_receipt(self.receipt(name)) if f"{name}.json" in self._receipts() else None
        return receipt is not None and receipt.source == place_hash(top.location)

    def check(self, planned: Sequence[tuple[Item, str]]) -> None:
        """Refuse the whole batch if outputs would land on each other, or on a source."""
        owners: dict[str, Item] = {}
        for item, name in planned:
            if not is_safe_path(name.rstrip("/")):
                raise OutputError(f"{redact(item.location)} has a name that no output can take. Rename it.")
            if (other := owners.setdefault(_folded(name), item)) is not item:
                raise self._collision(other, item, name)
        sources = {address_of(item.location): item for item, _ in planned}
        for item, name in planned:
            for folder in folders_above(name.rstrip("/")):
                if outer := owners.get(_folded(folder)):
                    raise self._collision(outer, item, folder)
            address = self._prefix + name.rstrip("/")
            for place in (*folders_above(address), address):
                if source := sources.get(place):
                    raise OutputError(
                        f"{redact(self.output(name))} would change the source {redact(source.location)}, "
                        "so nothing was done. Choose an --out-dir elsewhere."
                    )

    def sweep(self, names: Iterable[str]) -> None:
        """Remove the scratch files that a killed run left for these outputs. Buckets are left none."""
        if is_remote(self.folder):
            return
        ours: defaultdict[Path, set[str]] = defaultdict(set)
        folders = set()
        for name in names:
            output, receipt = local_path(self.output(name)), local_path(self.receipt(name))
            ours[output.parent].add(output.name[:40])
            ours[receipt.parent].add(receipt.name[:40])
            if name.endswith("/"):
                folders.add(output)
        for folder in ours.keys() | folders:
            with suppress(OSError):  # the job says so if it cannot write there
                for path in folder.iterdir():
                    match = SCRATCH_NAME.fullmatch(path.name)
                    if match and (folder in folders or match[1] in ours[folder]):
                        remove = shutil.rmtree if path.is_dir() else os.unlink
                        remove(path)

    def _list_receipts(self) -> set[str]:
        location = inside(self.folder, f"{RECORDS}/{self._verb}")
        return set(locate(location)[0].paths()) if exists(location) else set()

    def _collision(self, first: Item, second: Item, name: str) -> OutputError:
        return OutputError(
            f"{redact(first.location)} and {redact(second.location)} would both be written to "
            f"{redact(self.output(name))}, so nothing was done. Rename one, or name a folder that holds both."
        )


def _folded(name: str) -> str:
    """Many disks tell neither cases nor the two spellings of an accent apart."""
    return unicodedata.normalize("NFC", name.rstrip("/")).casefold()
