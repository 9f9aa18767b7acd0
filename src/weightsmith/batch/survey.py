"""A survey that is run as a batch, and reported as one that is not."""

from typing import Any

from weightsmith.batch.receipts import read_json
from weightsmith.batch.report import BatchItem
from weightsmith.batch.runner import run_batch
from weightsmith.batch.summaries import is_summary, record_summary
from weightsmith.core.errors import system_errors_explained
from weightsmith.core.notes import note
from weightsmith.core.report import reporting
from weightsmith.core.units import plural
from weightsmith.jobs.survey import SurveyReport, SurveyRow, survey
from weightsmith.jobs.survey.job import note_doubts
from weightsmith.jobs.survey.spreadsheet import rows_as_csv
from weightsmith.sources.expansion import expand
from weightsmith.storage.outputs import output_at


def run_survey(
    verb: str, src: list[str], *, out_dir: str | None, jobs: int | None, cluster: str | None, **options: Any
) -> SurveyReport:
    """Survey many sources in one job, unless an option of batches is given."""
    if (out_dir, jobs, cluster) == (None, None, None):
        return system_errors_explained()(survey)(src, **options)
    return _in_batch(src, out_dir, jobs=jobs, cluster=cluster, **options)


@reporting
def _in_batch(
    src: list[str],
    out_dir: str | None,
    *,
    csv: str | None,
    order: int,
    signed: str,
    force: bool,
    **options: Any,
) -> SurveyReport:
    """Survey in a batch. The rows of skipped models come from their reports under `out_dir`."""
    force_csv = force or (csv is not None and is_summary(csv, out_dir))
    output = None if csv is None else output_at(csv, force_csv, expand(src).local_inputs())
    batch = run_batch("survey", src, out_dir, order=order, signed=signed, force=force, **options)
    reports = [_report_of(item) for item in batch.items]
    rows = [SurveyRow(**row) for report in reports for row in report["rows"]]
    if csv and output and rows:
        output.write_file([rows_as_csv(rows, order, signed)])
        record_summary(csv, out_dir)
    if batch.skipped:
        note(f"Up to date, and not read again: {plural(batch.skipped, 'model')}.")
    hurt = {name: what for report in reports for name, what in report.get("hurt", {}).items()}
    note(*batch.notes)
    note_doubts(rows, hurt)
    return SurveyReport(
        scales=reports[0]["scales"] if reports else [],
        order=order,
        signed=signed,
        rows=rows,
        failures=batch.failures,
        hurt=hurt,
        output=output.location if output and rows else None,
    )


def _report_of(item: BatchItem) -> dict[str, Any]:
    return item.report.to_dict() if item.report else dict(read_json(str(item.output)))
