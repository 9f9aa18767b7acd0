from weightsmith.core.units import format_bytes, plural, some_of
from weightsmith.jobs.verify import VerifyReport
from weightsmith.render.view import Table, View


def view(report: VerifyReport) -> View:
    if report.against is None:
        headline = f"{report.source} is sound"
    elif report.passed:
        headline = f"{report.source} gives back every byte of {report.against}"
        if report.left_out:
            headline += f", except for the {plural(len(report.left_out), 'file')} left out"
        headline += f", as long as you keep {some_of(report.bases, 3)}" if report.bases else ""
    else:
        headline = f"{report.source} is sound, but cannot stand in for {report.against}: keep the original"
    facts = [
        ("checked", f"{format_bytes(report.content_bytes)} in {plural(len(report.files), 'file')}"),
        *(("base", base) for base in report.bases),
    ]
    differences = Table(
        ["file", "difference"], list(report.differences.items()), text_columns=2, most_rows=20
    )
    return View(headline, facts, [differences])
