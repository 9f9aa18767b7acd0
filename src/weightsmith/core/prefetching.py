"""Making the next chunks of a stream while the last are being written."""

from collections.abc import Iterable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from weightsmith.core.parallel import BATCH_BYTES, thread_count

T = TypeVar("T", bound=Sized)


def prefetched(chunks: Iterable[T], threads: int | None) -> Iterator[T]:
    """The same chunks, made one batch ahead on one other thread.

    Unlike `ordered_map`, it makes them strictly one after another, as inflating and checksums need.
    """
    stream = iter(chunks)
    if thread_count(threads) == 1:
        yield from stream
        return
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(_next_batch, stream)
        while batch := coming.result():
            coming = pool.submit(_next_batch, stream)
            yield from batch


def _next_batch(stream: Iterator[T]) -> list[T]:
    batch, size = [], 0
    for chunk in stream:
        batch.append(chunk)
        size += len(chunk)
        if size >= BATCH_BYTES:
            break
    return batch
