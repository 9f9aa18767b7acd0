"""Being stopped by a scheduler, or by a batch."""

import os
import signal
import sys
import threading

_STATUS = 128 + signal.SIGTERM
_AGAIN_SECONDS = 0.05


def unwind_on_sigterm() -> None:
    """Make SIGTERM unwind the stack, which removes scratch files and aborts uploads."""
    report = sys.unraisablehook

    def send_again(lost: "sys.UnraisableHookArgs") -> None:
        """Send the signal again if its exit was raised within a finaliser, where Python drops it."""
        if isinstance(lost.exc_value, SystemExit) and lost.exc_value.code == _STATUS:
            threading.Timer(_AGAIN_SECONDS, os.kill, (os.getpid(), signal.SIGTERM)).start()
        else:
            report(lost)

    sys.unraisablehook = send_again
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(_STATUS))
