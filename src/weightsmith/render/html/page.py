"""The page: a report as data, with the script that draws it. No text from a file is ever markup."""

import json
from base64 import b64encode
from hashlib import sha256
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

from weightsmith.batch.report import BatchReport
from weightsmith.core.extras import require_extra
from weightsmith.core.report import Report
from weightsmith.render.html.figures import figures_of
from weightsmith.render.html.library import plotly_script
from weightsmith.render.terminal import printable
from weightsmith.render.verdict import verdict_on
from weightsmith.render.view import Table, view_of
from weightsmith.storage.locations import Location
from weightsmith.storage.outputs import output_at

# A batch's models get sections of their own until the page would grow slow.
_MOST_MODELS = 100
_MOST_ROWS = 30_000


def check_page_support() -> None:
    """Raise if pages cannot be written. Call it before long work."""
    require_extra("html", "Writing a page")


def write_page(report: Report, location: Location, force: bool = False) -> None:
    """Write the report as one HTML file, which holds all that it needs and makes no request."""
    check_page_support()
    output = output_at(location, force)
    content = _section(report)
    plotly, script = plotly_script(), _asset("page.js")
    # Plain data from here on. A literal < could end the element that holds it.
    data = json.dumps(content, default=vars, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    page = Template(_asset("page.html")).substitute(
        title=escape(printable(content["headline"])),
        scripts_allowed=" ".join(map(_permit, (plotly, script))),
        style=_asset("page.css"),
        data=data,
        plotly=plotly,
        script=script,
    )
    output.write_file([page.encode()])


def _section(report: Report) -> dict[str, Any]:
    view = view_of(report)
    figures = figures_of(report, view.tables)
    failures = [[failure.source, failure.error] for failure in getattr(report, "failures", ())]
    notes = list(report.notes)
    return {
        "verdict": verdict_on(report),
        "headline": view.headline,
        "failed": bool(failures) or getattr(report, "passed", None) is False,
        "alarms": view.alarms,
        "facts": sorted(view.facts, key=lambda fact: fact[0] in ("A", "B")),
        "charts": [chart for chart in figures.charts if chart],
        "failures": Table(["source", "error"], failures, "Failed", text_columns=2) if failures else None,
        "tables": [table for table in figures.tables if table.rows],
        "models": _models(report, notes) if isinstance(report, BatchReport) else [],
        "notes": notes,
    }


def _models(report: BatchReport, notes: list[str]) -> list[tuple[str, dict[str, Any]]]:
    done = [(item.source, item.report) for item in report.items if item.report]
    sections: list[tuple[str, dict[str, Any]]] = []
    rows = 0
    for source, own in done[:_MOST_MODELS]:
        sections.append((source, section := _section(own)))
        if (rows := rows + sum(len(table.rows) for table in section["tables"])) > _MOST_ROWS:
            break
    if len(sections) < len(done):
        notes.append(f"The first {len(sections):,} of {len(done):,} models have sections. --json gives all.")
    return sections


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _permit(script: str) -> str:
    """Return how a content security policy names a script. Browsers hash it with their own line ends."""
    digest = sha256(script.replace("\r\n", "\n").encode()).digest()
    return f"'sha256-{b64encode(digest).decode()}'"
