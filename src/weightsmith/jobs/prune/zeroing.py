"""Pruning that keeps every shape: the chosen weights are measured, then rewritten with zeros."""

import time
from collections.abc import Iterator, Mapping

import numpy as np

from weightsmith.core.errors import InputError
from weightsmith.core.parallel import ordered_map
from weightsmith.core.progress import progress
from weightsmith.core.tensor import Role, Tensor
from weightsmith.core.units import plural
from weightsmith.formats.model import Model
from weightsmith.jobs.prune.choosing import choose
from weightsmith.jobs.prune.options import Options
from weightsmith.jobs.prune.refitting import refit
from weightsmith.jobs.prune.report import PrunedTensor, PruneReport
from weightsmith.jobs.rewriting import write_changed
from weightsmith.shrink.error import Error, array_error
from weightsmith.shrink.pruning import keep_largest, threshold_for, zero_below
from weightsmith.shrink.roles import input_axes
from weightsmith.sources.source import Source
from weightsmith.storage.locations import Location, label_of


def zero_weights(source: Source, model: Model, dst: Location | None, options: Options) -> PruneReport:
    started = time.perf_counter()
    output = options.output(source, model, dst)
    selection = choose(model, options)
    fitted = refit(model, selection.chosen, options)
    plain = [name for name in selection.chosen if name not in fitted.weights]
    changes, thresholds = _by_magnitude(model, plain, options)
    changes |= fitted.weights
    rows = _measure(model, changes, thresholds, options.threads)
    changed = {row.name: changes[row.name] for row in rows if row.zeroed}
    output_bytes = write_changed(source, model, changed | fitted.biases, output)
    return PruneReport(
        source=source.label,
        output=output.location,
        source_bytes=sum(source.tree.blob(path).size for path in source.paths()),
        output_bytes=output_bytes,
        seconds=time.perf_counter() - started,
        method=options.method,
        sparsity=options.sparsity,
        pattern="{}:{}".format(*options.pattern) if options.pattern else None,
        threshold=thresholds[plain[0]] if options.method == "global" and not fitted.weights else None,
        weights=sum(row.weights for row in rows),
        weights_removed=sum(row.zeroed for row in rows),
        tensors=sorted(rows, key=lambda row: -row.relative_error),
        left=selection.left,
        calibration=label_of(options.calibration) if options.calibration else None,
        uncalibrated=fitted.uncalibrated,
        corrected_biases=list(fitted.biases),
        notes=[*model.notes, *fitted.notes, *_notes(model, selection.left)],
    )


def _by_magnitude(
    model: Model, names: list[str], options: Options
) -> tuple[dict[str, Tensor], dict[str, float]]:
    """The pruned tensors, and the thresholds of those that have one."""
    weights = {name: model.checkpoint[name] for name in names}
    if options.pattern:
        axes = input_axes(model.checkpoint)
        return {
            name: keep_largest(tensor, *options.pattern, axis)
            for name, tensor in weights.items()
            if (axis := axes[name]) is not None
        }, {}
    thresholds = _thresholds(weights, options) if weights else {}
    return {name: zero_below(tensor, thresholds[name]) for name, tensor in weights.items()}, thresholds


def _thresholds(weights: Mapping[str, Tensor], options: Options) -> dict[str, float]:
    groups = [list(weights)] if options.method == "global" else [[name] for name in weights]
    thresholds: dict[str, float] = {}
    with progress("Finding thresholds", len(weights)) as advance:
        for names in groups:
            found = threshold_for([weights[name] for name in names], options.sparsity, options.threads)
            thresholds |= dict.fromkeys(names, found)
            advance(len(names))
    return thresholds


def _measure(
    model: Model, changes: Mapping[str, Tensor], thresholds: Mapping[str, float], threads: int
) -> list[PrunedTensor]:
    """What the changes do to each tensor. Refuses NaN, which has no place in an order of magnitudes."""

    def compare(task: tuple[str, int, int]) -> tuple[str, Error, int, int]:
        name, start, stop = task
        before, after = model.checkpoint[name].read(start, stop), changes[name].read(start, stop)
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
    tasks = ((name, *span) for name, tensor in changes.items() for span in tensor.ranges())
    with progress("Measuring", sum(tensor.size for tensor in changes.values())) as advance:
        for name, error, count, new in ordered_map(compare, tasks, threads):
            errors[name] += error
            zeros[name] += count
            zeroed[name] += new
            advance(error.count)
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


def _notes(model: Model, left: Mapping[str, str]) -> Iterator[str]:
    if quantized := sum(reason == Role.QUANTIZED for reason in left.values()):
        yield f"Left as already quantised: {plural(quantized, 'tensor')}, counting scales and zero points."
    faster = ", and --channels makes it faster" if model.format == "onnx" else ""
    yield f"Zeros alone save neither bytes nor time: `weightsmith pack` makes the result smaller{faster}."
