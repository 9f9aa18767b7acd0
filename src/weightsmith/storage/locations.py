"""What a user's path or address refers to."""

import os
import re
from functools import lru_cache
from pathlib import Path
from typing import TypeAlias
from urllib.parse import unquote

from weightsmith.core.blob import Blob
from weightsmith.core.errors import InputError, UsageError
from weightsmith.storage.hub import open_hub
from weightsmith.storage.hub_address import is_hub
from weightsmith.storage.local import LocalTree
from weightsmith.storage.remote import open_remote
from weightsmith.storage.stores import RemoteStore
from weightsmith.storage.tree import Tree
from weightsmith.storage.urls import Url, redact

Location: TypeAlias = str | os.PathLike[str]
Place: TypeAlias = Path | Url

STDOUT = Path("-")  # as an output. It is told by identity, since `./-` is equal to it and names a file.
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")
_FILE = re.compile(r"file://(?:localhost(?=/))?(?:/(?=[A-Za-z]:/))?(.*)", re.IGNORECASE | re.DOTALL)
_parsed = lru_cache(maxsize=16)(Path)  # a batch asks for each path a dozen times, and parsing is slow


def is_remote(location: Location) -> bool:
    text = os.fspath(location)
    return "://" in text and not _FILE.match(text)


def local_path(location: Location) -> Path:
    text = os.fspath(location)
    if url := _FILE.match(text):
        text = unquote(url[1], errors="surrogateescape")
    return _parsed(os.path.expanduser(text))


def place_of(location: Location | Url) -> Place:
    if isinstance(location, Url):
        return location
    if location is STDOUT:
        return STDOUT
    return Url.parse(os.fspath(location)) if is_remote(location) else local_path(location)


def destination_of(dst: Location) -> Place:
    """Return the place that a user gives as `-o`, where `-` is stdout."""
    return STDOUT if dst == "-" else place_of(dst)


def ends_in_slash(location: Location) -> bool:
    return os.fspath(location).endswith(("/", os.sep))


def lacks_suffix(place: Place) -> bool:
    """Say whether a name has no suffix. The `.5B` of `Qwen-0.5B` is none."""
    return not place.suffix or place.suffix[1].isdigit()


def location_of(place: Place) -> str:
    """Return the location with any credentials, so that it can be opened again."""
    return place.reveal() if isinstance(place, Url) else str(place)


def label_of(location: Location) -> str:
    """Return how messages, reports and receipts name a location: as it was written, less any credentials."""
    text = os.fspath(location)
    if not is_remote(text):
        return text
    try:
        url = Url.parse(text)
    except UsageError:
        return redact(text)
    return str(url) if url.login or url.query else text


def address_of(location: str) -> str:
    """Return one spelling for each place, with slashes and without credentials.

    A file's own link is not followed: in the Hub's cache, many names link to one blob.
    """
    if is_remote(location):
        return str(Url.parse(location))
    path = local_path(location)
    return (
        path.resolve() if os.path.isdir(path) else Path(os.path.realpath(path.parent), path.name)
    ).as_posix()


def is_within(location: Location, outer: Location) -> bool:
    """Return whether `location` is `outer`, or lies in it."""
    place, folder = place_of(location), place_of(outer)
    if isinstance(place, Path):
        return isinstance(folder, Path) and place.resolve().is_relative_to(folder.resolve())
    route = None if isinstance(folder, Path) else place.route_from(folder)
    return route is not None and route.split("/")[0] != ".."


def is_folder(place: Place) -> bool:
    if isinstance(place, Path):
        return place.is_dir()
    status = RemoteStore(place).status(place)
    return status is not None and status.is_folder


def exists(location: str) -> bool:
    """Return whether anything is there. The Hub is not asked: it explains itself when it is opened."""
    if is_hub(location):
        return True
    place = place_of(location)
    return place.exists() if isinstance(place, Path) else RemoteStore(place).status(place) is not None


def locate(location: Location) -> tuple[Tree, str | None]:
    """Return a folder and None, or a file's folder and the file's name."""
    text = os.fspath(location)
    if is_hub(text):
        return open_hub(text)
    path = place_of(text)
    if isinstance(path, Url):
        return open_remote(path)
    if os.path.isdir(path):
        return LocalTree(path), None
    if HUB_NAME.fullmatch(text) and not (path.suffix[1:].isalpha() or os.path.lexists(path.parent)):
        raise InputError(f"{text} does not exist. For a model on the Hub, write hf://{text}.")
    tree = LocalTree(path.parent)
    tree.blob(path.name)  # refuses a file that is missing
    return tree, path.name


def locate_file(location: Location, remedy: str) -> Blob:
    """Return the bytes of one file. A folder is refused, with `remedy`."""
    tree, name = locate(location)
    if name is None:
        raise InputError(f"{tree.label} is a folder. {remedy}")
    return tree.blob(name)
