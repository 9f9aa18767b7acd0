"""Models on the Hugging Face Hub, named `hf://owner/repo[@revision][/path]` and read through its cache."""

import posixpath
from pathlib import Path

from weightsmith.core.blob import Blob
from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.core.units import some_of
from weightsmith.storage.hub_address import HubAddress
from weightsmith.storage.hub_copies import copies_among
from weightsmith.storage.hub_snapshot import Snapshot, snapshot_of
from weightsmith.storage.local import FileBlob
from weightsmith.storage.tree import Tree


class HubTree(Tree):
    """A folder of a repository at one commit. A file is downloaded when it is first opened."""

    def __init__(self, snapshot: Snapshot, folder: str) -> None:
        self.label = str(HubAddress(snapshot.repo, None, folder))
        self.is_listed = snapshot.is_listed  # or else only the cached files are known
        self._snapshot = snapshot
        self._folder = folder
        prefix = posixpath.join(folder, "")
        self._sizes = {
            file.removeprefix(prefix): size
            for file, size in sorted(snapshot.sizes.items())
            if file.startswith(prefix)
        }
        self._blobs: dict[str, Blob] = {}

    def address(self, path: str | None) -> str:
        """Return an address of this folder, or of a file in it, that is pinned to the commit."""
        snapshot = self._snapshot
        return str(HubAddress(snapshot.repo, snapshot.commit, posixpath.join(self._folder, path or "")))

    def copies(self) -> list[str]:
        """Return what `paths` leaves out: the safetensors model again, in other formats."""
        return copies_among(self._sizes)

    def note_gaps(self) -> None:
        """Note where `paths` falls short of what the Hub has now, or may do."""
        snapshot = self._snapshot
        if copies := self.copies():
            note(
                f"Left out, as the same model in other formats: {', '.join(copies)}. To pack one, name it in "
                "the address."
            )
        if not snapshot.is_listed:
            note(
                f"The Hub could not list {self.label}, so only its cached files were taken, and it may have "
                f"more: {some_of(self.paths())}."
            )
        elif snapshot.may_be_stale:
            note(f"{self.label} was read from the cache, at {snapshot.commit}. It may have changed.")

    def listed_size(self, path: str) -> int:
        """Return a file's size with no download, or 0 if the listing has none."""
        return self._sizes[path]

    def paths(self) -> list[str]:
        return sorted(self._sizes.keys() - set(self.copies()))

    def has(self, path: str) -> bool:
        return path in self._sizes

    def blob(self, path: str) -> Blob:
        if path not in self._blobs:
            self._blobs[path] = FileBlob(self.local_path(path), f"{self.label}/{path}")
        return self._blobs[path]

    def place(self, path: str) -> None:
        return None

    def local_path(self, path: str) -> Path:
        return self._snapshot.fetch(posixpath.join(self._folder, path))


def open_hub(location: str) -> tuple[HubTree, str | None]:
    """Return the folder that `location` names, or the folder and name of the file that it names."""
    address = HubAddress.parse(location)
    snapshot = snapshot_of(address.repo, address.revision, str(address))
    if address.path in snapshot.sizes:
        folder, name = posixpath.split(address.path)
        return HubTree(snapshot, folder), name
    tree = HubTree(snapshot, address.path)
    if tree.paths():
        return tree, None
    files = some_of(sorted(snapshot.sizes), 12)
    if snapshot.is_listed:
        raise InputError(f"{address} does not exist. The repository holds: {files}.")
    raise InputError(
        f"{address} does not exist in the cache, and the Hub cannot list it. Cached are: {files}."
    )
