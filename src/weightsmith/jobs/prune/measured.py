"""Pruning an ONNX model with `--inputs`: calibrate on some, judge on the rest, and search for a budget."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from weightsmith.core.errors import CheckError
from weightsmith.formats.model import Model
from weightsmith.jobs.prune.options import Options
from weightsmith.jobs.prune.report import PruneReport
from weightsmith.onnx.measure.calibration import calibrate_graph
from weightsmith.onnx.runtime.jury import Jury
from weightsmith.onnx.runtime.sessions import Session
from weightsmith.shrink.budget import Budget
from weightsmith.sources.inputs import Inputs
from weightsmith.sources.source import Source, open_source
from weightsmith.steps.hurt import unusable
from weightsmith.steps.results import write_result
from weightsmith.storage.local import LocalTree
from weightsmith.storage.outputs import Output

_PERCENT = 100


@dataclass(frozen=True)
class _Candidate:
    path: Path  # alone in its folder, but for its data files
    report: PruneReport


def prune_measured(
    source: Source,
    model: Model,
    output: Output,
    options: Options,
    inputs: Inputs,
    budget: Budget | None,
    method: Callable[[Source, Model, Output, Options], PruneReport],
    calibrates: bool,
) -> PruneReport:
    """The result that is written is the very one that was run. Raises CheckError if none meets the budget."""
    jury = Jury(Session(model, threads=options.threads), inputs, budget)
    notes = list(jury.notes)
    if calibrates:
        split = jury.split
        statistics, remarks = calibrate_graph(
            model, jury.original, split.calibration("Calibrating"), split.calibration_samples
        )
        options, notes = replace(options, statistics=statistics), notes + remarks

    with tempfile.TemporaryDirectory(prefix="weightsmith-") as scratch:

        def attempt(sparsity: float) -> _Candidate:
            path = Path(tempfile.mkdtemp(dir=scratch), output.path.name)
            report = method(source, model, Output(path), replace(options, sparsity=sparsity))
            pruned = open_source(path).model(model.path if path.is_dir() else None)
            return _Candidate(path, replace(report, run=jury.judge(Session(pruned, threads=options.threads))))

        best = _most_within(budget, attempt, options, model.label) if budget else attempt(options.sparsity)
        as_folder = best.path.is_dir()
        tree = LocalTree(best.path if as_folder else best.path.parent)
        # The graph comes last, as it names the others.
        files = {name: tree.blob(name).chunks() for name in sorted(tree.paths(), key=best.path.name.__eq__)}
        write_result(
            output,
            files,
            size=best.report.output_bytes,
            as_folder=as_folder,
            empty_folders=tree.empty_folders(),
        )
    run = best.report.run
    assert run
    hurt, outputs = (None, budget.unbounded(run)) if budget else (best.report.hurt, run.outputs)
    return replace(
        best.report,
        output=output.location,
        budget=str(budget) if budget else None,
        unusable=unusable(hurt, outputs, remedy="Prune less, or bound the loss with --budget."),
        passed=True if budget else None,
        notes=best.report.notes + notes + run.caveats(),
        calibration=str(inputs) if options.statistics else None,
    )


def _most_within(
    budget: Budget, attempt: Callable[[float], _Candidate], options: Options, label: str
) -> _Candidate:
    """By bisection, to a percent. The share that was given is tried first, and a pattern has no other."""
    best, low, high = None, 0, round(_PERCENT * options.sparsity)
    share = options.sparsity
    while True:
        tried = attempt(share)
        assert tried.report.run
        if budget.is_met(tried.report.run):
            best, beaten, low = tried, best, round(_PERCENT * share)
        else:
            beaten, high = tried, round(_PERCENT * share)
        if beaten:
            shutil.rmtree(beaten.path.parent)
        if options.pattern or high - low <= 1:
            break
        share = (low + high) // 2 / _PERCENT
    if best is None or not best.report.weights_removed:
        raise CheckError(
            f"{label} does not meet the budget {budget} once anything is pruned, so nothing was written. "
            "Raise the budget, or give --sparsity without one to see what drift to expect."
        )
    return best
