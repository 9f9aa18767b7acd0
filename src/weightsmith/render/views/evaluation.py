"""The block of a report that says how far a result's outputs lie from the original's."""

import math
import shlex
from collections.abc import Sequence

from weightsmith.core.units import format_bytes, format_share, plural
from weightsmith.evaluation.accuracy import TopK
from weightsmith.evaluation.outputs import OutputDifference, Run
from weightsmith.render.view import Table

OUTPUT_ERROR, NOT_MEASURED = "output error", "not measured"
_MOST_COUNTED = 1000  # a share of fewer looks surer than it is
_MOST_OUTPUTS = _MOST_INPUTS = 4
_KL = ("KL", "99th percentile")


def evaluation_facts(run: Run | None, to_measure: str = "", *, timed: bool = True) -> list[tuple[str, str]]:
    """Return the speed if it is `timed` in its own runtime, and the output error or how `to_measure` it."""
    facts = _speed_facts(run) if run and timed and run.seconds_a and run.seconds_b else []
    if not (run and run.outputs):
        return [*facts, (OUTPUT_ERROR, f"{NOT_MEASURED}. {to_measure}")]
    if run.accuracy:
        facts += [("classes", f"those of {run.accuracy.output}")] if len(run.outputs) > 1 else []
        facts += [_describe_accuracy(each) for each in (run.accuracy.top1, run.accuracy.top5) if each]
    outputs = run.outputs
    if len(outputs) > _MOST_OUTPUTS:  # as with a cache
        worst = max(outputs[1:], key=lambda each: math.inf if each.problem else each.relative_error or 0)
        outputs = [outputs[0], worst]
    facts += [(OUTPUT_ERROR, f"{each.name}: {_describe_error(each)}") for each in outputs]
    if others := len(run.outputs) - len(outputs):
        facts.append(("", f"and {others:,} more outputs, no further off"))
    if run.perplexity_a and run.perplexity_b:
        facts.append(("perplexity", f"{run.perplexity_b:,.3f}, from {run.perplexity_a:,.3f}"))
    return [*facts, ("measured on", f"{_amount(run)} of {run.data}")]


def by_comparing(source: str, output: str, is_graph: bool) -> str:
    """Return the advice for a result that `compare` can run."""
    command = f"weightsmith compare {shlex.join([source, output])}"
    return (
        f"Run: {command} --inputs X.npz"
        if is_graph
        else f"For a transformers model, run: {command} --text FILE"
    )


def _speed_facts(run: Run) -> list[tuple[str, str]]:
    before, after = 1e3 * run.seconds_a, 1e3 * run.seconds_b
    unit = "a token" if run.per_token else "a run" if run.per_batch else f"for {_amount(run)}"
    shapes = [f"{name} {'x'.join(map(str, shape))}" for name, shape in run.shapes.items() if shape]
    return [
        ("speed", f"{after:,.2f} ms {unit}, from {before:,.2f} ms ({before / after:.2f} times the speed)"),
        ("timed with", f"{', '.join(shapes[:_MOST_INPUTS]) or 'no inputs'}, on {run.machine}"),
    ]


def _describe_accuracy(top: TopK) -> tuple[str, str]:
    change, low, high = (f"{100 * each:+.1f}" for each in (top.b - top.a, top.low, top.high))
    return (
        f"top-{top.k}",
        f"{top.b:.1%}, from {top.a:.1%} ({change} points; {low} to {high} with 95% confidence)",
    )


def _amount(run: Run) -> str:
    return plural(run.samples, "sample") if run.tokens is None else plural(run.tokens, "token")


def _describe_error(output: OutputDifference) -> str:
    if output.relative_error is None:
        return f"cannot be compared, as {output.problem}"
    figures = [] if output.kl is None else [f"KL {output.kl:.3g}", f"same top 1 for {_agreement(output)}"]
    return ", ".join([f"relative error {output.relative_error:.3g}", *figures])


def _agreement(output: OutputDifference) -> str:
    share, count = output.top1_agreement, output.distributions
    if share is None:
        return "-"
    return f"{round(share * count)} of {count}" if count and count < _MOST_COUNTED else format_share(share)


def outputs_table(outputs: Sequence[OutputDifference]) -> Table:
    return Table(["output", "max error", "relative", *_KL, "same top 1"], [_row(each) for each in outputs])


def ranking_table(runs: Sequence[tuple[str, int, OutputDifference]]) -> Table:
    """Rank models, each with its size and its main output. One that is no larger and closer beats it."""

    def loss(output: OutputDifference) -> float:
        return next(each for each in (output.kl, output.relative_error, math.inf) if each is not None)

    rows = []
    for name, size, output in sorted(runs, key=lambda run: (run[1], loss(run[2]))):
        rival = min((run for run in runs if run[1] <= size), key=lambda run: loss(run[2]))
        figures = map(_figure, (output.relative_error, output.kl, output.kl_99))
        beaten = rival[0] if loss(rival[2]) < loss(output) else ""
        rows.append(
            [
                f"{name}: {output.problem}" if output.problem else name,
                beaten,
                format_bytes(size),
                *figures,
                _agreement(output),
            ]
        )
    columns = ["model", "beaten by", "size", "relative", *_KL, "same top 1"]
    width = len(columns) if any(output.kl is not None for _, _, output in runs) else 4
    return Table(columns[:width], [row[:width] for row in rows], text_columns=2)


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def _row(output: OutputDifference) -> list[str]:
    figures = map(_figure, (output.max_error, output.relative_error, output.kl, output.kl_99))
    return [
        f"{output.name}: {output.problem}" if output.problem else output.name,
        *figures,
        _agreement(output),
    ]
