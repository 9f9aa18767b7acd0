"""The parts that the views of lossy reports share."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from weightsmith.render.view import Table
from weightsmith.steps.losses import Loss, TensorLoss


def describe_loss(loss: Loss) -> str:
    relative = format_relative(loss.relative_error)
    return f"RMS {loss.rms_error:.3g} ({relative} of the values' own), at most {loss.max_error:.3g}"


def format_relative(error: float) -> str:
    return f"{100 * error:.3g}%"


def loss_table(losses: Sequence[TensorLoss]) -> Table:
    rows = [
        [
            loss.name,
            loss.dtype,
            f"{loss.values:,}",
            format_relative(loss.relative_error),
            f"{loss.rms_error:.3g}",
            f"{loss.max_error:.3g}",
        ]
        for loss in losses
    ]
    columns = ["tensor", "dtype", "values", "relative", "RMS error", "max error"]
    return Table(columns, rows, "Error, worst first", text_columns=2, most_rows=10)


def left_table(reasons: Mapping[str, str]) -> Table:
    return _by_reason(reasons, "Left exact")


def uncalibrated_table(reasons: Mapping[str, str]) -> Table:
    return _by_reason(reasons, "Done without statistics")


def _by_reason(reasons: Mapping[str, str], title: str) -> Table:
    """Make a row for each reason, from the tensors' names and reasons."""
    names: defaultdict[str, list[str]] = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    rows = [[reason, group[0], f"{len(group):,}"] for reason, group in names.items()]
    return Table(["reason", "such as", "tensors"], rows, title, text_columns=2, most_rows=10)
