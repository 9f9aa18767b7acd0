"""How one archive records where another file lies, and where such a link may lead later."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from weightsmith.core.errors import UsageError
from weightsmith.storage.hub_address import is_hub
from weightsmith.storage.locations import Location, address_of, is_remote, local_path, place_of
from weightsmith.storage.rules import ARCHIVE_SUFFIX
from weightsmith.storage.urls import Url

_MOST_SYMLINKS = 40  # in a row, as Linux allows


def link_to(base: str, archive: Location) -> str:
    """Return the link that an archive records: relative within a store or machine, and never signed."""
    target, origin = place_of(base), place_of(archive)
    if isinstance(target, Url):
        return (isinstance(origin, Url) and target.route_from(origin.parent)) or str(target)
    if isinstance(origin, Url):
        return _real(base).name  # found if it is uploaded beside the archive
    try:
        return Path(os.path.relpath(_real(base), _real(archive).parent)).as_posix()
    except ValueError:  # on another drive
        return _real(base).as_posix()


def resolve_link(archive: str, link: str) -> str | None:
    """Return where a link leads, or None for a host that the user has not named, as anyone can link."""
    if link.startswith("hf://"):
        return link
    origin = place_of(archive)
    if "://" in link:
        with suppress(UsageError):
            if isinstance(origin, Url) and (route := Url.parse(link).route_from(origin.parent)):
                return origin.parent.follow(route).reveal()
        return None
    if link.replace("\\", "/").startswith("//"):  # on Windows, that names a server
        return None
    if isinstance(origin, Url):
        return origin.parent.follow(link).reveal()
    target = os.path.normpath(_real(archive).parent / link)
    return target if origin.is_absolute() else os.path.relpath(target)


def guises(location: str) -> list[str]:
    """Return where a base may be now: where it was, or packed or unpacked since under the usual names."""
    if is_hub(location):
        return [location]
    if isinstance(url := place_of(location), Url) and url.query:
        return [guise + url.query for guise in guises(replace(url, query="").reveal())]
    if location.endswith(ARCHIVE_SUFFIX):
        return [location, location.removesuffix(ARCHIVE_SUFFIX)]
    return list(
        dict.fromkeys([location, location + ARCHIVE_SUFFIX, os.path.splitext(location)[0] + ARCHIVE_SUFFIX])
    )


def symlink_route(location: str) -> list[str]:
    """Return the address of a file, and that of each file that it leads to if it is a symbolic link."""
    route = [address_of(location)]
    while not is_remote(location) and os.path.islink(route[-1]) and len(route) <= _MOST_SYMLINKS:
        route.append(address_of(os.path.join(os.path.dirname(route[-1]), os.readlink(route[-1]))))
    return route


def _real(location: Location) -> Path:
    """Resolve the links of the file's folder. Its own may lead to a nameless blob of the Hub's cache."""
    path = Path(os.path.abspath(local_path(location)))
    return path.parent.resolve() / path.name
