"""What the targets for language models share: the size that is asked for, the checks, and the report."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from weightsmith.core.errors import CheckError, InputError, UsageError
from weightsmith.core.notes import note
from weightsmith.core.progress import announced
from weightsmith.core.tensor import Tensor, rows_of
from weightsmith.core.units import listed
from weightsmith.evaluation.budget import Budget
from weightsmith.evaluation.outputs import Run
from weightsmith.evaluation.search import by_secant, search_budget
from weightsmith.evaluation.usability import hurt_by_rounding
from weightsmith.formats.model import Model
from weightsmith.jobs.quantize.target import LayersReport, Options
from weightsmith.quant.choices import Choices
from weightsmith.quant.model import QuantizedModel
from weightsmith.shrink.error import Error, array_error
from weightsmith.steps.calibration import CalibrationSource
from weightsmith.steps.held_out import require_held_out

LANGUAGE_OPTIONS = ("precision", "bits", "budget", "text", "blend", "calibration", "no_calibration", "device")
REMEDY = "Use more bits, or leave sensitive tensors in floats with --exclude."
WITHOUT_ENGINE = (
    "Without it, give --calibration from a machine that has it, {}or --no-calibration to round by the "
    "weights alone, and neither --text nor --budget."
)
_FIRST_BITS = 5.0
_LEAST_BLIND_BITS = 2.6


@dataclass(frozen=True, kw_only=True)
class MemoryShares:
    """How the memory of --fit is shared out, in bytes."""

    context: int  # tokens
    weights: int
    cache: int
    buffers: int
    spare: int


@dataclass(frozen=True, kw_only=True)
class LanguageReport(LayersReport):
    """Its layers are the matrices, by the runtime's names and with its types."""

    adapter: str | None  # that was merged into it
    files: list[str]  # that hold the weights
    memory: MemoryShares | None = None
    bits_per_weight: float  # all the tensors' bytes, over all the weights
    refitted: str | None = None  # the text on which layers made up for the errors of those before them
    engine: str | None  # that made the run: llama.cpp on the file, or torch on its weights
    hurt: dict[str, str]  # without a run, what happened to each tensor that was badly hurt


def precision_in(options: Options, default: str) -> str | None:
    """Return the precision as it was typed, unless another option sets the size."""
    precision, bits = options.precision, options.bits
    given = [x for x in ("precision", "bits", "budget", "size", "fit") if getattr(options, x) is not None]
    if len(given) > 1:
        raise UsageError(f"Give one of {listed([f'--{each}' for each in given])}: each sets the size.")
    if bits is not None and not 0 < bits < math.inf:
        raise UsageError(f"--bits must be a positive number such as 4.5, not {bits}.")
    return precision if given else default


def size_tag(options: Options) -> str | None:
    """Name a size that no precision sets, such as 4.5bit, 4.5GB or kl0.02."""
    if options.budget is not None:
        return str(Budget.parse(options.budget)).replace("=", "")
    if options.size is not None or options.fit is not None:
        return "fit" * (options.fit is not None) + "".join(str(options.size or options.fit).split())
    return f"{options.bits:g}bit" if options.bits else None


def check_held_out(data: CalibrationSource, model: Model, threads: int, budget: Budget | None) -> None:
    """Text that was calibrated on makes a report too kind, and a budget meaningless."""
    try:
        require_held_out(data.held_out, data.calibration, model, threads)
    except InputError as error:
        if budget:
            raise
        note(str(error))


def unmeasured(choices: Choices, statistics: Container[str]) -> list[str]:
    """Return the sets that no data reached."""
    return [name for name, x in choices.sets.items() if any(m.source not in statistics for m in x.matrices)]


def smallest_within(
    budget: Budget, attempt: Callable[[float], tuple[QuantizedModel, Run | None]], fewest: float, most: float
) -> tuple[QuantizedModel, Run | None]:
    def measured(log_step: float) -> tuple[QuantizedModel, Run]:
        quantized, run = attempt(-log_step)  # a step more is a bit fewer for each weight, as in an archive
        assert run
        return quantized, run

    explore = partial(by_secant, -_FIRST_BITS, -most, -fewest)
    search = search_budget(budget, explore, measured)
    if not search.is_met:
        raise CheckError(
            f"No quantised model meets {budget}: the nearest spends {search.best.spent:.3g} times that. "
            "Nothing was written. Allow more, or stay with floats, which `convert` writes."
        )
    return search.best.result, search.best.run


def hurt_in(model: QuantizedModel, kept: Mapping[str, Tensor], calibrated: Container[str]) -> dict[str, str]:
    """Say what the weights alone show to be wrong, such as values too small for a float16 scale."""
    errors = defaultdict[str, Error](Error)
    for matrix, read in announced("Checking", model.codes.items(), len(model.codes)):
        codes = read()
        # Error feedback makes large errors on purpose.
        if matrix.source in calibrated and any(band.values().any() for _, band in codes.in_bands()):
            continue
        for rows, band in codes.in_bands():
            values = band.values()[0]
            weights = rows_of(matrix.weights, rows.start, rows.start + len(values))
            errors[matrix.source] += array_error(weights, values, quick=True)
    return hurt_by_rounding(errors) | {
        name: "NaN or infinity, as in the source"
        for name, each in kept.items()
        if not all(np.isfinite(chunk).all() for chunk in each.chunks())
    }


def blindly_rounded(model: QuantizedModel) -> dict[str, str]:
    """Name the tensors in so few bits that llama-quantize, too, will not write them with no data."""
    coarse = (name for name, scheme in model.schemes.items() if scheme.bits < _LEAST_BLIND_BITS)
    return dict.fromkeys(coarse, "two bits with no calibration")
