"""Running a job for a command: progress, the report and the exit status."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from typer import Exit

from weightsmith.core.errors import CheckError, WeightsmithError
from weightsmith.core.progress import shown_by

if TYPE_CHECKING:
    from weightsmith.core.report import Report


def run(job: Callable[[], "Report"], *, json: bool, quiet: bool) -> None:
    """Run `job` and show its report. Commands import jobs and rendering late, so that --help is quick."""
    from weightsmith.render import terminal
    from weightsmith.render.json import to_json

    try:
        with shown_by(terminal.progress_bar if sys.stderr.isatty() and not quiet else None):
            report = job()
    except WeightsmithError as error:
        terminal.print_error(str(error))
        raise Exit(error.exit_status) from None
    except MemoryError:
        terminal.print_error("There is not enough memory for this job.")
        raise Exit(1) from None
    if json:
        print(to_json(report))
    elif not quiet:
        terminal.print_report(report)
    if getattr(report, "failures", None):
        raise Exit(1)
    if getattr(report, "passed", None) is False:
        raise Exit(CheckError.exit_status)
