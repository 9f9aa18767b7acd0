import re
from collections import Counter, defaultdict

from weightsmith.core.units import format_resize, format_share, plural
from weightsmith.jobs.quantize import PrecisionReport, QuantizeReport
from weightsmith.jobs.quantize.gguf.report import GgufReport
from weightsmith.quant.allocate import LayerChoice
from weightsmith.render.view import Table, View
from weightsmith.render.views.drift import describe_data, drift_facts, speed_facts
from weightsmith.render.views.losses import describe_loss, left_table, loss_table, uncalibrated_table


def view(report: QuantizeReport | PrecisionReport | GgufReport) -> View:
    if isinstance(report, GgufReport):
        return _gguf_view(report)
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
    forms = Counter(layer.precision for layer in report.layers)
    facts = [
        ("size", format_resize(report.source_bytes, report.output_bytes)),
        *speed_facts(
            report.source_run_seconds, report.output_run_seconds, "a token" if report.per_token else "a run"
        ),
        *drift_facts(report.outputs, describe_data(report.held_out, report.held_out_tokens)),
        ("layers", ", ".join(f"{count:,} in {form}" for form, count in forms.most_common()) or "none"),
    ]
    if report.calibration:
        facts.append(("calibrated", f"from {report.calibration}"))
    if report.budget:
        facts.append(("budget", f"{report.budget}, met"))
    facts.append(("time", f"{report.seconds:.1f} s"))
    wide = [
        [each.name, each.precision, each.reason, f"{each.weights:,}"] for each in report.layers if each.reason
    ]
    table = Table(["layer", "form", "reason", "weights"], wide, "Left wide", text_columns=3, most_rows=40)
    alike = defaultdict(list)
    for node in report.float32_nodes:
        alike[node.operator, node.reason].append(node.name)
    rows = [[operator, reason, names[0], f"{len(names):,}"] for (operator, reason), names in alike.items()]
    nodes = Table(["operator", "reason", "first", "nodes"], rows, "Computed in float32", 3, most_rows=40)
    return View(
        f"Quantised {report.source} to {'symmetric ' * report.symmetric}{report.precision} in "
        f"{report.output}",
        facts,
        [table, nodes, uncalibrated_table(report.uncalibrated)],
    )


def _gguf_view(report: GgufReport) -> View:
    size = format_resize(report.source_bytes, report.output_bytes)
    size += f", {report.bits_per_weight:.2f} bits a weight"
    facts = [("size", size), ("calibrated", f"on {report.calibration}" if report.calibration else "no")]
    facts[1:1] = [("adapter", f"{report.adapter}, merged")] if report.adapter else []
    if (run := report.run) and run.tokens:
        (logits,) = run.outputs
        drift = (
            logits.problem or f"KL {logits.kl:.3g}, same top 1 for {format_share(logits.top1_agreement or 0)}"
        )
        facts.append(
            ("drift", f"{drift}, on {plural(run.tokens, 'held-out token')} of {report.evaluated_on}")
        )
    if report.budget:
        facts.append(("budget", f"{report.budget}, met"))
    facts.append(("time", f"{report.seconds:.1f} s"))
    alike = defaultdict(list)
    for layer in report.layers:
        kind = re.sub(r"^blk\.\d+\.|\.weight$", "", layer.name)
        alike[kind, layer.reason or ""].append(layer)
    rows = [
        [kind, _describe_types(layers), reason, f"{sum(each.weights for each in layers):,}"]
        for (kind, reason), layers in alike.items()
    ]
    columns = ["tensors", "types", "reason", "weights"]
    if not any(reason for _, reason in alike):
        columns, *rows = ([*row[:2], row[3]] for row in (columns, *rows))
    table = Table(columns, rows, text_columns=len(columns) - 1)
    return View(
        f"Quantised {report.source} to {report.output}",
        facts,
        [table, uncalibrated_table(report.uncalibrated)],
    )


def _describe_types(layers: list[LayerChoice]) -> str:
    counts = Counter(layer.precision for layer in layers).most_common()
    return counts[0][0] if len(counts) == 1 else ", ".join(f"{count} {form}" for form, count in counts)
