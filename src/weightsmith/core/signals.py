"""Being stopped by a scheduler, or by a batch."""

import os
import signal
import sys
import threading

_STATUS = 128 + signal.SIGTERM
_AGAIN_SECONDS = 0.05


def unwind_on_sigterm() -> None:
    """By default the process ends at once. Unwinding removes scratch files and aborts uploads."""
    report = sys.unraisablehook

    def send_again(lost: "sys.UnraisableHookArgs") -> None:
        """Python drops an exit that is raised within a finaliser."""
        if isinstance(lost.exc_value, SystemExit) and lost.exc_value.code == _STATUS:
            threading.Timer(_AGAIN_SECONDS, os.kill, (os.getpid(), signal.SIGTERM)).start()
        else:
            report(lost)

    sys.unraisablehook = send_again
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(_STATUS))
