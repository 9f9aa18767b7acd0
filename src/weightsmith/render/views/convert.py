from weightsmith.core.units import format_bytes, plural
from weightsmith.jobs.convert import ConvertReport
from weightsmith.render.view import Table, View


def view(report: ConvertReport) -> View:
    files = f" in {len(report.files)} files" if len(report.files) > 1 else ""
    facts = [
        ("From", f"{report.source_format}, {format_bytes(report.source_bytes)}"),
        ("To", f"{report.format}, {format_bytes(report.output_bytes)}{files}"),
        ("Holds", f"{plural(report.tensors, 'tensor')}, {plural(report.parameters, 'parameter')}"),
    ]
    if report.cast:
        facts.append(("Cast", f"{plural(len(report.cast), 'tensor')} to {report.dtype}"))
    facts.append(("Time", f"{report.seconds:.2f} s"))
    left_out = Table([f"Left out ({len(report.left_out):,})"], [[n] for n in report.left_out], most_rows=10)
    return View(f"Converted {report.source} to {report.output}", facts, [left_out])
