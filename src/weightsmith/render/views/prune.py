"""What pruning did, and what it left."""

from weightsmith.core.units import format_bytes, format_resize, format_share, plural
from weightsmith.jobs.prune import PruneFolderReport, PruneReport
from weightsmith.render.view import Table, View

_MOST_ROWS = 10


def view(report: PruneReport | PruneFolderReport) -> View:
    if isinstance(report, PruneFolderReport):
        return _folder(report)
    return _channels(report) if report.method == "channels" else _zeros(report)


def _zeros(report: PruneReport) -> View:
    rule = {
        "global": f"below one threshold, {_threshold(report.threshold)}",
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
            format_share(row.relative_error),
        )
        for row in report.tensors
    ]
    left: dict[str, list[str]] = {}
    for tensor in report.left:
        left.setdefault(tensor.reason, []).append(tensor.name)
    return View(
        f"Zeroed {_removed(report)} in {plural(len(report.tensors), 'tensor')}",
        [
            ("output", f"{report.output} ({format_bytes(report.output_bytes)})"),
            ("rule", rule),
            ("zeros now", f"{format_share(zeros, report.weights)} of those weights"),
            *_calibration(report),
        ],
        [
            Table(("tensor", "shape", "zeros", "error"), rows, "Worst first", most_rows=_MOST_ROWS),
            Table(
                ("reason", "such as", "tensors"),
                [(reason, names[0], f"{len(names):,}") for reason, names in left.items()],
                "Left as they were",
                text_columns=2,
            ),
            _uncalibrated(report),
        ],
    )


def _channels(report: PruneReport) -> View:
    narrowed = [group for group in report.groups if group.width_after < group.width_before]
    before = sum(group.width_before for group in narrowed)
    gone = before - sum(group.width_after for group in narrowed)
    whole = [
        (_first_of(group.layers), group.reason or "", f"{group.width_before:,}")
        for group in report.groups
        if group.width_after == group.width_before
    ]
    return View(
        f"Removed {_removed(report)} with their channels",
        [
            ("output", report.output),
            ("size", format_resize(report.source_bytes, report.output_bytes)),
            ("groups", f"{len(narrowed):,} narrowed, {len(whole):,} left whole"),
            ("channels", f"{gone:,} of {before:,} ({format_share(gone, before)}) in the narrowed groups"),
            *_calibration(report),
        ],
        [
            Table(("group", "reason", "width"), whole, "Left whole", text_columns=2, most_rows=_MOST_ROWS),
            _uncalibrated(report),
        ],
    )


def _folder(report: PruneFolderReport) -> View:
    total = len(report.models) + len(report.skipped) + len(report.failures)
    rows = [
        (
            model.source,
            model.output,
            f"{model.weights:,}",
            format_share(model.weights_removed, model.weights),
            _threshold(model.threshold),
        )
        for model in report.models
    ]
    skipped = [(item.source, item.reason) for item in report.skipped]
    failed = [(item.source, item.error) for item in report.failures]
    return View(
        f"Pruned {len(report.models):,} of {plural(total, 'model')} in {report.source}",
        tables=[
            Table(("model", "output", "weights", "pruned", "threshold"), rows, text_columns=2),
            Table(("model", "reason"), skipped, "Skipped", text_columns=2),
            Table(("model", "error"), failed, "Failed", text_columns=2),
        ],
    )


def _calibration(report: PruneReport) -> list[tuple[str, str]]:
    biases = plural(len(report.corrected_biases), "bias vector")
    return [("refitted", f"from {report.calibration}, correcting {biases}")] if report.calibration else []


def _uncalibrated(report: PruneReport) -> Table:
    rows = [[name] for name in report.uncalibrated]
    return Table(("tensor",), rows, "Pruned by magnitude, for want of statistics", most_rows=_MOST_ROWS)


def _removed(report: PruneReport) -> str:
    share = format_share(report.weights_removed, report.weights)
    return f"{report.weights_removed:,} of {plural(report.weights, 'weight')} ({share})"


def _threshold(value: float | None) -> str:
    return "-" if value is None else f"{value:.9g}"  # nine digits tell any two float32 values apart


def _first_of(layers: list[str]) -> str:
    return f"{layers[0]} and {len(layers) - 1:,} more" if len(layers) > 1 else "".join(layers)
