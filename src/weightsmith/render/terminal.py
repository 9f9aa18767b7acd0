"""Reports, messages and progress in a terminal. Text from files is shown, never interpreted."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from weightsmith.core.progress import Advance
from weightsmith.core.report import Report
from weightsmith.render.view import Table, view_of
from weightsmith.storage.urls import redact

_PIPED_WIDTH = 10_000  # a pipe or a log gets whole lines
_SECONDS_BETWEEN_LINES = 30


def printable(text: str) -> str:
    """Return `text` with control characters, which could drive a terminal, written as escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def print_report(report: Report) -> None:
    view = view_of(report)
    console = Console(highlight=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH)
    console.print(Text(printable(view.headline), "bold"), soft_wrap=True)
    for alarm in view.alarms:
        console.print(Text(printable(alarm), "bold red"), soft_wrap=True)
    width = max((len(label) for label, _ in view.facts), default=0)
    for label, value in view.facts:
        line = Text.assemble((f"  {printable(label):{width}}  ", "dim"), printable(value))
        console.print(line, soft_wrap=True)
    failures = Table(["failed"], [[failure.error] for failure in getattr(report, "failures", ())])
    for table in (*view.tables, failures):
        if table.rows:
            _print_table(console, table)
    for note in report.notes:
        console.print(Text.assemble(("Note: ", "yellow"), printable(note)), soft_wrap=True)


def print_error(message: str) -> None:
    print_message(f"Error: {message}")


def print_message(message: str) -> None:
    print("\n".join(map(printable, redact(message).split("\n"))), file=sys.stderr)


@contextmanager
def progress_bar(activity: str, total: int) -> Iterator[Advance]:
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(*columns, TimeRemainingColumn(), console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(printable(activity), total=total)
        yield lambda done: bar.advance(task, done)


@contextmanager
def progress_lines(activity: str, total: int) -> Iterator[Advance]:
    """Print progress for a log, which cannot redraw a bar. Short work says nothing."""
    told, so_far = time.monotonic(), 0

    def advance(done: int) -> None:
        nonlocal told, so_far
        so_far += done
        if so_far < total and time.monotonic() - told >= _SECONDS_BETWEEN_LINES:
            told = time.monotonic()
            with suppress(OSError):  # no reason to give up the job
                print_message(f"{activity}: {so_far / total:.0%}")

    yield advance


def _print_table(console: Console, table: Table) -> None:
    console.print()
    if table.title:
        console.print(Text(printable(table.title), "bold"), soft_wrap=True)
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim")
    for index, column in enumerate(table.columns):
        is_text = index < table.text_columns
        title = Text(printable(column))
        drawn.add_column(title, justify="left" if is_text else "right", overflow="fold", no_wrap=not is_text)
    shown = table.rows[: table.most_rows]
    for row in shown:
        drawn.add_row(*(Text(printable(cell)) for cell in row))
    console.print(drawn)
    if len(shown) < len(table.rows):
        console.print(f"... and {len(table.rows) - len(shown):,} more; --json lists them all", style="dim")
