from weightsmith.core.units import format_bytes, plural
from weightsmith.jobs.unpack import UnpackReport
from weightsmith.render.view import View


def view(report: UnpackReport) -> View:
    facts = [
        ("size", f"{format_bytes(report.output_bytes)} in {plural(len(report.files), 'file')}"),
        *(("base", base) for base in report.bases),
    ]
    return View(f"Unpacked {report.source} to {report.output}", facts)
