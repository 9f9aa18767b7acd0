from weightsmith.core.units import format_bytes, plural
from weightsmith.jobs.quantize import QuantizeReport
from weightsmith.render.view import View
from weightsmith.render.views.losses import describe_loss, left_table, loss_table


def view(report: QuantizeReport) -> View:
    form = ", written as int32" if report.integers else ""
    facts = [
        ("Scale", f"{report.scale:.10g}, so steps of {1 / report.scale:g}{form}"),
        ("Rounded", f"{plural(report.error.values, 'value')} in {plural(len(report.tensors), 'tensor')}"),
        ("Error", describe_loss(report.error)),
        ("Size", f"{format_bytes(report.output_bytes)}, from {format_bytes(report.source_bytes)}"),
        ("Time", f"{report.seconds:.2f} s"),
    ]
    tables = [loss_table(report.tensors), left_table(report.left)]
    return View(f"Quantised {report.source} to {report.output}", facts, tables)
