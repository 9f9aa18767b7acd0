"""Pruning an ONNX model with `--inputs`: calibrate on some, evaluate on the rest, and search for a budget."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from weightsmith.core.errors import CheckError
from weightsmith.evaluation.budget import Budget
from weightsmith.evaluation.outputs import Run
from weightsmith.evaluation.search import by_bisection, search_budget
from weightsmith.evaluation.usability import unusable
from weightsmith.formats.model import Model
from weightsmith.jobs.prune.options import PruneOptions
from weightsmith.jobs.prune.report import PruneReport
from weightsmith.onnx.measure.calibration import calibrate_graph
from weightsmith.onnx.runtime.evaluators import HeldOutEvaluator
from weightsmith.onnx.runtime.sessions import Session
from weightsmith.sources.inputs import Inputs
from weightsmith.sources.source import Source, open_source
from weightsmith.steps.results import write_result
from weightsmith.storage.local import LocalTree
from weightsmith.storage.outputs import Output


@dataclass(frozen=True)
class _Pruned:
    path: Path  # alone in its folder, but for its data files
    report: PruneReport


def prune_measured(
    source: Source,
    model: Model,
    output: Output,
    options: PruneOptions,
    inputs: Inputs,
    budget: Budget | None,
    method: Callable[[Source, Model, Output, PruneOptions], PruneReport],
    calibrates: bool,
) -> PruneReport:
    """Write the very result that was evaluated. Raises CheckError if none meets the budget."""
    evaluator = HeldOutEvaluator(Session(model, threads=options.threads), inputs, budget)
    if calibrates:
        batches, count = evaluator.split.calibration("Calibrating"), evaluator.split.calibration_samples
        options = replace(options, statistics=calibrate_graph(model, evaluator.original, batches, count))
    with tempfile.TemporaryDirectory(prefix="weightsmith-") as scratch:

        def attempt(sparsity: float) -> tuple[_Pruned, Run]:
            path = Path(tempfile.mkdtemp(dir=scratch), output.path.name)
            report = method(source, model, Output(path), replace(options, sparsity=sparsity))
            pruned = open_source(path).model(model.path if (path / model.path).is_file() else None)
            return _Pruned(path, report), evaluator.evaluate(Session(pruned, threads=options.threads))

        best, run = (
            _most_within(budget, attempt, options, model.label) if budget else attempt(options.sparsity)
        )
        as_folder = best.path.is_dir()
        tree = LocalTree(best.path if as_folder else best.path.parent)
        # The graph comes last, as it names the others.
        files = {name: tree.blob(name).chunks() for name in sorted(tree.paths(), key=best.path.name.__eq__)}
        size, empty = best.report.output_bytes, tree.empty_folders()
        write_result(output, files, size=size, as_folder=as_folder, empty_folders=empty)
    run.note_caveats()
    hurt, outputs = (None, budget.unbounded(run)) if budget else (best.report.hurt, run.outputs)
    return replace(
        best.report,
        output=output.location,
        run=run,
        budget=str(budget) if budget else None,
        unusable=unusable(hurt, outputs, remedy="Prune less, or bound the loss with --budget."),
        passed=True if budget else None,
        calibration=str(inputs) if options.statistics else None,
    )


def _most_within(
    budget: Budget, attempt: Callable[[float], tuple[_Pruned, Run]], options: PruneOptions, label: str
) -> tuple[_Pruned, Run]:
    """Find the most sparsity to a percent. The share given comes first, and a pattern has no other."""
    lower = () if options.pattern else reversed(range(1, round(100 * options.sparsity)))
    explore = partial(by_bisection, [options.sparsity, *(percent / 100 for percent in lower)])
    search = search_budget(budget, explore, attempt, discard=lambda each: shutil.rmtree(each.path.parent))
    if not (search.is_met and search.best.result.report.weights_removed):
        raise CheckError(
            f"{label} does not meet the budget {budget} once anything is pruned, so nothing was written. "
            "Raise the budget, or give --sparsity without one to see what can be pruned, and at what loss."
        )
    return search.best.result, search.best.run
