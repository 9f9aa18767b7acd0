"""Performing tasks in local processes, which take them on stdin and answer on stdout.

The standard pools lose every task when one worker dies, leave workers behind when the parent is killed, and
run the caller's script again in each of them.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from queue import SimpleQueue

from weightsmith.batch.tasks import perform
from weightsmith.batch.verb import Outcome, Task
from weightsmith.core.signals import unwind_on_sigterm

_UNWINDING_SECONDS = 3
_BROKEN_PIPE = (EOFError, OSError, ValueError, pickle.UnpicklingError)


class _Worker:
    def __init__(self, threads: int) -> None:
        # NumPy would take every core in each worker, and keeps them busy while it waits for work.
        environment = {"OMP_NUM_THREADS": str(threads), **os.environ}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )

    def perform(self, task: Task) -> Outcome | None:
        """Return the task's outcome, or None if the process died."""
        assert self._process.stdin
        assert self._process.stdout
        try:
            pickle.dump(task, self._process.stdin)
            self._process.stdin.flush()
            outcome: Outcome = pickle.load(self._process.stdout)
        except _BROKEN_PIPE:
            return None
        return outcome

    def stop(self) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_UNWINDING_SECONDS)
        with suppress(OSError), self._process:  # leaving closes the pipes and waits
            self._process.kill()


def in_processes(tasks: Sequence[Task], count: int) -> Iterator[tuple[int, Outcome]]:
    """Yield each task's index and outcome as it finishes. A process that dies costs only its task."""
    waiting = list(enumerate(tasks))[::-1]
    workers: list[_Worker] = []
    idle: list[_Worker] = []
    # Not futures: a signal that lands while their locks are held leaves a thread waiting for ever.
    finished: SimpleQueue[tuple[_Worker, int, Outcome | BaseException | None]] = SimpleQueue()
    busy = 0

    def attend(worker: _Worker, index: int, task: Task) -> None:
        try:
            finished.put((worker, index, worker.perform(task)))
        except BaseException as error:
            finished.put((worker, index, error))

    try:
        while waiting or busy:
            while waiting and busy < count:
                if not idle:
                    workers.append(_Worker(tasks[0].threads))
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


def serve() -> None:
    """Perform the tasks that arrive, until there are no more."""
    tasks: SimpleQueue[Task] = SimpleQueue()
    threading.Thread(target=_listen, args=(tasks,), daemon=True).start()
    with suppress(BrokenPipeError, SystemExit), open(os.dup(sys.stdout.fileno()), "wb") as answers:
        unwind_on_sigterm()
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints must not pass for an answer
        while True:
            pickle.dump(perform(tasks.get()), answers)
            answers.flush()
    os._exit(1)  # an orderly exit would wait for the listener's hold on stdin


def _listen(tasks: SimpleQueue[Task]) -> None:
    """Ends the process when the parent goes, or it would write on while the next run resumes its output."""
    with suppress(*_BROKEN_PIPE):
        while True:
            tasks.put(pickle.load(sys.stdin.buffer))
    os._exit(1)
