from weightsmith.core.units import format_bytes, format_share, plural
from weightsmith.jobs.convert import ConvertReport
from weightsmith.render.view import Table, View
from weightsmith.render.views.adapter import describe_adapter


def view(report: ConvertReport) -> View:
    files = f" in {len(report.files)} files" if len(report.files) > 1 else ""
    facts = [
        ("from", f"{report.source_format}, {format_bytes(report.source_bytes)}"),
        ("to", f"{report.format}, {format_bytes(report.output_bytes)}{files}"),
        ("holds", f"{plural(report.tensor_count, 'tensor')}, {plural(report.parameters, 'parameter')}"),
    ]
    if report.cast:
        facts.append(("cast", f"{plural(len(report.cast), 'tensor')} to {report.dtype}"))
    if report.dequantized:
        facts.append(("rebuilt", f"{plural(len(report.dequantized), 'quantised weight')} as floats"))
    if merge := report.merge:
        replaced = f", and {len(merge.replaced):,} replaced" if merge.replaced else ""
        facts.append(("adapter", f"{merge.source}: {describe_adapter(merge.adapter)}"))
        facts.append(("merged", f"{plural(len(merge.tensors), 'tensor')} updated{replaced}"))
    if merge and merge.tensors:
        worst = merge.tensors[0]
        facts.append(
            (
                "survived",
                f"{format_share(merge.survived)} of the update; at worst {format_share(worst.survived)}, in "
                f"{worst.name}",
            )
        )
        facts.append(
            ("unchanged", f"{format_share(merge.unchanged)} of those weights rounded back to the base's")
        )
    left_out = Table([f"left out ({len(report.left_out):,})"], [[n] for n in report.left_out], most_rows=10)
    return View(f"Converted {report.source} to {report.output}", facts, [left_out])
