"""Performing tasks in local processes."""

import threading
from collections.abc import Iterator, Sequence
from queue import SimpleQueue

from weightsmith.batch.tasks import perform
from weightsmith.batch.verb import Outcome, Task
from weightsmith.core.child import Child, Send


def in_processes(tasks: Sequence[Task], count: int) -> Iterator[tuple[int, Outcome]]:
    """Yield each task's index and outcome as it finishes. A process that dies costs only its task."""
    waiting = list(enumerate(tasks))[::-1]
    workers: list[Child] = []
    idle: list[Child] = []
    # Not futures: a signal that lands while their locks are held leaves a thread waiting for ever.
    finished: SimpleQueue[tuple[Child, int, Outcome | BaseException | None]] = SimpleQueue()
    busy = 0

    def attend(worker: Child, index: int, task: Task) -> None:
        try:
            worker.send(task)
            finished.put((worker, index, worker.receive()))
        except BaseException as error:
            finished.put((worker, index, error))

    try:
        while waiting or busy:
            while waiting and busy < count:
                if not idle:
                    workers.append(Child(answer, tasks[0].threads))
                worker = idle.pop() if idle else workers[-1]
                threading.Thread(target=attend, args=(worker, *waiting.pop()), daemon=True).start()
                busy += 1
            worker, index, outcome = finished.get()
            busy -= 1
            if isinstance(outcome, BaseException):
                raise outcome
            if outcome:
                idle.append(worker)
            else:
                worker.stop()
                outcome = tasks[index].failure("its process died, perhaps for want of memory. Run again.")
            yield index, outcome
    finally:
        for worker in workers:
            worker.stop()


def answer(task: Task, send: Send) -> None:
    send(perform(task))
