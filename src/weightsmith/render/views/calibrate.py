from weightsmith.core.units import format_bytes, plural
from weightsmith.jobs.calibrate import CalibrateReport
from weightsmith.render.view import Table, View


def view(report: CalibrateReport) -> View:
    data = plural(report.samples, "sample")
    if report.tokens is not None:
        data = f"{plural(report.tokens, 'token')} in {plural(report.samples, 'window')}"
    facts = [
        ("data", f"{data}, from {report.data}"),
        (
            "covered",
            f"{len(report.layers):,} of {plural(len(report.layers) + len(report.unreached), 'weight')}",
        ),
        ("size", format_bytes(report.output_bytes)),
    ]
    unreached = Table(["weight"], [[name] for name in report.unreached], "No statistics", most_rows=10)
    return View(f"Calibrated {report.source} to {report.output}", facts, [unreached])
