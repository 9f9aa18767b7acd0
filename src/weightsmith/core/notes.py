"""Notes: what the user should know, a sentence each. Any layer may make one, and the job's report gets it.

They are only ever shown. A fact that code needs is a field.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from weightsmith.core.context import setting

_notes: ContextVar[dict[str, None] | None] = ContextVar("notes", default=None)


def note(*sentences: str) -> None:
    """Add to the notes that this thread is collecting. A repeat is dropped."""
    if (notes := _notes.get()) is not None:
        notes.update(dict.fromkeys(sentences))


@contextmanager
def collecting() -> Iterator[Collection[str]]:
    """Yield the notes that are made meanwhile, in order. An outer collector gets none of them."""
    notes: dict[str, None] = {}
    with setting(_notes, notes):
        yield notes
