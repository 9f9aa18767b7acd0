"""Performing tasks on a Dask cluster. Only locations, options and reports pass through its scheduler."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias

from weightsmith.batch.planning import anchored
from weightsmith.batch.tasks import Outcome, Task, perform
from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.extras import require_extra
from weightsmith.storage.urls import redact

Client: TypeAlias = Any  # Dask is an extra, and its client has no annotations

_CONNECT_SECONDS = 3
_FIRST_WORKER_SECONDS = 10
_RETURN_SECONDS = 60  # for workers that were there, and are being restarted
_MOST_SUBMITTED = 10_000  # keeps the scheduler's memory flat, and any cluster busy


@contextmanager
def connected(address: str) -> Iterator[Client]:
    """A client of a scheduler that has a worker."""
    if "@" in address:
        raise UsageError("A Dask address takes no user or password. Write it as tcp://HOST:8786.")
    require_extra("cluster", "--cluster", "distributed")
    distributed = import_module("distributed")
    try:
        distributed.comm.get_address_host_port(address)  # a client that fails on this cannot be closed
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        raise InputError(
            f"The cluster at {redact(address)} cannot be reached: {redact(str(error)).rstrip('.')}. "
            "Give the address that `dask scheduler` printed, such as tcp://HOST:8786."
        ) from None
    with client:
        if not _has_worker(client, _FIRST_WORKER_SECONDS):
            raise InputError(f"The cluster at {redact(address)} has no worker. Start one with `dask worker`.")
        yield client


def on_cluster(tasks: Sequence[Task], client: Client) -> Iterator[tuple[int, Outcome]]:
    """Each task's index and outcome, as they finish.

    Dask gives a lost worker's task to another, which finds the receipt's claim and starts the output afresh.
    """
    waiting = enumerate(tasks)
    running: dict[Any, int] = {}
    finished: SimpleQueue[Any] = SimpleQueue()
    is_alive = True
    while is_alive:
        for index, task in islice(waiting, _MOST_SUBMITTED - len(running)):
            future = client.submit(perform, anchored(task), pure=False)
            running[future] = index
            future.add_done_callback(finished.put)
        if not running:
            return
        try:
            future = finished.get(timeout=1)
        except Empty:
            is_alive = _has_worker(client, _RETURN_SECONDS)
            continue
        index = running.pop(future)
        yield index, _outcome(future, tasks[index])
        is_alive = client.status == "running"
    for index in (*running.values(), *(index for index, _ in waiting)):
        yield index, tasks[index].failure("the cluster was lost before it was done. Run again.")


def _outcome(future: Any, task: Task) -> Outcome:
    try:
        outcome: Outcome = future.result()
    except Exception as error:  # `perform` raises nothing, so this is of Dask or of the worker's set-up
        cause = str(error).partition("\n")[0].rstrip(".")
        return task.failure(f"the cluster could not run it ({type(error).__name__}: {cause}). Run again.")
    return outcome


def _has_worker(client: Client, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while client.status == "running" and time.monotonic() < deadline:
        try:
            if client.nthreads():
                return True
        except OSError:
            return False
        time.sleep(0.1)
    return False
