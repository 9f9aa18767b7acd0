"""What a user's path or address refers to."""

import os
from pathlib import Path
from typing import TypeAlias

from weightsmith.storage.hub import open_hub
from weightsmith.storage.local import LocalTree
from weightsmith.storage.tree import Tree

Location: TypeAlias = str | os.PathLike[str]


def is_remote(location: Location) -> bool:
    return "://" in os.fspath(location)


def local_path(location: Location) -> Path:
    return Path(os.path.expanduser(location))


def exists(location: str) -> bool:
    """Whether anything is there. The Hub is not asked: it explains itself when it is opened."""
    return location.startswith("hf://") or local_path(location).exists()


def locate(location: Location) -> tuple[Tree, str | None]:
    """A folder and None, or a file's folder and the file's name."""
    text = os.fspath(location)
    if text.startswith("hf://"):
        return open_hub(text)
    path = local_path(text)
    if os.path.isdir(path):
        return LocalTree(path), None
    tree = LocalTree(path.parent)
    tree.blob(path.name)  # refuses a file that is missing
    return tree, path.name
