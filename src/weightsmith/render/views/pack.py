from weightsmith.core.units import format_bytes, format_resize, format_share, plural
from weightsmith.formats.table import ONNX
from weightsmith.jobs.pack.report import LossyPacking, PackReport
from weightsmith.render.view import Table, View
from weightsmith.render.views.evaluation import by_comparing, evaluation_facts, outputs_table
from weightsmith.render.views.losses import describe_loss, left_table, loss_table, uncalibrated_table


def view(report: PackReport) -> View:
    before, after = report.source_bytes, report.output_bytes
    saving = f", saving {format_bytes(before - after)}" if after < before else ""
    repeats = f", of which {report.repeats:,} repeat others" if report.repeats else ""
    facts = [
        ("size", format_resize(before, after) + saving),
        (
            "holds",
            f"{plural(len(report.files), 'file')}, {plural(len(report.tensors), 'coded tensor')}{repeats}",
        ),
    ]
    if base := report.base:
        alone = f", {base.unmatched:,} coded alone" if base.unmatched else ""
        matched = f"{plural(base.matched, 'tensor')} matched{alone}"
        facts.append(
            ("base", f"{base.location} ({matched}; depth {base.depth}). Keep it: unpacking needs it")
        )
    tables = [_files(report)] if len(report.files) > 1 else []
    if report.rounding and report.rounding.tensors:
        facts += _rounding(report.rounding, bool(report.optimizer and report.optimizer.values))
        tables = [loss_table(report.rounding.tensors), left_table(report.rounding.left)]
        if report.calibration:
            count = len(report.rounding.tensors) - len(report.uncalibrated)
            facts.append(("calibrated", f"{plural(count, 'tensor')}, from {report.calibration}"))
            tables.append(uncalibrated_table(report.uncalibrated))
    elif report.rounding:
        tables.append(left_table(report.rounding.left))
    if state := report.optimizer:
        if state.values:
            facts.append(
                ("optimiser", f"{state.bits_per_value:.3f} bits for each of {state.values:,} values")
            )
            second, first = format_share(state.second_moment_error), f"{state.first_moment_step:.3g}"
            facts.append(
                ("moments", f"the second within {second}, and the first in steps of {first} of its root")
            )
        tables += [] if report.rounding else [left_table(state.left)]
    search = report.search
    if search or (report.rounding and report.rounding.tensors):
        is_graph = any(file.format == ONNX.name for file in report.files)
        advice = by_comparing(report.source, report.output, is_graph)
        facts += evaluation_facts(search.run if search else None, advice, timed=False)
    if search:
        verdict = f"{'met' if report.passed else 'NOT met'}, {search.spent:.3g} of it spent"
        facts.append(("budget", f"{report.budget} {verdict}, after {plural(len(search.tried), 'trial')}"))
        tables.insert(0, outputs_table(search.run.outputs))
    return View(
        f"Packed {report.source} to {report.output}, {'lossy' if report.lossy else 'lossless'}", facts, tables
    )


def _rounding(rounding: LossyPacking, has_moments: bool) -> list[tuple[str, str]]:
    facts = [
        ("rate", f"{rounding.bits_per_value:.3f} bits for each of {rounding.values:,} values"),
        ("error", describe_loss(rounding.error)),
    ]
    apart = {
        "optimiser state": 0 if has_moments else rounding.optimizer_bytes,
        "companion files": rounding.companion_bytes,
    }
    if listed := [f"{format_bytes(size)} of {what}" for what, size in apart.items() if size]:
        facts.append(("apart", f"{' and '.join(listed)}, kept exact"))
    return facts


def _files(report: PackReport) -> Table:
    rows = [
        [
            file.path,
            file.format or "zstd",
            format_bytes(file.source_bytes),
            format_bytes(file.stored_bytes),
            format_share(file.stored_bytes, file.source_bytes),
        ]
        for file in sorted(report.files, key=lambda file: -file.source_bytes)
    ]
    return Table(["file", "as", "size", "packed", "share"], rows, text_columns=2, most_rows=6)
