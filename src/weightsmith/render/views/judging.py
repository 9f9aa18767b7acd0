"""Two models' outputs on the same data, for the reports that hold them."""

from collections.abc import Sequence

from weightsmith.core.units import format_share, plural
from weightsmith.jobs.judging import OutputDifference, Run
from weightsmith.render.view import Table


def run_facts(run: Run) -> list[tuple[str, str]]:
    data = plural(run.samples, "sample") if run.tokens is None else plural(run.tokens, "token")
    facts = [
        ("time", f"{1e3 * run.seconds_a:,.2f} ms for A, {1e3 * run.seconds_b:,.2f} ms for B, over {data}")
    ]
    if run.perplexity_a and run.perplexity_b:
        facts.append(("perplexity", f"{run.perplexity_a:,.3f} for A, {run.perplexity_b:,.3f} for B"))
    return facts


def outputs_table(outputs: Sequence[OutputDifference]) -> Table:
    return Table(["output", "max error", "relative", "KL", "same top 1"], [_row(each) for each in outputs])


def _row(output: OutputDifference) -> list[str]:
    figures = ("-" if x is None else f"{x:.3g}" for x in (output.max_error, output.relative_error, output.kl))
    agreement = "-" if output.top1_agreement is None else format_share(output.top1_agreement)
    return [f"{output.name}: {output.problem}" if output.problem else output.name, *figures, agreement]
