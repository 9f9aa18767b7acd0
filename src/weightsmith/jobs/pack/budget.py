"""Packing to a quality budget: archives are tried until one only just keeps the outputs within it."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from weightsmith.core.errors import InputError
from weightsmith.jobs.pack.levels import COARSEST, Levels
from weightsmith.jobs.pack.packer import Attempt, Packer
from weightsmith.jobs.pack.report import BudgetSearch, BudgetTry
from weightsmith.jobs.pack.weights import Weights
from weightsmith.shrink.budget import Budget
from weightsmith.shrink.drift import Run
from weightsmith.shrink.search import search_levels
from weightsmith.sources.source import open_source
from weightsmith.steps.dependants import replacing
from weightsmith.steps.judge import Contender, Trial, judge_for
from weightsmith.storage.local import FileBlob
from weightsmith.storage.locations import Location
from weightsmith.storage.outputs import Output

_FIRST_BITS = 4.5


@dataclass(frozen=True)
class _Candidate:
    path: Path
    attempt: Attempt
    run: Run
    spent: float

    @property
    def rank(self) -> tuple[float, int]:
        """The smallest that meets the budget comes first, or if none does, the nearest."""
        return max(self.spent, 1), self.attempt.packed.size


def pack_to_budget(
    packer: Packer,
    weights: Weights,
    planned: Callable[[], Levels],
    budget: Budget,
    trial: Trial,
    base: Location | None,
) -> tuple[Attempt, BudgetSearch]:
    """Write the best archive found, whether or not it meets the budget. Each is run as it would be read."""
    if not weights.chosen:
        raise InputError(f"{packer.source.label} has no weight to round. Pack it without --budget.")
    (model,) = weights.models.values()
    candidates: list[_Candidate] = []
    with (
        judge_for(Contender(packer.source, model), trial) as judge,
        tempfile.TemporaryDirectory(prefix="weightsmith-") as scratch,
    ):
        levels = planned()

        def spent_at(level: float) -> float:
            path = Path(scratch, f"{len(candidates)}.wsz")
            attempt = replace(packer, output=Output(path)).write(levels.changes(level), weights.chosen)
            archive = open_source(path, base if attempt.packed.index.base else None)
            run, _ = judge(Contender(archive, archive.model(model.path)))
            candidates.append(_Candidate(path, attempt, run, budget.spent(run)))
            for beaten in sorted(candidates, key=lambda each: each.rank)[1:]:
                beaten.path.unlink(missing_ok=True)
            return candidates[-1].spent

        # Past the size of the lossless archive, finer steps make no sense.
        finest = levels.level_for(packer.estimate(weights.chosen))
        first = levels.level_for(_FIRST_BITS / 8 * sum(tensor.size for tensor in weights.chosen.values()))
        search_levels(spent_at, max(first, finest), finest, COARSEST)
        best = min(candidates, key=lambda each: each.rank)
        packer.output.expect(best.path.stat().st_size)
        with replacing(packer.output, [packer.output.path], packer.threads, best.attempt.packed.index):
            packer.output.write_file(FileBlob(best.path).chunks())

    tried = [
        BudgetTry(
            output_bytes=each.attempt.packed.size,
            bits_per_value=8 * weights.model_bytes(each.attempt.packed) / weights.values,
            spent=each.spent,
        )
        for each in candidates
    ]
    return best.attempt, BudgetSearch(spent=best.spent, run=best.run, tried=tried)


def budget_notes(search: BudgetSearch, is_calibrated: bool) -> list[str]:
    if search.spent > 1:
        return ["No rounding met the budget, so this is the nearest. Without --budget, packing is lossless."]
    return (
        [] if is_calibrated else ["With --calibration, from `calibrate`, the same budget takes fewer bits."]
    )
