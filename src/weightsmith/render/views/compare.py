from weightsmith.core.units import format_resize, format_share
from weightsmith.evaluation.usability import unusable
from weightsmith.jobs.compare import CompareReport, TensorDifference
from weightsmith.render.view import Table, View
from weightsmith.render.views.evaluation import evaluation_facts, outputs_table
from weightsmith.render.views.losses import format_relative

_MOST_ROWS = 40


def view(report: CompareReport) -> View:
    changed = sorted((each for each in report.tensors if each.differing), key=lambda each: -each.max_error)
    counts = {
        "equal": len(report.tensors) - len(changed),
        "different": len(changed),
        "of another shape": len(report.reshaped),
        "missing from B": len(report.missing),
        "added in B": len(report.added),
        "of another dtype": sum(each.dtype_a != each.dtype_b for each in report.tensors),
    }
    facts = [
        ("A", report.a),
        ("B", report.b),
        *(
            [("size", format_resize(report.a_bytes, report.b_bytes)), *evaluation_facts(report.run)]
            if report.run
            else []
        ),
        ("tensors", ", ".join(f"{count:,} {what}" for what, count in counts.items() if count) or "none"),
    ]
    if changed:
        facts.append(
            ("error", f"{report.max_error:.3g} at most, {format_relative(report.relative_error)} relative")
        )
    errors = [_tensor_row(each) for each in changed]
    shapes = [[each.name, str(each.shape_a), str(each.shape_b)] for each in report.reshaped]
    most_names = 5 if report.run else _MOST_ROWS  # a quantised graph renames nearly everything
    tables = [
        outputs_table(report.run.outputs if report.run else []),
        Table(["tensor", "dtype", "relative", "RMS error", "max error", "differ"], errors, "", 2, most_names),
        Table(["another shape", "in A", "in B"], shapes, "", 3, _MOST_ROWS),
        Table(["missing from B"], [[name] for name in report.missing], most_rows=most_names),
        Table(["added in B"], [[name] for name in report.added], most_rows=most_names),
    ]
    return View(_headline(report), facts, tables)


def _headline(report: CompareReport) -> str:
    if report.passed is None and report.run:
        is_same = report.run.is_within(0)
        is_ruined = unusable(outputs=report.run.outputs)
        return f"The outputs {'are identical' if is_same else 'differ widely' if is_ruined else 'differ'}"
    if report.passed is None:
        return "The tensors are identical" if report.identical else "The tensors differ"
    subject = "output" if report.run else "tensor"
    limits = [] if report.atol is None else [f"{report.atol:g}"]
    limits += [f"the budget {report.budget}"] if report.budget else []
    verdict = "Passed: B has" if report.passed else "Failed: B is not shown to have"
    return f"{verdict} every {subject} of A within {' and '.join(limits)}"


def _tensor_row(tensor: TensorDifference) -> list[str]:
    dtype = tensor.dtype_a if tensor.dtype_a == tensor.dtype_b else f"{tensor.dtype_a} to {tensor.dtype_b}"
    errors = format_relative(tensor.relative_error), f"{tensor.rms_error:.3g}", f"{tensor.max_error:.3g}"
    return [tensor.name, dtype, *errors, format_share(tensor.differing, tensor.values)]
