"""What people see of an export."""

from typing import TYPE_CHECKING

from weightsmith.core.units import format_bytes, plural
from weightsmith.render.view import Table, View

if TYPE_CHECKING:
    from weightsmith.torch.export.report import Check, ExportReport


def view(report: "ExportReport") -> View:
    facts = [
        ("size", format_bytes(report.output_bytes)),
        ("graph", f"{plural(report.nodes, 'node')}, opset {report.opset}, {report.target}"),
        *(("custom", f"{count} of {name}") for name, count in report.custom_nodes.items()),
        (
            "checked",
            f"{plural(len(report.checks), 'run')} in onnxruntime, within {report.max_error:.1e} of torch",
        ),
    ]
    ports = [
        (side, port.name, port.dtype, f"[{', '.join(map(str, port.shape))}]")
        for side, several in (("in", report.inputs), ("out", report.outputs))
        for port in several
    ]
    checks = [(_shapes(check), f"{max(check.errors.values()):.1e}") for check in report.checks]
    tables = [
        Table(("", "name", "dtype", "shape"), ports, text_columns=4),
        Table(("checked at", "error"), checks),
    ]
    return View(f"Exported {report.source} to {report.output}", facts, tables)


def _shapes(check: "Check") -> str:
    """Each distinct shape once: masks and positions only repeat that of the ids."""
    return ", ".join(dict.fromkeys("x".join(map(str, shape)) for shape in check.shapes.values()))
