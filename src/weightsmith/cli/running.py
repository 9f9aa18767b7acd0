"""Running a job for a command: progress, the report and the exit status."""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from typer import Exit

from weightsmith.core.errors import CheckError, WeightsmithError
from weightsmith.core.progress import shown_by

if TYPE_CHECKING:
    from weightsmith.core.report import Report

_INTERRUPTED = 130  # as a shell reports death by SIGINT


def run(
    job: Callable[[], "Report"], *, json: bool, quiet: bool, keep: Callable[["Report"], object] | None = None
) -> None:
    """Run `job`, show its report and give it to `keep`. Imports are late, so that --help is quick."""
    from weightsmith.render import terminal

    try:
        with shown_by(terminal.progress_bar if sys.stderr.isatty() and not quiet else None):
            report = job()
        _show(report, json, quiet)
        failures = getattr(report, "failures", ())
        if json or quiet or not sys.stdout.isatty():  # or else the report has just shown them
            for failure in failures:
                terminal.print_error(failure.error)
        if keep:
            keep(report)
    except WeightsmithError as error:
        terminal.print_error(str(error))
        raise Exit(error.exit_status) from None
    except MemoryError:
        terminal.print_error("There is not enough memory for this job.")
        raise Exit(1) from None
    except KeyboardInterrupt:
        terminal.print_error("Interrupted. No output was left half written.")
        raise Exit(_INTERRUPTED) from None
    if failures:
        raise Exit(1)
    if getattr(report, "passed", None) is False:
        if quiet:
            from weightsmith.render.view import view_of

            terminal.print_error(view_of(report).headline)
        raise Exit(CheckError.exit_status)


def _show(report: "Report", json: bool, quiet: bool) -> None:
    from weightsmith.render.json import to_json
    from weightsmith.render.terminal import print_report

    try:
        if json:
            print(to_json(report), flush=True)
        elif not quiet:
            print_report(report)
    except (BrokenPipeError, SystemExit) as stop:  # Rich turns the first into the second, with status 1
        if getattr(stop, "code", 1) != 1:
            raise
        # The reader has had enough, as `head` soon has. The exit status stays that of the job.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
