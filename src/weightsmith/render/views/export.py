"""What people see of an export."""

import re
from typing import TYPE_CHECKING

from weightsmith.core.units import format_bytes, plural
from weightsmith.render.view import Table, View
from weightsmith.sources.generators import PAST, PRESENT

if TYPE_CHECKING:
    from weightsmith.torch.export.report import Check, ExportReport

_LAYER = re.compile(rf"(?:(?<=^{PAST})|(?<=^{PRESENT}))\d+")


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
    files = list(dict.fromkeys(port.file for port in report.inputs))
    checks = [(_shapes(check), f"{max(check.errors.values()):.1e}") for check in report.checks]
    tables = [
        *(
            Table(
                ("", "name", "dtype", "shape"), _ports(report, file), file * (len(files) > 1), text_columns=4
            )
            for file in files
        ),
        Table(("checked at", "error"), checks),
    ]
    return View(f"Exported {report.source} to {report.output}", facts, tables)


def _ports(report: "ExportReport", file: str) -> list[tuple[str, ...]]:
    """List a file's inputs and outputs, with a cache's tensors once for all the layers."""
    rows = (
        (side, _LAYER.sub("*", port.name), port.dtype, f"[{', '.join(map(str, port.shape))}]")
        for side, ports in (("in", report.inputs), ("out", report.outputs))
        for port in ports
        if port.file == file
    )
    return list(dict.fromkeys(rows))


def _shapes(check: "Check") -> str:
    """List each distinct shape once, since masks and positions repeat that of the ids."""
    shapes = ", ".join(dict.fromkeys("x".join(map(str, shape)) for shape in check.shapes.values()))
    return f"{shapes}, then {check.generated} generated tokens" if check.generated else shapes
