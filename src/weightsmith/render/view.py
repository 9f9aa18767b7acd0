"""What people see of a report, before it is drawn for a terminal or a page."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module

from weightsmith.core.report import LossyReport, Report, TimedReport


@dataclass(frozen=True)
class Table:
    """Rows of plain text. The first `text_columns` are aligned left, and the rest, being numbers, right."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""
    text_columns: int = 1
    most_rows: int | None = None  # a terminal shows only this many, and says so


@dataclass(frozen=True)
class View:
    """The outcome in one line, then labelled facts, then tables. Failures and notes are added to it."""

    headline: str
    facts: Sequence[tuple[str, str]] = ()
    tables: Sequence[Table] = ()
    alarms: Sequence[str] = ()  # why a result must not be used, which is shown in red, and on stderr


def view_of(report: Report) -> View:
    """Return what `view` in `render.views.VERB` makes of a report from `jobs.VERB`, or from a batch."""
    layer, module = type(report).__module__.split(".")[1:3]
    module = layer if module == "report" else module
    view: View = import_module(f"weightsmith.render.views.{module}").view(report)
    if isinstance(report, TimedReport):
        view = replace(view, facts=[*view.facts, ("time", f"{report.seconds:.1f} s")])
    if isinstance(report, LossyReport) and report.passed is False:
        result = getattr(report, "output", "A result")
        alarms = [f"{result} is unusable. {reason}" for reason in report.unusable]
        return replace(view, alarms=alarms or [f"{result} does not meet the budget."])
    return view
