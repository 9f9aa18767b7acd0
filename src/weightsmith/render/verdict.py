"""What became of a model, in a few plain sentences for the top of a page."""

from weightsmith.core.report import Report
from weightsmith.core.units import format_share
from weightsmith.evaluation.accuracy import Accuracy
from weightsmith.evaluation.outputs import CHECK_LABELS, Run
from weightsmith.jobs.compare import CompareReport
from weightsmith.jobs.pack.report import PackReport
from weightsmith.jobs.prune import PruneReport
from weightsmith.jobs.quantize.fixed_point import QuantizeReport
from weightsmith.jobs.quantize.language import LanguageReport
from weightsmith.jobs.quantize.target import LayersReport

_ALIKE = 1.15  # times within this factor differ no more than runs do


def verdict_on(report: Report) -> str:
    """Return nothing for a report that makes or judges no one model."""
    subject, other, is_exact = "The result", "the original", False
    if isinstance(report, CompareReport):
        subject, other, sizes, run = "B", "A", (report.a_bytes, report.b_bytes), report.run
        is_exact = report.identical
    elif isinstance(report, PackReport):
        sizes, run = (report.source_bytes, report.output_bytes), report.search.run if report.search else None
        subject, is_exact = "The archive", not (report.lossy or report.optimizer)
    elif isinstance(report, LayersReport | PruneReport | QuantizeReport):
        sizes, run = (report.source_bytes, report.output_bytes), getattr(report, "run", None)
    else:
        return ""
    is_timed = run and run.seconds_a and run.seconds_b and not isinstance(report, LanguageReport | PackReport)
    speed = f", and {_speed(run.seconds_a / run.seconds_b)}" if run and is_timed and not is_exact else ""
    sentences = [f"{subject} is {_size(*sizes)} {other}{speed}.", _quality(run, is_exact)]
    if getattr(report, "unusable", None):
        return " ".join(["Do not use this result.", *sentences])
    if budget := getattr(report, "budget", None):
        passed = getattr(report, "passed", None)
        sentences.append(f"It {'meets' if passed else 'is not shown to meet'} the budget {budget}.")
    return " ".join(sentences)


def _size(before: int, after: int) -> str:
    if before > 2 * after > 0:
        return f"{before / after:.1f} times smaller than"
    if max(before, after) <= 1.005 * min(before, after) or not before:
        return "the same size as"
    return f"{abs(after - before) / before:.0%} {'smaller' if after < before else 'larger'} than"


def _speed(gain: float) -> str:
    if 1 / _ALIKE < gain < _ALIKE:
        return "runs about as fast"
    return f"runs {gain:.1f} times as fast" if gain > 1 else f"takes {1 / gain:.1f} times as long to run"


def _quality(run: Run | None, is_exact: bool) -> str:
    if not (run and run.outputs):
        return "Nothing is lost." if is_exact else "Its accuracy was not measured."
    if run.accuracy:
        return _accuracy(run.accuracy)
    if (output := run.outputs[0]).relative_error is None:
        return f"Its output cannot be compared, as {output.problem}."
    if output.top1_agreement is None:
        return f"Its output is off by {format_share(output.relative_error)}."
    choice = "token" if run.tokens else "class"
    return f"It picks the same {choice} {format_share(output.top1_agreement)} of the time."


def _accuracy(accuracy: Accuracy) -> str:
    top = accuracy.top1
    counted = f"It is right on {top.b:.1%} of {accuracy.samples:,} samples, against {top.a:.1%} before."
    if accuracy.is_near_chance:
        return f"{counted} That is no better than chance, so the samples show nothing. {CHECK_LABELS}"
    if top.low > 0 or top.high < 0:
        least, most = sorted((abs(100 * top.low), abs(100 * top.high)))
        change = "gain" if top.low > 0 else "loss"
        return f"{counted} The true {change} is likely {least:.1f} to {most:.1f} points."
    return (
        f"{counted} No difference shows, but a loss of up to {-100 * top.low:.1f} points cannot be ruled out."
    )
