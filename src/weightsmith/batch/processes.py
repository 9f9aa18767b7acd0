"""Performing tasks in local processes.

The standard pools lose every task when one worker dies, and their workers outlive a parent that is killed.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait

from weightsmith.batch.tasks import Outcome, Task, perform

_CONTEXT = multiprocessing.get_context("spawn")  # a fork would copy the locks of other threads


class _Worker:
    def __init__(self) -> None:
        self.pipe, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_serve, args=(theirs,), daemon=True)
        with _interrupts_ignored():
            self._process.start()
        theirs.close()

    def send(self, task: Task) -> None:
        with suppress(OSError):  # `receive` finds that it has died
            self.pipe.send(task)

    def receive(self) -> Outcome | None:
        """None if the process died."""
        try:
            outcome: Outcome = self.pipe.recv()
        except (EOFError, OSError):
            return None
        return outcome

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


def in_processes(tasks: Sequence[Task], count: int) -> Iterator[tuple[int, Outcome]]:
    """Each task's index and outcome, as they finish. A process that dies costs only the task that it held."""
    waiting = list(enumerate(tasks))[::-1]
    idle: list[_Worker] = []
    busy: dict[_Worker, int] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < count:
                worker = idle.pop() if idle else _Worker()
                busy[worker], task = waiting.pop()
                worker.send(task)
            ready = wait([worker.pipe for worker in busy])
            for worker in [worker for worker in busy if worker.pipe in ready]:
                outcome, index = worker.receive(), busy.pop(worker)
                if outcome is None:
                    worker.stop()
                    outcome = tasks[index].failure("its process died, perhaps for want of memory. Run again.")
                else:
                    idle.append(worker)
                yield index, outcome
    finally:
        for worker in (*idle, *busy):
            worker.stop()


def _serve(pipe: Connection) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send(perform(pipe.recv()))


def _die_with_parent() -> None:
    """Or this would go on writing while the next run resumes the same output."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


@contextmanager
def _interrupts_ignored() -> Iterator[None]:
    """A new process inherits this, so Ctrl-C reaches only the parent, even while Python is starting."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
