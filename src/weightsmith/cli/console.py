"""Running a job for a command: progress, the report and the exit status."""

import io
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from json import dumps
from typing import TYPE_CHECKING

from typer import Exit

from weightsmith.core.errors import CheckError, OutputError, WeightsmithError, system_errors_explained
from weightsmith.core.progress import shown_by

if TYPE_CHECKING:
    from weightsmith.core.report import Report

_INTERRUPTED = 130  # as a shell reports death by SIGINT


def run(
    job: Callable[[], "Report"],
    *,
    json: bool,
    quiet: bool,
    keep: Callable[["Report"], object] | None = None,
    is_piped: bool = False,
) -> None:
    """Run `job`, show its report and give it to `keep`. Imports are late, so that --help is quick.

    If a result `is_piped` to stdout, the report goes to stderr.
    """
    from weightsmith.render import terminal
    from weightsmith.render.view import view_of

    try:
        display = None if quiet else terminal.progress_bar if sys.stderr.isatty() else terminal.progress_lines
        with system_errors_explained(), shown_by(display), nullcontext() if quiet else _messages_shown():
            report = job()
        with redirect_stdout(sys.stderr) if is_piped else nullcontext():
            unshown = _show(report, json, quiet)
        failures = getattr(report, "failures", ())
        if json or quiet or not sys.stdout.isatty():  # or else the report has just shown them
            for failure in failures:
                terminal.print_error(failure.error)
        if has_failed_check := getattr(report, "passed", None) is False:
            view = view_of(report)
            for line in view.alarms or ([view.headline] if quiet and not failures else []):
                terminal.print_error(line)
        if keep:
            keep(report)
        if unshown:
            raise OutputError(f"The job has ended, but its report cannot be written to stdout: {unshown}.")
    except WeightsmithError as error:
        terminal.print_error(str(error))
        _flush_or_abandon_stdout()
        raise Exit(error.exit_status) from None
    except MemoryError:
        terminal.print_error("There is not enough memory for this job.")
        raise Exit(1) from None
    except KeyboardInterrupt:
        terminal.print_error("Interrupted. No output was left half written.")
        raise Exit(_INTERRUPTED) from None
    if failures:
        raise Exit(1)
    if has_failed_check:
        raise Exit(CheckError.exit_status)


def prepare_streams() -> None:
    # Python has None for a stream that was closed at the start, and an output would get its descriptor.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))
    if isinstance(stdout := sys.stdout, io.TextIOWrapper):
        if isinstance(stdout.buffer, io.RawIOBase):  # under `python -u`, where a short write loses the rest
            buffer = io.BufferedWriter(stdout.buffer)
            sys.stdout = stdout = io.TextIOWrapper(buffer, stdout.encoding, line_buffering=True)
        stdout.reconfigure(errors="backslashreplace")  # names may be outside the terminal's encoding


def abandon_stdout() -> None:
    """Point stdout at the null device, or Python would flush it again as it exits, and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _flush_or_abandon_stdout() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        abandon_stdout()


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from weightsmith.render.terminal import print_message

        with suppress(OSError):  # no reason to give up the job
            print_message(record.getMessage())


@contextmanager
def _messages_shown() -> Iterator[None]:
    """Show the messages of `core.progress.tell` meanwhile."""
    logger, handler = logging.getLogger("weightsmith"), _Messages()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _show(report: "Report", json: bool, quiet: bool) -> str | None:
    """Print the report, and return the cause if it could not be written for a reader that wanted it."""
    from weightsmith.core.report import strict_json
    from weightsmith.render.terminal import print_report

    try:
        if json:
            print(dumps(strict_json(report.to_dict()), indent=2), flush=True)
        elif not quiet:
            print_report(report)
    except (BrokenPipeError, SystemExit) as stop:  # Rich turns the first into the second, with status 1
        if getattr(stop, "code", 1) != 1:
            raise
        abandon_stdout()  # The reader has had enough, as `head` soon has. The status stays that of the job.
    except OSError as error:
        abandon_stdout()
        return error.strerror
    return None
