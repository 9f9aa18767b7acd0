from collections import Counter

from weightsmith.core.units import format_resize, format_share, plural
from weightsmith.jobs.judging import OutputDifference
from weightsmith.jobs.quantize import PrecisionReport, QuantizeReport
from weightsmith.render.view import Table, View
from weightsmith.render.views.losses import describe_loss, left_table, loss_table


def view(report: QuantizeReport | PrecisionReport) -> View:
    return _precision_view(report) if isinstance(report, PrecisionReport) else _scale_view(report)


def _scale_view(report: QuantizeReport) -> View:
    form = ", written as int32" if report.integers else ""
    facts = [
        ("scale", f"{report.scale:.10g}, so steps of {1 / report.scale:g}{form}"),
        ("rounded", f"{plural(report.error.values, 'value')} in {plural(len(report.tensors), 'tensor')}"),
        ("error", describe_loss(report.error)),
        ("size", format_resize(report.source_bytes, report.output_bytes)),
        ("time", f"{report.seconds:.1f} s"),
    ]
    tables = [loss_table(report.tensors), left_table(report.left)]
    return View(f"Quantised {report.source} to {report.output}", facts, tables)


def _precision_view(report: PrecisionReport) -> View:
    forms = Counter(layer.form for layer in report.layers)
    facts = [
        ("layers", ", ".join(f"{count:,} in {form}" for form, count in forms.most_common())),
        ("size", format_resize(report.source_bytes, report.output_bytes)),
    ]
    if (before := report.source_run_seconds) and (after := report.output_run_seconds):
        speed = (
            f"{1e3 * after:,.2f} ms a run, from {1e3 * before:,.2f} ms ({before / after:.2f} times the speed)"
        )
        facts.append(("speed", speed))
    facts += [("drift", _describe_drift(each, report.held_out)) for each in report.outputs]
    if report.budget:
        facts.append(("budget", f"{report.budget}, met"))
    facts.append(("time", f"{report.seconds:.1f} s"))
    wide = [[each.name, each.form, each.reason, f"{each.weights:,}"] for each in report.layers if each.reason]
    table = Table(["layer", "form", "reason", "weights"], wide, "Left wide", text_columns=3, most_rows=40)
    return View(f"Quantised {report.source} to {report.precision} in {report.output}", facts, [table])


def _describe_drift(output: OutputDifference, samples: int) -> str:
    if output.relative_error is None:
        return f"{output.name} cannot be compared: {output.problem}"
    figures = [f"relative error {output.relative_error:.3g}"]
    if output.kl is not None and output.top1_agreement is not None:
        figures += [f"KL {output.kl:.3g}", f"same top 1 for {format_share(output.top1_agreement)}"]
    return f"{output.name}: {', '.join(figures)}, on {plural(samples, 'sample')}"
