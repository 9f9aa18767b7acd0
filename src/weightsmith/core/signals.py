"""Being stopped by a scheduler, or by a batch."""

import signal
import sys


def unwind_on_sigterm() -> None:
    """By default the process ends at once. Unwinding removes scratch files and aborts uploads."""
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
