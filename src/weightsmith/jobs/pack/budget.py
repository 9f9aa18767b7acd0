"""Packing to a quality budget: archives are tried until one only just keeps the outputs within it."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from weightsmith.core.errors import InputError
from weightsmith.evaluation.budget import Budget
from weightsmith.evaluation.outputs import Run
from weightsmith.evaluation.search import by_secant, search_budget
from weightsmith.jobs.pack.packer import Attempt, Packer
from weightsmith.jobs.pack.report import BudgetSearch, BudgetTry
from weightsmith.jobs.pack.rounding import COARSEST, Rounding
from weightsmith.jobs.pack.weights import Weights
from weightsmith.sources.pretrained import Pretrained
from weightsmith.sources.source import open_source
from weightsmith.steps.dependants import replacing
from weightsmith.steps.evaluate import EvaluationData, evaluator_for
from weightsmith.storage.local import FileBlob
from weightsmith.storage.locations import Location
from weightsmith.storage.outputs import Output

_FIRST_BITS = 4.5


class _Archive(NamedTuple):
    path: Path
    attempt: Attempt


def pack_to_budget(
    packer: Packer,
    weights: Weights,
    planned: Callable[[], Rounding],
    budget: Budget,
    data: EvaluationData,
    base: Location | None,
) -> tuple[Attempt, BudgetSearch]:
    """Write the best archive found, whether or not it meets the budget. Each is run as it would be read."""
    if not weights.chosen:
        raise InputError(f"{packer.source.label} has no weight to round. Pack it without --budget.")
    (model,) = weights.models.values()
    evaluator = evaluator_for(Pretrained.of(packer.source, model), data)
    rounding = planned()
    # Past the size of the lossless archive, finer steps make no sense.
    finest = rounding.log_step_for(packer.estimate(weights.chosen))
    first = rounding.log_step_for(_FIRST_BITS / 8 * sum(tensor.size for tensor in weights.chosen.values()))
    with tempfile.TemporaryDirectory(prefix="weightsmith-") as scratch:

        def attempt(log_step: float) -> tuple[_Archive, Run]:
            path = Path(scratch, f"{log_step}.wsz")
            written = replace(packer, output=Output(path)).write(rounding.changes(log_step), weights.chosen)
            archive = open_source(path, base if written.packed.index.base else None)
            return _Archive(path, written), evaluator.evaluate(
                Pretrained.of(archive, archive.model(model.path))
            )

        search = search_budget(
            budget,
            partial(by_secant, first, finest, COARSEST),
            attempt,
            size=lambda each: each.attempt.packed.size,
            discard=lambda each: each.path.unlink(),
        )
        path, best = search.best.result
        packer.output.expect(path.stat().st_size)
        with replacing(packer.output, [packer.output.path], packer.threads, best.packed.index):
            packer.output.write_file(FileBlob(path).chunks())

    tried = [
        BudgetTry(
            output_bytes=trial.result.attempt.packed.size,
            bits_per_value=8 * weights.model_bytes(trial.result.attempt.packed) / weights.values,
            spent=trial.spent,
        )
        for trial in search.trials
    ]
    search.best.run.note_caveats()
    return best, BudgetSearch(spent=search.best.spent, run=search.best.run, tried=tried)
