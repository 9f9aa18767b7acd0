import textwrap

from weightsmith.core.units import format_bytes, format_share, plural
from weightsmith.jobs.inspect import InspectReport, LayerEntry, TensorEntry
from weightsmith.render.tensor_tree import Line, tree_lines
from weightsmith.render.view import Table, View
from weightsmith.shrink.summary import Summary

_MOST_ROWS = 1000
_MOST_METADATA = 12


def view(report: InspectReport) -> View:
    tied = sum(tensor.tied_to is not None for tensor in report.tensors)
    files = f" in {len(report.files)} files" if len(report.files) > 1 else ""
    share = format_share(report.tensor_bytes, report.file_bytes)
    facts = [
        ("format", f"{report.format}, {format_bytes(report.file_bytes)}{files}"),
        ("tensors", f"{format_bytes(report.tensor_bytes)}, {share} of that"),
        *(
            (
                each.dtype,
                f"{plural(each.tensors, 'tensor')}, {plural(each.parameters, 'parameter')}, "
                f"{format_bytes(each.bytes)}",
            )
            for each in report.dtypes
        ),
    ]
    if tied:
        facts.append(("ties", f"{plural(tied, 'further name')}, not counted again"))
    if report.macs is not None:
        facts.append(("cost", plural(report.macs, "multiply-accumulate")))
    tree = [_tree_row(line) for line in tree_lines(report.tensors)]
    stats = [_stats_row(each, each.stats) for each in report.tensors if each.stats and each.tied_to is None]
    layers = [_layer_row(layer, report.macs) for layer in report.layers]
    metadata = [[key, textwrap.shorten(value[:1000], 70)] for key, value in report.metadata.items()]
    return View(
        f"{report.source}: {plural(report.parameters, 'parameter')} in "
        f"{plural(len(report.tensors) - tied, 'tensor')}",
        facts,
        [
            Table(["name", "dtype", "shape", "parameters", "bytes"], tree, "", 3, _MOST_ROWS),
            Table(
                ["tensor", "min", "max", "mean", "std", "zeros", "NaN", "Inf"], stats, "Values", 1, _MOST_ROWS
            ),
            Table(
                ["layer", "operator", "output", "multiply-accumulates", "share"], layers, "", 3, _MOST_ROWS
            ),
            Table(["metadata", "value"], metadata, "", 2, _MOST_METADATA),
        ],
    )


def _tree_row(line: Line) -> list[str]:
    totals = [f"{line.parameters:,}", format_bytes(line.bytes)]
    if line.tensor is None:
        return [line.label, "", "", *totals]
    if line.tensor.tied_to is not None:
        return [
            f"{line.label} = {line.tensor.tied_to}",
            line.tensor.dtype,
            str(line.tensor.shape),
            "tied",
            "",
        ]
    return [line.label, line.tensor.dtype, str(line.tensor.shape), *totals]


def _stats_row(tensor: TensorEntry, stats: Summary) -> list[str]:
    figures = (
        "-" if value is None else f"{value:.4g}" for value in (stats.min, stats.max, stats.mean, stats.std)
    )
    zeros = format_share(stats.zeros, tensor.parameters)
    return [tensor.name, *figures, zeros, f"{stats.nans:,}", f"{stats.infinities:,}"]


def _layer_row(layer: LayerEntry, total: int | None) -> list[str]:
    shape = "?" if layer.output_shape is None else str(layer.output_shape).replace("None", "?")
    share = format_share(layer.macs, total) if total and layer.macs is not None else ""
    return [layer.name, layer.operator, shape, "?" if layer.macs is None else f"{layer.macs:,}", share]
