import textwrap
from collections.abc import Iterator

from weightsmith.core.units import format_bytes, format_share, plural, some_of
from weightsmith.jobs.inspect import InspectReport, TensorEntry
from weightsmith.render.tensor_tree import Line, tree_lines
from weightsmith.render.view import Table, View
from weightsmith.render.views.adapter import describe_adapter
from weightsmith.shrink.summary import Interface, LayerCost, ValueSummary

_MOST_ROWS = 1000
_MOST_METADATA = 12
_MOST_PORTS = 8


def view(report: InspectReport) -> View:
    tied = sum(tensor.tied_to is not None for tensor in report.tensors)
    files = f" in {len(report.files)} files" if len(report.files) > 1 else ""
    share = format_share(report.tensor_bytes, report.file_bytes)
    facts = [
        *(_graph_facts(report.graph) if report.graph else ()),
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
    if adapter := report.adapter:
        facts += [("adapter", describe_adapter(adapter)), ("base", adapter.base or "not given")]
        facts += [("targets", some_of(adapter.targets, 8))] if adapter.targets else []
    if report.macs is not None:
        facts.append(("cost", plural(report.macs, "multiply-accumulate")))
    shown = [tensor for tensor in report.tensors if not tensor.steers]
    tree = [_tree_row(line) for line in tree_lines(shown)] + steering_rows(report)
    stats = [_stats_row(each, each.stats) for each in shown if each.stats and each.tied_to is None]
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


def steering_rows(report: InspectReport) -> list[list[str]]:
    """Return one row for a graph's shapes, axes and factors, of which there may be thousands."""
    folded = [tensor for tensor in report.tensors if tensor.steers]
    totals = f"{sum(each.parameters for each in folded):,}", format_bytes(sum(each.bytes for each in folded))
    return [[f"({plural(len(folded), 'small constant')}, such as shapes)", "", "", *totals]] if folded else []


def _graph_facts(graph: Interface) -> Iterator[tuple[str, str]]:
    for label, ports in (("input", graph.inputs), ("output", graph.outputs)):
        for port in ports[:_MOST_PORTS]:
            shape = "" if port.shape is None else f" [{', '.join(map(str, port.shape))}]"
            yield label, f"{port.name}: {port.dtype}{shape}"
        if len(ports) > _MOST_PORTS:
            yield label, f"and {len(ports) - _MOST_PORTS:,} more"
    standard_first = sorted(graph.opsets.items(), key=lambda each: each[0] != "ai.onnx")
    yield (
        "opset",
        ", ".join(f"{domain} {version}".removeprefix("ai.onnx ") for domain, version in standard_first),
    )


def _tree_row(line: Line) -> list[str]:
    totals = [f"{line.parameters:,}", format_bytes(line.bytes)]
    if line.tensor is None:
        return [line.label, "", "", *totals]
    tensor = line.tensor
    dtype = f"{tensor.dtype}, {tensor.form}" if tensor.form in ("sparse", "meta") else tensor.dtype
    if tensor.tied_to is not None:
        return [f"{line.label} = {tensor.tied_to}", dtype, str(tensor.shape), "tied", ""]
    return [line.label, dtype, str(tensor.shape), *totals]


def _stats_row(tensor: TensorEntry, stats: ValueSummary) -> list[str]:
    figures = (
        "-" if value is None else f"{value:.4g}" for value in (stats.min, stats.max, stats.mean, stats.std)
    )
    zeros = format_share(stats.zeros, tensor.parameters)
    return [tensor.name, *figures, zeros, f"{stats.nans:,}", f"{stats.infinities:,}"]


def _layer_row(layer: LayerCost, total: int | None) -> list[str]:
    shape = "?" if layer.output_shape is None else str(layer.output_shape).replace("None", "?")
    share = format_share(layer.macs, total) if total and layer.macs is not None else ""
    return [layer.name, layer.operator, shape, "?" if layer.macs is None else f"{layer.macs:,}", share]
