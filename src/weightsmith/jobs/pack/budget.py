"""Packing to a quality budget: archives are tried until one only just keeps the outputs within it."""

import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from weightsmith.core.errors import InputError
from weightsmith.jobs.judging import Contender, Run, Trial, judge_for
from weightsmith.jobs.pack.packer import Attempt, Packer
from weightsmith.jobs.pack.report import BudgetSearch, BudgetTry
from weightsmith.jobs.pack.search import Search
from weightsmith.jobs.pack.sizing import COARSEST, Rounding
from weightsmith.jobs.pack.weights import Weights
from weightsmith.shrink.budget import Budget
from weightsmith.sources.pretrained import weights_of
from weightsmith.sources.source import Source, open_source
from weightsmith.storage.local import FileBlob
from weightsmith.storage.locations import Location
from weightsmith.storage.outputs import Output

_FIRST_BITS = 4.5
# The last tenth of a budget buys under a tenth of a bit, which is less than other data would move it.
_ENOUGH, _AIM = 0.9, 0.95
_CLOSE_LEVELS = 0.025
_LONGEST_STRIDE = 6.0
_MOST_RUNS = 8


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


def checkpoint_to_run(source: Source, member: str | None, trial: Trial) -> str:
    """The path of the one checkpoint that is rounded: the loss in any other would go unmeasured."""
    return (weights_of(source, member) if trial.is_text else source.model(member)).path


def pack_to_budget(
    packer: Packer,
    weights: Weights,
    rounding: Callable[[], Rounding],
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
        chosen = rounding()

        def spent_at(level: float) -> float:
            path = Path(scratch, f"{len(candidates)}.wsz")
            attempt = replace(packer, output=Output(path)).write(chosen.changes(level), weights.chosen)
            archive = open_source(path, base if attempt.packed.index.base else None)
            run, _ = judge(Contender(archive, archive.model(model.path)))
            candidates.append(_Candidate(path, attempt, run, run.spent(budget)))
            for beaten in sorted(candidates, key=lambda each: each.rank)[1:]:
                beaten.path.unlink(missing_ok=True)
            return candidates[-1].spent

        # Past the size of the lossless archive, finer steps make no sense.
        finest = chosen.level_for(packer.estimate(weights.chosen))
        first = chosen.level_for(_FIRST_BITS / 8 * sum(tensor.size for tensor in weights.chosen.values()))
        search_levels(spent_at, max(first, finest), finest)
        best = min(candidates, key=lambda each: each.rank)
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


def search_levels(spent_at: Callable[[float], float], level: float, finest: float) -> None:
    """Try levels until one spends nearly all of the budget. If none meets it, `finest` has been tried."""
    # A level doubles the steps, and so the loss about fourfold: the slack, in bits, falls by 2.
    search = Search(-math.log2(_AIM), -2.0, finest, COARSEST)
    is_met = False
    for runs_left in reversed(range(_MOST_RUNS)):
        spent = spent_at(level)
        is_met |= spent <= 1
        if _ENOUGH <= spent <= 1:
            return
        guess = search.next_after(level, -math.log2(min(max(spent, 1e-30), 1e30)))
        if is_met and any(abs(guess - other) < _CLOSE_LEVELS for other in _passing(search)):
            return
        level = min(max(guess, level - _LONGEST_STRIDE), level + _LONGEST_STRIDE)
        level = finest if runs_left == 1 and not is_met else level
        if level in search.points:
            return


def _passing(search: Search) -> list[float]:
    return [level for level, slack in search.points.items() if slack >= 0]
