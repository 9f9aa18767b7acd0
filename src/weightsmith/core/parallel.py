"""Threads over a stream of work, in order and in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from weightsmith.core.errors import UsageError
from weightsmith.core.machine import usable_cores

T = TypeVar("T")
R = TypeVar("R")
Chunk = TypeVar("Chunk", bound=Sized)

# Each thread holds a few blocks, so the default stops where disks stop keeping up anyway.
_MOST_BY_DEFAULT = 8
# Below this, handing work to another thread costs more than it saves, so small blocks go together.
BATCH_BYTES = 1 << 20
_SIDE_BY_SIDE_BYTES = 1 << 30
_LARGEST_KEPT = 16 << 20


def thread_count(threads: int | None) -> int:
    """Return `threads` checked, or by default enough to keep up with a disk."""
    if threads is None:
        return min(usable_cores(), _MOST_BY_DEFAULT)
    if threads < 1:
        raise UsageError(f"The number of threads must be at least 1, not {threads}.")
    return threads


def core_count(threads: int | None) -> int:
    """Return `threads` checked, or by default one for each core, as arithmetic needs."""
    return usable_cores() if threads is None else thread_count(threads)


def ordered_map(function: Callable[[T], R], items: Iterable[T], threads: int | None) -> Iterator[R]:
    """Yield as `map` does, with a few calls running ahead. The caller's thread makes calls too."""
    count = thread_count(threads)
    keep_freed_blocks()
    if count == 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(count - 1)
    pending: deque[tuple[Future[R], T]] = deque()

    def next_result() -> R:
        # A thread that slept here would be woken for each result, and would take a core from one that works.
        for place, (future, item) in enumerate(list(pending)):
            if not pending[0][0].done() and future.cancel():
                pending[place] = _called(function, item), item
        return pending.popleft()[0].result()

    try:
        for item in items:
            pending.append((pool.submit(function, item), item))
            if len(pending) > 2 * count + 2:
                yield next_result()
        while pending:
            yield next_result()
    finally:
        pool.shutdown(cancel_futures=True)


def _called(function: Callable[[T], R], item: T) -> Future[R]:
    """Call the function now, into a future, so that an error waits for its turn as a result does."""
    future: Future[R] = Future()
    try:
        future.set_result(function(item))
    except Exception as error:
        future.set_exception(error)
    return future


@cache
def keep_freed_blocks() -> None:
    """Have one block's memory serve for the next, since fresh pages cost as much as coding them.

    glibc hands large pieces back to the system, but keeps those up to the largest size that it has seen freed
    (mallopt(3)). This one is never touched, and costs nothing.
    """
    np.empty(_LARGEST_KEPT, np.uint8)


def batched(items: Iterable[T], size: Callable[[T], int], least: int = BATCH_BYTES) -> Iterator[list[T]]:
    """Yield the items in lists that each reach the size `least`, but for the last."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        if (total := total + size(item)) >= least:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def prefetched(chunks: Iterable[Chunk], threads: int | None) -> Iterator[Chunk]:
    """Yield the same chunks, made one batch ahead on one other thread.

    Unlike `ordered_map`, it makes them strictly one after another, as inflating and checksums need.
    """
    if thread_count(threads) == 1:
        yield from chunks
        return
    batches = batched(chunks, len)
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, batches, None)
        while batch := coming.result():
            coming = pool.submit(next, batches, None)
            yield from batch


def matrix_map(function: Callable[[T], R], items: Iterable[T], threads: int, item_bytes: int) -> Iterator[R]:
    """Yield as `ordered_map` does, for linear algebra that takes up to `item_bytes` of memory.

    BLAS spreads a small product badly, so small items go side by side. Large ones take turns with all
    threads.
    """
    workers = max(1, min(threads, _SIDE_BY_SIDE_BYTES // max(1, item_bytes)))
    with threadpool_limits(threads // workers, user_api="blas"):
        yield from ordered_map(function, items, workers)
