"""Where tensors that a caller holds were opened from, so that saving them replaces none of those files."""

import os
from collections.abc import Iterable

from weightsmith.core.tensor import Tensor
from weightsmith.sources.source import open_source
from weightsmith.storage.locations import Location, Place, is_remote, local_path


def mark_origin(tensors: Iterable[Tensor], src: Location, base: Location | None) -> None:
    origin = _anchored(src), None if base is None else _anchored(base)
    for tensor in tensors:
        tensor.origin = origin


def inputs_of(values: Iterable[object]) -> tuple[Place, ...]:
    origins = {value.origin for value in values if isinstance(value, Tensor) and value.origin}
    return tuple(place for origin in origins for place in open_source(*origin).inputs())


def _anchored(location: Location) -> str:
    """Return an absolute location, since the caller may change its working folder."""
    return os.fspath(location if is_remote(location) else local_path(location).absolute())
