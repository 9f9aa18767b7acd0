from weightsmith.core.units import format_bytes, format_share, plural
from weightsmith.jobs.survey import SurveyReport, SurveyRow
from weightsmith.render.view import Table, View
from weightsmith.render.views.losses import format_relative

_COLUMNS = ("source", "scale", "values", "raw", "file", "zeros", "integers")
_CODED_COLUMNS = ("source", "scale", "entropy", "Exp-Golomb", "our coder", "relative", "max error")
_FORMS = {"h264": "signed as in H.264 (h264)", "sign-bit": "magnitude then a sign bit (sign-bit)"}


def view(report: SurveyReport) -> View:
    files = plural(len({row.source for row in report.rows}), "file")
    failed = f", with {plural(len(report.failures), 'failure')}" if report.failures else ""
    facts = [("Exp-Golomb", f"order {report.order}, {_FORMS[report.signed]}")]
    if report.output:
        facts.append(("CSV", report.output))
    # Two tables, as one would not fit a terminal.
    tables = [
        Table(_COLUMNS, [_counts(row) for row in report.rows], "Values"),
        Table(_CODED_COLUMNS, [_costs(row) for row in report.rows], "Bits for each value, and error"),
    ]
    return View(f"Surveyed {files} at {plural(len(report.scales), 'scale')}{failed}", facts, tables)


def _counts(row: SurveyRow) -> list[str]:
    return [
        row.source,
        f"{row.scale:g}",
        f"{row.values:,}",
        format_bytes(row.raw_bytes),
        format_bytes(row.file_bytes),
        format_share(row.zeros, row.values),
        "-" if row.min_integer is None else f"{row.min_integer} to {row.max_integer}",
    ]


def _costs(row: SurveyRow) -> list[str]:
    count = row.values - row.non_finite
    bits = row.entropy, row.exp_golomb_bits / (count or 1), row.coder_bits / (count or 1)
    figures = [*(f"{each:.3f}" for each in bits), format_relative(row.relative_error), f"{row.max_error:.3g}"]
    return [row.source, f"{row.scale:g}", *(figure if count else "-" for figure in figures)]
