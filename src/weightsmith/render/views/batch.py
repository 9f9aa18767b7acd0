from weightsmith.batch.report import BatchItem, BatchReport
from weightsmith.core.units import format_bytes, format_share, plural
from weightsmith.render.view import Table, View, view_of
from weightsmith.render.views.evaluation import NOT_MEASURED, OUTPUT_ERROR, evaluation_facts, ranking_table

_MOST_OUTPUTS = 20
_MOST_RESULTS = 1000  # where the results are all that the batch makes


def view(report: BatchReport) -> View:
    unmet = [item for item in report.items if item.passed is False]
    counts = {
        "done": report.done,
        "up to date": report.skipped,
        "of them did not pass": len(unmet),
        "failed": len(report.failures),
    }
    outcome = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count) or "nothing to do"
    if report.differences:
        outcome += f", but {plural(len(report.differences), 'file')} must stay: keep the originals"
    writes = any(item.output and not item.output.endswith(f".{report.verb}.json") for item in report.items)
    before, after = report.source_bytes, report.output_bytes
    size = f"{format_bytes(before)} in {plural(len(report.items), 'model')}"
    size += f", to {format_bytes(after)} ({format_share(after, before)})" if writes else ""
    facts = [
        *([("output", report.output)] if report.output else []),
        *([("size", size)] if report.items else []),
    ]
    done = [item for item in report.items if not item.skipped]
    runs = (
        {}
        if writes
        else {x.source: run for x in done if (run := getattr(x.report, "run", None)) and run.outputs}
    )
    facts += dict.fromkeys(evaluation_facts(run)[-1] for run in runs.values())
    rest = [item for item in done if item.passed is not False and item.source not in runs]
    tables = [
        ranking_table(
            [(x.source, x.source_bytes, runs[x.source].outputs[0]) for x in done if x.source in runs]
        ),
        _outputs(done) if writes else _results(rest, ""),
        Table(["source", "loss"], _losses(done) if writes else [], text_columns=2, most_rows=_MOST_OUTPUTS),
        _results(unmet, "Did not pass"),
        Table(
            ["file", "difference"], list(report.differences.items()), text_columns=2, most_rows=_MOST_OUTPUTS
        ),
        Table(
            ["source", "note"],
            _notes(done) if writes or report.verb == "compare" else [],
            text_columns=2,
            most_rows=_MOST_OUTPUTS,
        ),
    ]
    return View(f"{report.verb.capitalize()}: {outcome}", facts, tables, _alarms(unmet) if writes else [])


def _alarms(unmet: list[BatchItem]) -> list[str]:
    return [
        f"{item.source}: {alarm}"
        for item in unmet
        for alarm in (
            view_of(item.report).alarms
            if item.report
            else item.unusable or [f"{item.output} is up to date, but did not pass when it was written."]
        )
    ]


def _outputs(items: list[BatchItem]) -> Table:
    rows = [
        [
            item.source,
            item.output or "-",
            format_bytes(item.source_bytes),
            format_bytes(item.output_bytes),
            format_share(item.output_bytes, item.source_bytes),
        ]
        for item in items
    ]
    columns = ["source", "output", "before", "after", "share"]
    if any(bases := [getattr(item.report, "base", None) for item in items]):
        names = ["base", *(base.location if base else "" for base in bases)]
        columns, *rows = (
            [*row[:2], name, *row[2:]] for name, row in zip(names, (columns, *rows), strict=True)
        )
    return Table(columns, rows, text_columns=len(columns) - 3, most_rows=_MOST_OUTPUTS)


def _results(items: list[BatchItem], title: str) -> Table:
    rows = [[_result(item), format_bytes(item.source_bytes)] for item in items]
    return Table(["result", "size"], rows, title, most_rows=_MOST_RESULTS)


def _result(item: BatchItem) -> str:
    own = view_of(item.report) if item.report else View(f"see {item.output}")
    headline = "; ".join([own.headline, *_losses_in(own)])
    return headline if item.source in headline else f"{item.source}: {headline}"


def _losses(items: list[BatchItem]) -> list[list[str]]:
    return [[item.source, loss] for item in items if item.report for loss in _losses_in(view_of(item.report))]


def _losses_in(own: View) -> list[str]:
    losses = ((label, text) for label, text in own.facts if label in ("error", OUTPUT_ERROR))
    return [f"{label} {text}" for label, text in losses if not text.startswith(NOT_MEASURED)]


def _notes(items: list[BatchItem]) -> list[list[str]]:
    """List the notes, giving one that many models share once."""
    sources: dict[str, list[str]] = {}
    for item in items:
        for note in item.report.notes if item.report else ():
            sources.setdefault(note, []).append(item.source)
    return [[names[0] if len(names) == 1 else plural(len(names), "model"), n] for n, names in sources.items()]
