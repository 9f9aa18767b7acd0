"""Progress of long work. Jobs announce it, and whoever runs them may show it."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import TypeAlias, TypeVar

from weightsmith.core.context import setting

Advance: TypeAlias = Callable[[int], None]
Display: TypeAlias = Callable[[str, int], AbstractContextManager[Advance]]

T = TypeVar("T")
Chunk = TypeVar("Chunk", bound=Sized)

_display: ContextVar[Display | None] = ContextVar("display", default=None)


def progress(activity: str, total: int) -> AbstractContextManager[Advance]:
    """Announce work of `total` units. The function that this yields takes the units just done."""
    display = _display.get()
    return display(activity, total) if display else nullcontext(lambda done: None)


def announced(
    activity: str, items: Iterable[T], total: int, size: Callable[[T], int] = lambda item: 1
) -> Iterator[T]:
    """Yield the items, as work of `total` units. Each counts as done when the next is asked for."""
    with progress(activity, total) as advance:
        for item in items:
            yield item
            advance(size(item))


def tell(message: str) -> None:
    """Say something that cannot wait for the report, such as what long work will need."""
    logging.getLogger("weightsmith").info(message)


def counted(chunks: Iterable[Chunk], advance: Advance) -> Iterator[Chunk]:
    """Yield the chunks, with their lengths reported as progress while they pass."""
    for chunk in chunks:
        yield chunk
        advance(len(chunk))


def shown_by(display: Display | None) -> AbstractContextManager[None]:
    return setting(_display, display)
