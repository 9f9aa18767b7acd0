from weightsmith.core.units import format_bytes, some_of
from weightsmith.jobs.remove import RemoveReport
from weightsmith.render.view import Table, View


def view(report: RemoveReport) -> View:
    change = "freed" if report.freed_bytes >= 0 else "grew by"
    rows = [
        [each.path, each.base or "none", format_bytes(each.source_bytes), format_bytes(each.output_bytes)]
        for each in report.recoded
    ]
    return View(
        f"Removed {some_of(report.removed, 3)}",
        [(change, format_bytes(abs(report.freed_bytes)))],
        [Table(["recoded and verified", "new base", "before", "after"], rows, text_columns=2, most_rows=40)],
    )
