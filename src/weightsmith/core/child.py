"""A Python process that takes requests on stdin and answers on stdout.

The standard pools lose every task when one worker dies, leave workers behind when the parent is killed, and
run the caller's script again in each of them.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any, TypeAlias

from weightsmith.core.signals import unwind_on_sigterm

Send: TypeAlias = Callable[[Any], None]

_UNWINDING_SECONDS = 3
_BROKEN_PIPE = (EOFError, OSError, ValueError, pickle.UnpicklingError)

_requests: SimpleQueue[Any] = SimpleQueue()  # in the child


class Child:
    """Calls `answer`, a function at the top of a module, with each request."""

    def __init__(
        self,
        answer: Callable[[Any, Send], None],
        threads: int,
        environment: Mapping[str, str] = {},
        stderr: IO[bytes] | None = None,
    ) -> None:
        # NumPy would take every core in each process, and keeps them busy while it waits for work.
        environment = {"OMP_NUM_THREADS": str(threads), **environment, **os.environ}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            env={**environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )
        self.send(answer)

    def send(self, request: object) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # `receive` then finds that it died
            _dump(request, self._process.stdin)

    def receive(self) -> Any:
        """Return the next answer, or None if the process died."""
        assert self._process.stdout
        with suppress(*_BROKEN_PIPE):
            return pickle.load(self._process.stdout)

    def stop(self) -> int:
        """End the process, and return its exit status."""
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_UNWINDING_SECONDS)
        with suppress(OSError), self._process:  # leaving closes the pipes and waits
            self._process.kill()
        return self._process.wait()


def serve() -> None:
    """Answer the requests that arrive, until there are no more."""
    with suppress(BrokenPipeError, SystemExit), open(os.dup(sys.stdout.fileno()), "wb") as answers:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints must not pass for an answer
        threading.Thread(target=_listen, daemon=True).start()
        unwind_on_sigterm()
        answer = next_request()
        while True:
            answer(next_request(), lambda value: _dump(value, answers))
    os._exit(1)  # an orderly exit would wait for the listener's hold on stdin


def next_request() -> Any:
    return _requests.get()


def _listen() -> None:
    """Ends the process when the parent goes, or it would write on while the next run resumes its output."""
    try:
        while True:
            _requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(1)


def _dump(value: object, stream: IO[bytes]) -> None:
    pickle.dump(value, stream, protocol=5)
    stream.flush()
