"""Pruning that keeps every shape: the chosen weights are measured, then rewritten with zeros."""

from collections.abc import Mapping

import numpy as np

from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.core.parallel import ordered_map
from weightsmith.core.progress import announced
from weightsmith.core.strided import transpose, untranspose
from weightsmith.core.tensor import Role, Tensor
from weightsmith.core.units import plural
from weightsmith.evaluation.usability import hurt_by_pruning, unusable
from weightsmith.formats.model import Model
from weightsmith.jobs.prune.candidates import choose
from weightsmith.jobs.prune.options import PruneOptions
from weightsmith.jobs.prune.refit import refit
from weightsmith.jobs.prune.report import PrunedTensor, PruneReport
from weightsmith.shrink.axes import input_axes
from weightsmith.shrink.error import Error, array_error
from weightsmith.shrink.magnitudes import keep_largest, threshold_for, zero_below
from weightsmith.sources.source import Source
from weightsmith.steps.results import write_changed
from weightsmith.steps.selection.select import Selection, note_overruled
from weightsmith.storage.outputs import Output


def zero_weights(source: Source, model: Model, output: Output, options: PruneOptions) -> PruneReport:
    selection = choose(model, options)
    fitted = refit(model, selection, options)
    plain = [name for name in selection.chosen if name not in fitted.weights]
    changes, thresholds = _by_magnitude(model, plain, options)
    changes |= fitted.weights
    rows = _measure(model, changes, thresholds, options.threads)
    changed = {row.name: changes[row.name] for row in rows if row.zeroed}
    _note_outcome(model, selection)
    output_bytes = write_changed(source, model, changed | fitted.biases, output)
    outcomes = {row.name: (row.zeros / row.weights, row.relative_error) for row in rows}
    hurt = hurt_by_pruning(outcomes, options.sparsity, fitted.weights)
    return PruneReport(
        source=source.label,
        output=output.location,
        source_bytes=source.size,
        output_bytes=output_bytes,
        method=options.method,
        sparsity=options.sparsity,
        pattern="{}:{}".format(*options.pattern) if options.pattern else None,
        threshold=thresholds[plain[0]] if options.method == "global" and not fitted.weights else None,
        weights=sum(row.weights for row in rows),
        weights_removed=sum(row.zeroed for row in rows),
        tensors=sorted(rows, key=lambda row: -row.relative_error),
        left=selection.left,
        hurt=hurt,
        unusable=unusable(hurt, remedy="Prune less, or use --scope tensor or --exclude."),
        uncalibrated=fitted.uncalibrated,
        corrected_biases=list(fitted.biases),
    )


def _by_magnitude(
    model: Model, names: list[str], options: PruneOptions
) -> tuple[dict[str, Tensor], dict[str, float]]:
    """Return the pruned tensors, and the thresholds of those that have one."""
    weights = {name: model.checkpoint[name] for name in names}
    if options.pattern:
        axes = input_axes(model.checkpoint)
        return {
            name: _patterned(model, name, options.pattern, axis)
            for name in names
            if (axis := axes[name]) is not None
        }, {}
    stored = {name: model.as_stored(name, tensor) for name, tensor in weights.items()}
    thresholds = _thresholds(stored, options) if stored else {}
    return {name: zero_below(tensor, thresholds[name]) for name, tensor in weights.items()}, thresholds


def _patterned(model: Model, name: str, pattern: tuple[int, int], axis: int) -> Tensor:
    # This is worked out in the file's order, in which it will be measured and written.
    tensor = model.checkpoint[name]
    order = model.stored_axes.get(name, range(tensor.ndim))
    return untranspose(keep_largest(transpose(tensor, order), *pattern, order.index(axis)), order)


def _thresholds(weights: Mapping[str, Tensor], options: PruneOptions) -> dict[str, float]:
    groups = [list(weights)] if options.method == "global" else [[name] for name in weights]
    thresholds: dict[str, float] = {}
    for names in announced("Finding thresholds", groups, len(weights), len):
        found = threshold_for([weights[name] for name in names], options.sparsity, options.threads)
        thresholds |= dict.fromkeys(names, found)
    return thresholds


def _measure(
    model: Model, changes: Mapping[str, Tensor], thresholds: Mapping[str, float], threads: int
) -> list[PrunedTensor]:
    """Measure the change to each tensor. Refuses NaN, which has no place in an order of magnitudes."""
    pairs = {
        name: (model.as_stored(name, model.checkpoint[name]), model.as_stored(name, tensor))
        for name, tensor in changes.items()
    }

    def compare(task: tuple[str, int, int]) -> tuple[str, Error, int, int]:
        name, start, stop = task
        before, after = (tensor.read(start, stop) for tensor in pairs[name])
        with np.errstate(invalid="ignore"):
            if np.isnan(before).any():
                raise InputError(
                    f"{model.label}: tensor {name!r} holds NaN, so its weights cannot be ranked. "
                    "Repair the model, or leave the tensor with --exclude."
                )
        zero = after == 0
        return (
            name,
            array_error(before, after),
            int(np.count_nonzero(zero)),
            int(np.count_nonzero(zero & (before != 0))),
        )

    errors = dict.fromkeys(changes, Error())
    zeros, zeroed = dict.fromkeys(changes, 0), dict.fromkeys(changes, 0)
    tasks = ((name, *span) for name, (_, tensor) in pairs.items() for span in tensor.ranges())
    total, found = sum(tensor.size for tensor in changes.values()), ordered_map(compare, tasks, threads)
    for name, error, count, new in announced("Measuring", found, total, lambda part: part[1].count):
        errors[name] += error
        zeros[name] += count
        zeroed[name] += new
    return [
        PrunedTensor(
            name=name,
            shape=list(tensor.shape),
            weights=tensor.size,
            zeroed=zeroed[name],
            zeros=zeros[name],
            threshold=thresholds.get(name),
            relative_error=errors[name].relative_error,
        )
        for name, tensor in changes.items()
    ]


def _note_outcome(model: Model, selection: Selection) -> None:
    if quantized := sum(reason == Role.QUANTIZED for reason in selection.left.values()):
        note(f"Left as already quantised: {plural(quantized, 'tensor')}, counting scales and zero points.")
    note_overruled({n: r for n, r in selection.overruled.items() if r is not Role.QUANTIZED})
    faster = ", and --channels makes it faster" if model.format.has_graph else ""
    note(f"Zeros alone save neither bytes nor time: `weightsmith pack` makes the result smaller{faster}.")
