from dataclasses import dataclass

from weightsmith.core.notes import note
from weightsmith.core.report import Report, TimedReport, reporting


@dataclass(frozen=True, kw_only=True)
class Outer(TimedReport):
    inner: Report


@reporting
def inner_job():
    note("Inner.")
    return Report()


@reporting
def outer_job():
    note("First.", "Second.")
    inner = inner_job()
    note("First.", "Third.")
    return Outer(inner=inner)


def test_a_report_has_its_own_jobs_notes_once_each_and_in_order():
    note("Before any job.")
    for report in (outer_job(), outer_job()):
        assert (report.notes, report.inner.notes) == (["First.", "Second.", "Third."], ["Inner."])
        assert report.seconds > 0
