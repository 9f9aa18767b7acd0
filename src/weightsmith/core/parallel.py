"""Threads over a stream of work, in order and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from weightsmith.core.errors import UsageError

T = TypeVar("T")
R = TypeVar("R")

# Each thread holds a few blocks, so the default stops where disks stop keeping up anyway.
_MOST_BY_DEFAULT = 8
# Below this, handing work to another thread costs more than it saves, so small blocks go together.
BATCH_BYTES = 1 << 20


def thread_count(threads: int | None) -> int:
    """`threads` checked, or by default one for each usable core."""
    if threads is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(cores or 1, _MOST_BY_DEFAULT)
    if threads < 1:
        raise UsageError(f"The number of threads must be at least 1, not {threads}.")
    return threads


def ordered_map(function: Callable[[T], R], items: Iterable[T], threads: int | None) -> Iterator[R]:
    """As `map`, with a few calls running ahead on other threads."""
    count = thread_count(threads)
    if count == 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(count)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > count + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
