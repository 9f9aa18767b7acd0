"""Two models' outputs on the same data, for the reports that hold them."""

import math
from collections.abc import Sequence

from weightsmith.core.units import format_share, plural
from weightsmith.render.view import Table
from weightsmith.shrink.drift import OutputDrift, Run

_MOST_COUNTED = 1000  # a share of fewer looks surer than it is


def speed_facts(before: float | None, after: float | None, unit: str = "a run") -> list[tuple[str, str]]:
    if not (before and after):
        return []
    return [
        (
            "speed",
            f"{1e3 * after:,.2f} ms {unit}, from {1e3 * before:,.2f} ms ({before / after:.2f} times the "
            "speed)",
        )
    ]


def drift_facts(outputs: Sequence[OutputDrift], data: str) -> list[tuple[str, str]]:
    """Of many outputs, such as a cache, only the worst."""
    if len(outputs) > 4:
        worst = max(outputs[1:], key=lambda each: math.inf if each.problem else each.relative_error or 0)
        return [
            *drift_facts([outputs[0], worst], data),
            ("", f"and {len(outputs) - 2:,} more outputs, no further off"),
        ]
    return [("drift", f"{each.name}: {describe_drift(each)}, on {data}") for each in outputs]


def describe_drift(output: OutputDrift) -> str:
    if output.relative_error is None:
        return f"cannot be compared, as {output.problem}"
    figures = [] if output.kl is None else [f"KL {output.kl:.3g}", f"same top 1 for {_agreement(output)}"]
    return ", ".join([f"relative error {output.relative_error:.3g}", *figures])


def _agreement(output: OutputDrift) -> str:
    share, count = output.top1_agreement, output.distributions
    if share is None:
        return "-"
    return f"{round(share * count)} of {count}" if count and count < _MOST_COUNTED else format_share(share)


def describe_data(samples: int, tokens: int | None) -> str:
    return plural(samples, "sample") if tokens is None else plural(tokens, "token")


def run_facts(run: Run) -> list[tuple[str, str]]:
    data = describe_data(run.samples, run.tokens)
    unit = "a token" if run.per_token else f"for {data}"
    facts = [*speed_facts(run.seconds_a, run.seconds_b, unit), *drift_facts(run.outputs, data)]
    if run.perplexity_a and run.perplexity_b:
        facts.append(("perplexity", f"{run.perplexity_a:,.3f} for A, {run.perplexity_b:,.3f} for B"))
    return facts


def outputs_table(outputs: Sequence[OutputDrift]) -> Table:
    return Table(["output", "max error", "relative", "KL", "same top 1"], [_row(each) for each in outputs])


def _row(output: OutputDrift) -> list[str]:
    figures = ("-" if x is None else f"{x:.3g}" for x in (output.max_error, output.relative_error, output.kl))
    return [
        f"{output.name}: {output.problem}" if output.problem else output.name,
        *figures,
        _agreement(output),
    ]
