from weightsmith.core.units import format_bytes, plural
from weightsmith.jobs.convert import ConvertReport
from weightsmith.render.view import Table, View


def view(report: ConvertReport) -> View:
    files = f" in {len(report.files)} files" if len(report.files) > 1 else ""
    facts = [
        ("from", f"{report.source_format}, {format_bytes(report.source_bytes)}"),
        ("to", f"{report.format}, {format_bytes(report.output_bytes)}{files}"),
        ("holds", f"{plural(report.tensor_count, 'tensor')}, {plural(report.parameters, 'parameter')}"),
    ]
    if report.cast:
        facts.append(("cast", f"{plural(len(report.cast), 'tensor')} to {report.dtype}"))
    facts.append(("time", f"{report.seconds:.1f} s"))
    left_out = Table([f"left out ({len(report.left_out):,})"], [[n] for n in report.left_out], most_rows=10)
    return View(f"Converted {report.source} to {report.output}", facts, [left_out])
