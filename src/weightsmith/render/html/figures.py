"""What a page shows of each report, beyond its view."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import singledispatch

from weightsmith.batch.report import BatchReport
from weightsmith.core.report import Report
from weightsmith.core.units import format_bytes, format_share, some_of
from weightsmith.evaluation.outputs import Run
from weightsmith.jobs.compare import CompareReport
from weightsmith.jobs.inspect import InspectReport
from weightsmith.jobs.pack.report import PackReport
from weightsmith.jobs.prune import PruneReport
from weightsmith.jobs.quantize.fixed_point import QuantizeReport
from weightsmith.jobs.quantize.onnx import PrecisionReport
from weightsmith.jobs.quantize.target import LayersReport
from weightsmith.jobs.survey import SurveyReport, SurveyRow
from weightsmith.render.html.charts import Axis, Measure, Plot, Series, by_layer, histogram, side_by_side
from weightsmith.render.html.treemap import Leaf, Treemap, treemap
from weightsmith.render.view import Table
from weightsmith.render.views.inspect import steering_rows
from weightsmith.render.views.losses import format_relative

_BYTES = Measure(Axis("size", "~s", "B", log=True), format_bytes)
_VALUES = Measure(Axis("number of values", "~s", log=True), lambda count: f"{count:,.0f}")
_ERROR = Measure(Axis("relative error", ".3~p"), format_relative)
_SPREAD = Measure(Axis("standard deviation", ".3~g", log=True), "{:.3g}".format)
_LARGEST = Measure(Axis("max error", ".3~g", log=True), "{:.3g}".format)
_BITS = Measure(Axis("bits for each value"), "{:.3f}".format)
_SCALE = Axis("scale", ",~g", log=True)


def _share(title: str) -> Measure:
    return Measure(Axis(title, ".3~p"), format_share)


_PACKED = _share("share left after packing")
_ZEROS = _share("share of zeros")


@dataclass(frozen=True)
class Figures:
    """Charts, of which those with nothing to show are None, and the tables for the page."""

    charts: Sequence[Plot | Treemap | None]
    tables: Sequence[Table]


@singledispatch
def figures_of(report: Report, tables: Sequence[Table]) -> Figures:
    """Return the charts and tables of a page, given the `tables` of the report's view."""
    return Figures([], tables)


@figures_of.register
def _inspect(report: InspectReport, tables: Sequence[Table]) -> Figures:
    own = [tensor for tensor in report.tensors if tensor.tied_to is None and not tensor.steers]
    spreads = [(t.name, t.stats.std) for t in own if t.stats and t.stats.std]
    costs = [Leaf(layer.name, layer.macs or 0) for layer in report.layers] if report.macs else []
    charts = [
        treemap("Where the bytes are", [Leaf(t.name, t.bytes) for t in own], _BYTES),
        histogram("Sizes of tensors", [t.bytes for t in own], _BYTES),
        histogram("Spread of values", [spread for _, spread in spreads], _SPREAD),
        by_layer("Spread by layer", spreads, _SPREAD),
        treemap("Where the multiply-accumulates are", costs, _VALUES._replace(axis=Axis("cost")), None, "/"),
    ]
    rows = [
        [t.name, t.dtype, str(t.shape), f"{t.parameters:,}", format_bytes(t.bytes)]
        if t.tied_to is None
        else [f"{t.name} = {t.tied_to}", t.dtype, str(t.shape), "tied", ""]
        for t in report.tensors
        if not t.steers
    ] + steering_rows(report)
    # The view starts with a folded tree, which sorting would scramble.
    listing = Table(["name", "dtype", "shape", "parameters", "bytes"], rows, "Tensors", text_columns=3)
    return Figures(charts, [listing, *tables[1:]])


@figures_of.register
def _compare(report: CompareReport, tables: Sequence[Table]) -> Figures:
    changed = [tensor for tensor in report.tensors if tensor.differing]
    leaves = [Leaf(t.name, t.values, t.relative_error) for t in report.tensors]
    errors = _errors([(tensor.name, tensor.relative_error) for tensor in changed])
    if report.run:
        return Figures([*_outcome((report.a_bytes, report.b_bytes), report.run, ("A", "B")), *errors], tables)
    charts = [
        treemap("Where they differ" if changed else "Tensors", leaves, _VALUES, _ERROR if changed else None),
        *errors,
        histogram("Max errors", [tensor.max_error for tensor in changed], _LARGEST),
    ]
    return Figures(charts, tables)


@figures_of.register
def _pack(report: PackReport, tables: Sequence[Table]) -> Figures:
    tensors = [tensor for tensor in report.tensors if tensor.source_bytes]
    files = {tensor.file for tensor in tensors}
    is_ambiguous = len({tensor.name for tensor in tensors}) < len(tensors)
    sizes = [
        (f"{t.file}: {t.name}" if is_ambiguous else t.name, t.source_bytes, t.stored_bytes) for t in tensors
    ]
    others = [(f.path, f.source_bytes, f.stored_bytes) for f in report.files if f.path not in files]
    leaves = [Leaf(name, before, after / before) for name, before, after in sizes + others if before]
    shares = [(name, after / before) for name, before, after in sizes]
    errors = [(loss.name, loss.relative_error) for loss in report.rounding.tensors] if report.rounding else []
    charts = [
        treemap("What was packed", leaves, _BYTES, _PACKED),
        *(_errors(errors) if errors else [by_layer("Packed size by layer", shares, _PACKED)]),
        histogram("How well tensors packed", [share for _, share in shares], _PACKED),
    ]
    rows = [[name, format_bytes(old), format_bytes(new), format_share(new, old)] for name, old, new in sizes]
    return Figures(charts, [*tables, Table(["tensor", "size", "packed", "share"], rows, "Sizes")])


@figures_of.register
def _layers(report: LayersReport, tables: Sequence[Table]) -> Figures:
    weights: Counter[str] = Counter()
    for layer in report.layers:
        weights[layer.precision] += layer.weights
    timed = isinstance(report, PrecisionReport)
    charts = [
        *_outcome((report.source_bytes, report.output_bytes), report.run, timed=timed),
        side_by_side("Weights by precision", weights.most_common(), _VALUES),
    ]
    rows = [[layer.name, layer.precision, f"{layer.weights:,}"] for layer in report.layers]
    return Figures(
        charts, [*tables, Table(["layer", "precision", "weights"], rows, "Layers", text_columns=2)]
    )


@figures_of.register
def _fixed_point(report: QuantizeReport, tables: Sequence[Table]) -> Figures:
    return Figures(_errors([(tensor.name, tensor.relative_error) for tensor in report.tensors]), tables)


@figures_of.register
def _prune(report: PruneReport, tables: Sequence[Table]) -> Figures:
    outcome = _outcome((report.source_bytes, report.output_bytes), report.run) if report.run else []
    if report.method == "channels":
        removed = _share("share of channels removed")
        groups = [
            Leaf(group.layers[0], group.width_before, 1 - group.width_after / group.width_before)
            for group in report.groups
            if group.layers and group.width_before
        ]
        charts = [
            treemap("Groups of channels", groups, _VALUES._replace(axis=Axis("width")), removed, "/"),
            by_layer(
                "Channels removed by layer", [(g.name, g.shade) for g in groups], removed, is_in_order=True
            ),
            histogram("Channels removed", [group.shade for group in groups], removed, "groups"),
        ]
        rows = [[some_of(g.layers, 1), f"{g.width_before:,}", f"{g.width_after:,}"] for g in report.groups]
        return Figures([*outcome, *charts], [Table(["layers", "before", "after"], rows, "Widths"), *tables])
    leaves = [Leaf(t.name, t.weights, t.zeros / t.weights) for t in report.tensors if t.weights]
    charts = [
        treemap("Where the zeros are", leaves, _VALUES, _ZEROS),
        *_errors([(tensor.name, tensor.relative_error) for tensor in report.tensors]),
        histogram("Sparsity of tensors", [leaf.shade for leaf in leaves], _ZEROS),
    ]
    return Figures([*outcome, *charts], tables)


@figures_of.register
def _survey(report: SurveyReport, tables: Sequence[Table]) -> Figures:
    by_scale: defaultdict[float, list[SurveyRow]] = defaultdict(list)
    for row in sorted(report.rows, key=lambda row: row.scale):
        if _finite(row):
            by_scale[row.scale].append(row)
    if not by_scale:
        return Figures([], tables)
    totals = {scale: sum(map(_finite, rows)) for scale, rows in by_scale.items()}
    costs = {
        "entropy": lambda row: row.entropy * _finite(row),
        "Exp-Golomb": lambda row: row.exp_golomb_bits,
        "our coder": lambda row: row.coder_bits,
    }
    rates = [
        _curve(name, {s: sum(map(cost, rows)) / totals[s] for s, rows in by_scale.items()}, _BITS)
        for name, cost in costs.items()
    ]
    worst = {scale: max(row.relative_error for row in rows) for scale, rows in by_scale.items()}
    scale, rows = next(iter(by_scale.items()))
    leaves = [Leaf(row.source, row.file_bytes, row.coder_bits / _finite(row)) for row in rows]
    errors = [_curve("worst model", worst, _ERROR)]
    charts = [
        treemap(f"Models, coded at the scale {scale:g}", leaves, _BYTES, _BITS, "/"),
        Plot("lines", "Cost by scale", _SCALE, _BITS.axis, rates, "Over all the models."),
        Plot(
            "lines", "Error by scale", _SCALE, replace(_ERROR.axis, log=True), errors, "Of the worst model."
        ),
        histogram(f"Cost at the scale {scale:g}", [leaf.shade for leaf in leaves], _BITS, "models"),
    ]
    return Figures(charts, tables)


@figures_of.register
def _batch(report: BatchReport, tables: Sequence[Table]) -> Figures:
    items = [item for item in report.items if item.source_bytes]
    shading = _PACKED if report.verb == "pack" else None
    leaves = [Leaf(item.source, item.source_bytes, item.output_bytes / item.source_bytes) for item in items]
    errors = [(item.source, error) for item in items if (error := _overall_error(item.report)) is not None]
    charts = [
        treemap("Models", leaves, _BYTES, shading, "/"),
        histogram("Sizes of models", [leaf.size for leaf in leaves], _BYTES, "models"),
        histogram("How well models packed", [leaf.shade for leaf in leaves], shading, "models")
        if shading
        else None,
        by_layer("Error by model", errors, _ERROR),
    ]
    skipped = [[item.source, item.output or ""] for item in report.items if item.skipped]
    return Figures(charts, [*tables, Table(["source", "output"], skipped, "Up to date", text_columns=2)])


def _outcome(
    sizes: tuple[int, int],
    run: Run | None,
    names: tuple[str, str] = ("original", "result"),
    timed: bool = True,
) -> list[Plot | None]:
    """Chart the size, speed and output error of a model and of what was made of it."""
    seconds, outputs = ((run.seconds_a, run.seconds_b), run.outputs) if run else ((0, 0), [])
    times = [(name, 1e3 * each) for name, each in zip(names, seconds, strict=True) if each and timed]
    errors = [(each.name, each.relative_error) for each in outputs if each.relative_error is not None]
    return [
        side_by_side("Size", list(zip(names, sizes, strict=True)), _BYTES),
        side_by_side("Speed", times, Measure(Axis("time", ",~r", " ms"), "{:,.2f} ms".format)),
        side_by_side("Top-1 accuracy", list(zip(names, (top.a, top.b), strict=True)), _share("accuracy"))
        if (top := run and run.accuracy and run.accuracy.top1)
        else side_by_side("Output error", errors, _ERROR),
    ]


def _errors(errors: Sequence[tuple[str, float]]) -> list[Plot | None]:
    return [by_layer("Error by layer", errors, _ERROR), histogram("Errors", [e for _, e in errors], _ERROR)]


def _finite(row: SurveyRow) -> int:
    return row.values - row.non_finite


def _curve(name: str, points: dict[float, float], measure: Measure) -> Series:
    kept = {scale: value for scale, value in points.items() if math.isfinite(value)}
    tips = [[name, f"{measure.show(value)} at the scale {scale:g}"] for scale, value in kept.items()]
    return Series(name, list(kept), list(kept.values()), tips)


def _overall_error(report: Report | None) -> float | None:
    if isinstance(report, PackReport) and report.rounding:
        return report.rounding.error.relative_error
    return report.relative_error if isinstance(report, CompareReport) else None
