"""Performing tasks on a Dask cluster. Only locations, options and reports pass through its scheduler."""

import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias

from weightsmith.batch.plan import anchored
from weightsmith.batch.tasks import perform
from weightsmith.batch.verb import Outcome, Task
from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.extras import require_extra
from weightsmith.core.progress import Advance
from weightsmith.storage.urls import redact

Client: TypeAlias = Any  # Dask is an extra, and its client has no annotations

_CONNECT_SECONDS = 3
_FIRST_WORKER_SECONDS = 10
_RETURN_SECONDS = 60  # for workers that were there, and are being restarted
_PAUSED = "has only paused workers, which are short of memory. Restart them with a higher --memory-limit."
_MOST_SUBMITTED = 10_000  # keeps the scheduler's memory flat, and any cluster busy


@contextmanager
def connected(address: str) -> Iterator[Client]:
    """Yield a client of a scheduler that has a worker."""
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
            lack = _PAUSED if _workers(client) else "has no worker. Start one with `dask worker`."
            raise InputError(f"The cluster at {redact(address)} {lack}")
        yield client


def on_cluster(tasks: Sequence[Task], client: Client) -> Iterator[tuple[int, Outcome]]:
    """Yield each task's index and outcome as it finishes.

    Dask gives a lost worker's task to another, which finds the receipt's claim and starts the output afresh.
    """
    waiting = deque(range(len(tasks)))
    running: dict[Any, int] = {}
    finished: SimpleQueue[Any] = SimpleQueue()
    is_alive = True
    while is_alive:
        while waiting and len(running) < _MOST_SUBMITTED:
            index = waiting.popleft()
            future = client.submit(_perform_while_wanted, anchored(tasks[index]), pure=False)
            running[future] = index
            future.add_done_callback(finished.put)
        if not running:
            return
        try:
            future = finished.get(timeout=1)
        except Empty:
            is_alive = _has_worker(client, _RETURN_SECONDS)
            for future in _stranded(client, running):
                waiting.append(running.pop(future))
                future.cancel()
            continue
        if future not in running:  # it was stranded
            continue
        index = running.pop(future)
        yield index, _outcome(future, tasks[index])
        is_alive = client.status == "running"
    cause = _PAUSED if _workers(client) else "was lost before it was done. Run again."
    for index in (*running.values(), *waiting):
        yield index, tasks[index].failure(f"the cluster {cause}")


class _Abandoned(BaseException):
    """Unwinds a job as Ctrl-C does, but spares the worker."""


def _perform_while_wanted(task: Task) -> Outcome:
    """Dask cannot stop a thread: it only marks the task as cancelled, as when the client has gone.

    So the job looks at that mark whenever it makes progress, which it does before any output is complete.
    """
    worker = import_module("distributed").get_worker()
    record = worker.state.tasks[worker.get_current_task()]

    def check(done: int) -> None:
        if record.state == "cancelled":
            raise _Abandoned

    @contextmanager
    def display(activity: str, total: int) -> Iterator[Advance]:
        check(0)
        yield check

    try:
        return perform(task, display)
    except _Abandoned:
        return task.failure("it was cancelled. Run again.")


def _outcome(future: Any, task: Task) -> Outcome:
    try:
        outcome: Outcome = future.result()
    except Exception as error:  # `perform` raises nothing, so this is of Dask or of the worker's set-up
        cause = str(error).partition("\n")[0].rstrip(".")
        return task.failure(f"the cluster could not run it ({type(error).__name__}: {cause}). Run again.")
    return outcome


def _has_worker(client: Client, seconds: float) -> bool:
    """Say whether any worker can work. A paused one counts only while it finishes a task."""
    deadline = time.monotonic() + seconds
    while client.status == "running" and time.monotonic() < deadline:
        for worker in _workers(client).values():
            if worker["status"] == "running" or worker["metrics"].get("task_counts", {}).get("executing"):
                return True
        time.sleep(0.1)
    return False


def _stranded(client: Client, futures: Collection[Any]) -> list[Any]:
    """Return the tasks that wait on a paused worker, where Dask leaves them however idle the others are."""
    paused = [address for address, worker in _workers(client).items() if worker["status"] == "paused"]
    if paused:
        with suppress(OSError, KeyError):  # the scheduler or a worker has just gone
            keys = set().union(*client.processing(paused).values())
            if held := [future for future in futures if future.key in keys]:
                started = set().union(*client.call_stack(held).values())
                return [future for future in held if future.key not in started]
    return []


def _workers(client: Client) -> dict[str, Any]:
    with suppress(OSError):
        if client.status == "running":
            return dict(client.scheduler_info(n_workers=-1).get("workers", {}))
    return {}
