import re
from collections import Counter, defaultdict

from weightsmith.core.units import format_bytes, format_resize, format_share, plural
from weightsmith.formats.table import ONNX
from weightsmith.jobs.quantize.fixed_point import QuantizeReport
from weightsmith.jobs.quantize.job import AnyReport
from weightsmith.jobs.quantize.language import LanguageReport, MemoryShares
from weightsmith.jobs.quantize.onnx import PrecisionReport
from weightsmith.jobs.quantize.release_report import ReleaseReport
from weightsmith.quant.allocate import LayerChoice
from weightsmith.render.view import Table, View
from weightsmith.render.views.evaluation import by_comparing, evaluation_facts
from weightsmith.render.views.losses import describe_loss, left_table, loss_table, uncalibrated_table


def view(report: AnyReport) -> View:
    if isinstance(report, QuantizeReport):
        return _scale_view(report)
    if isinstance(report, ReleaseReport):
        return _release_view(report)
    return _onnx_view(report) if isinstance(report, PrecisionReport) else _language_view(report)


def _scale_view(report: QuantizeReport) -> View:
    stored, advice = "", by_comparing(report.source, report.output, report.format == ONNX.name)
    if report.integers:
        stored, advice = ", written as int32", "Quantise without --integers, and `compare` that result."
    facts = [
        ("scale", f"{report.scale:.10g}, so steps of {1 / report.scale:g}{stored}"),
        ("rounded", f"{plural(report.error.values, 'value')} in {plural(len(report.tensors), 'tensor')}"),
        ("error", describe_loss(report.error)),
        *evaluation_facts(None, advice),
        ("size", format_resize(report.source_bytes, report.output_bytes)),
    ]
    tables = [loss_table(report.tensors), left_table(report.left)]
    return View(f"Quantised {report.source} to {report.output}", facts, tables)


def _onnx_view(report: PrecisionReport) -> View:
    counts = Counter(layer.precision for layer in report.layers).most_common()
    facts = [
        ("size", format_resize(report.source_bytes, report.output_bytes)),
        *evaluation_facts(report.run, by_comparing(report.source, report.output, is_graph=True)),
        ("layers", ", ".join(f"{count:,} in {precision}" for precision, count in counts) or "none"),
        *([("calibrated", f"from {report.calibration}")] if report.calibration else []),
        *([("budget", f"{report.budget}, met")] if report.budget else []),
    ]
    kept = [
        [each.name, each.precision, each.reason, f"{each.weights:,}"] for each in report.layers if each.reason
    ]
    table = Table(
        ["layer", "precision", "reason", "weights"], kept, "Kept in higher precision", 3, most_rows=40
    )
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


def _language_view(report: LanguageReport) -> View:
    size = format_resize(report.source_bytes, report.output_bytes)
    facts = [
        ("size", f"{size}, {report.bits_per_weight:.2f} bits a weight"),
        *([("adapter", f"{report.adapter}, merged")] if report.adapter else []),
        *([("memory", _describe_memory(report.memory))] if report.memory else []),
        ("calibrated", f"on {report.calibration}" if report.calibration else "no"),
        *([("refitted", f"on {report.refitted}")] if report.refitted else []),
        *evaluation_facts(report.run, "To measure it, quantise with --text FILE.", timed=False),
        *([("measured in", report.engine)] if report.engine else []),
        *([("budget", f"{report.budget}, met")] if report.budget else []),
    ]
    alike = defaultdict(list)
    for layer in report.layers:
        kind = re.sub(r"^.*?\.\d+\.|\.weight$", "", layer.name)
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


def _describe_memory(shares: MemoryShares) -> str:
    weights, cache, buffers, spare = map(
        format_bytes, (shares.weights, shares.cache, shares.buffers, shares.spare)
    )
    tokens = plural(shares.context, "token")
    return f"{weights} of weights, {cache} of cache for {tokens}, {buffers} of buffers, {spare} spare"


def _release_view(report: ReleaseReport) -> View:
    beside = report.context_bytes
    rows = [
        [
            each.files[0],
            "unusable" if each.unusable else "made" if each.name in report.made else "kept",
            format_bytes(each.bytes),
            "-" if beside is None else format_bytes(each.bytes + beside),
            "-" if each.kl is None else f"{each.kl:.3g}",
            "-" if each.top1_agreement is None else format_share(each.top1_agreement),
        ]
        for each in report.sizes
    ]
    places = dict.fromkeys(each.measured_on for each in report.sizes if each.measured_on)
    facts = [
        *([("adapter", f"{report.adapter}, merged")] if report.adapter else []),
        (
            "measured",
            " or ".join(places) or "no. To make them again and measure them, give --text FILE --force.",
        ),
        *([("memory", f"in llama.cpp, with a context of {report.context:,} tokens")] if beside else []),
        *([("also wrote", ", ".join(report.written))] if report.written else []),
        *([("to publish", report.upload)] if report.upload else []),
    ]
    table = Table(["file", "", "size", "memory", "KL", "same top 1"], rows, text_columns=2)
    return View(
        f"Quantised {report.source} to {plural(len(rows), 'size')} in {report.output}", facts, [table]
    )


def _describe_types(layers: list[LayerChoice]) -> str:
    counts = Counter(layer.precision for layer in layers).most_common()
    return counts[0][0] if len(counts) == 1 else ", ".join(f"{count} {type}" for type, count in counts)
