"""What pruning did, and what it left."""

from weightsmith.core.units import format_resize, format_share, plural, some_of
from weightsmith.formats.table import ONNX
from weightsmith.jobs.prune import PruneReport
from weightsmith.render.view import Table, View
from weightsmith.render.views.evaluation import by_comparing, evaluation_facts
from weightsmith.render.views.losses import format_relative, left_table, uncalibrated_table

_MOST_ROWS = 10


def view(report: PruneReport) -> View:
    return _channels(report) if report.method == "channels" else _zeros(report)


def _zeros(report: PruneReport) -> View:
    rule = {
        "global": f"below one threshold, {format_threshold(report.threshold)}",
        "tensor": "below each tensor's own threshold",
        "pattern": f"{report.pattern} along the input axis",
    }[report.method]
    if report.calibration:
        spread = {
            "global": "shared by sensitivity",
            "tensor": "the same share of each tensor",
            "pattern": rule,
        }
        rule = f"least effect on the output, {spread[report.method]}"
    zeros = sum(row.zeros for row in report.tensors)
    rows = [
        (
            row.name,
            "x".join(map(str, row.shape)),
            format_share(row.zeros, row.weights),
            format_relative(row.relative_error),
        )
        for row in report.tensors
    ]
    return View(
        f"Pruned {report.source} to {report.output}",
        [
            *_outcome(report),
            ("zeroed", f"{_removed(report)} in {plural(len(report.tensors), 'tensor')}"),
            ("rule", rule),
            ("zeros now", f"{format_share(zeros, report.weights)} of those weights"),
            *_calibration(report),
        ],
        [
            Table(("tensor", "shape", "zeros", "relative"), rows, "Error, worst first", most_rows=_MOST_ROWS),
            left_table(report.left),
            uncalibrated_table(report.uncalibrated),
        ],
    )


def _channels(report: PruneReport) -> View:
    narrowed = [group for group in report.groups if group.width_after < group.width_before]
    before = sum(group.width_before for group in narrowed)
    gone = before - sum(group.width_after for group in narrowed)
    total = sum(group.width_before for group in report.groups)
    shares = f"{format_share(gone, before)} of the narrowed groups, {format_share(gone, total)} of all"
    whole = [
        (some_of(group.layers, 1), group.reason or "", f"{group.width_before:,}")
        for group in report.groups
        if group.width_after == group.width_before
    ]
    return View(
        f"Pruned {report.source} to {report.output}",
        [
            *_outcome(report),
            ("removed", f"{_removed(report)} with their channels"),
            ("groups", f"{len(narrowed):,} narrowed, {len(whole):,} left whole"),
            ("channels", f"{gone:,} gone: {shares}"),
            *_calibration(report),
        ],
        [
            Table(("group", "reason", "width"), whole, "Left whole", text_columns=2, most_rows=_MOST_ROWS),
            uncalibrated_table(report.uncalibrated),
        ],
    )


def _outcome(report: PruneReport) -> list[tuple[str, str]]:
    is_graph = report.method == "channels" or report.output.lower().endswith(ONNX.suffix)
    facts = [
        ("size", format_resize(report.source_bytes, report.output_bytes)),
        *evaluation_facts(report.run, by_comparing(report.source, report.output, is_graph)),
    ]
    if report.budget:
        facts.append(("budget", f"{report.budget}, met at a sparsity of {report.sparsity:g}"))
    return facts


def _calibration(report: PruneReport) -> list[tuple[str, str]]:
    biases = plural(len(report.corrected_biases), "bias vector")
    return [("refitted", f"from {report.calibration}, correcting {biases}")] if report.calibration else []


def _removed(report: PruneReport) -> str:
    share = format_share(report.weights_removed, report.weights)
    return f"{report.weights_removed:,} of {plural(report.weights, 'weight')} ({share})"


def format_threshold(value: float | None) -> str:
    return "-" if value is None else f"{value:.9g}"  # nine digits tell any two float32 values apart
