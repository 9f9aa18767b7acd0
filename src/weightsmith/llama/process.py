"""llama.cpp in a child process, since it aborts on a file that it cannot run."""

import logging
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, cast

from weightsmith.core.child import Child, Send, next_request
from weightsmith.core.errors import WeightsmithError
from weightsmith.core.machine import require_memory
from weightsmith.core.notes import collecting, note
from weightsmith.core.progress import Advance, progress, shown_by, tell
from weightsmith.formats.model import Model
from weightsmith.llama.errors import Refusal, crash, refusal
from weightsmith.storage.workspace import temporary_workspace

if TYPE_CHECKING:
    from weightsmith.llama.runtime import Runtime

P = ParamSpec("P")
R = TypeVar("R")

# ggml would start a debugger. Threads that wait would spin for so long that a busy machine all but stops.
_ENVIRONMENT = {"GGML_NO_BACKTRACE": "1", "OPENBLAS_THREAD_TIMEOUT": "4", "GOMP_SPINCOUNT": "2000"}

_runtime: "Runtime | None" = None  # in the child
_send: Send


class Llama:
    """A process that has one model loaded."""

    def __init__(self, child: Child, log: IO[bytes], label: str) -> None:
        self._child, self._log, self._label = child, log, label
        self.answer: Callable[..., object]  # what a function there may `ask`

    def call(self, function: Callable[Concatenate["Runtime", P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Call a module's function there. Its progress, notes and errors come here."""
        self._child.send((function, args, kwargs))
        with ExitStack() as shown:
            while True:
                match self._child.receive():
                    case "begin", activity, total:
                        advance = shown.enter_context(progress(activity, total))
                    case "advance", done:
                        advance(done)
                    case ("end",):
                        shown.close()
                    case "tell", message:
                        tell(message)
                    case "ask", question:
                        self._child.send(self.answer(*question))
                    case "result", result, notes:
                        note(*notes)
                        return cast(R, result)
                    case "error", error:
                        raise error
                    case ("refusal",):
                        raise refusal(self._logged(), self._label)
                    case _:
                        status = self._child.stop()
                        raise crash(self._logged(), self._label, status)

    def _logged(self) -> list[str]:
        self._log.seek(0)
        return list(filter(str.strip, self._log.read().decode(errors="replace").splitlines()))


@contextmanager
def loaded(model: Model, label: str, device: str | None, threads: int) -> Iterator[Llama]:
    require_memory(0, f"Loading {label}", mapped=model.file_bytes)
    with _local(model) as path, started(label, threads) as llama:
        llama.call(_load, str(path), label, device, threads)
        yield llama


@contextmanager
def started(label: str, threads: int) -> Iterator[Llama]:
    """Yield a process that has no model yet."""
    with tempfile.TemporaryFile() as log:
        child = Child(_answer, threads, _ENVIRONMENT, log)
        try:
            (llama := Llama(child, log, label)).call(_forbid_core_dumps)
            yield llama
        finally:
            child.stop()


def ask(*question: object) -> Any:
    """In the child, return what the parent's `answer` makes of these arguments."""
    _send(("ask", question))
    return next_request()


@contextmanager
def _local(model: Model) -> Iterator[Path]:
    """Yield the first of the model's files, copied from an archive or a bucket if need be."""
    tree, paths = model.tree, sorted(model.storages)
    if all(found := [tree.local_path(path) for path in paths]):
        yield Path(str(found[0]))
        return
    with temporary_workspace() as workspace:
        for path in paths:
            workspace.write(os.path.basename(path), tree.blob(path).chunks())
        yield workspace.folder / os.path.basename(paths[0])


def _forbid_core_dumps(_: object) -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _load(_: object, path: str, label: str, device: str | None, threads: int) -> None:
    global _runtime
    from weightsmith.llama.runtime import Runtime

    _runtime = Runtime(path, label, device, threads)


def _answer(request: Any, send: Send) -> None:
    global _send
    _send = send

    @contextmanager
    def display(activity: str, total: int) -> Iterator[Advance]:
        send(("begin", activity, total))
        yield lambda done: send(("advance", done))
        send(("end",))

    class Teller(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send(("tell", record.getMessage()))

    logger, (function, args, kwargs) = logging.getLogger("weightsmith"), request
    logger.handlers, logger.level = [Teller()], logging.INFO
    try:
        with shown_by(display), collecting() as notes:
            send(("result", function(_runtime, *args, **kwargs), list(notes)))
    except (WeightsmithError, MemoryError, OSError) as error:
        send(("error", error))
    except Refusal:
        send(("refusal",))
    except Exception:
        send(("error", RuntimeError(traceback.format_exc())))
