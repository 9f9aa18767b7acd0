"""The one rule for when a lossy result is unusable: by its outputs, or by tensors that a mean would hide."""

from collections.abc import Container, Mapping, Sequence

from weightsmith.core.roles import is_bias, parts_of
from weightsmith.core.units import format_share, plural, some_of
from weightsmith.evaluation.outputs import NOT_FINITE, OutputDifference
from weightsmith.shrink.error import Error

# Relative errors. Rounding normal weights to 2 bits gives about 0.3, and erasing them gives 1.
_GRAVE = 0.5
_ERASED = 0.9
_OUTSTANDING = 2  # times the whole model's error
_MOST_VANISHED = 0.25
_LEAST_KEPT = 0.2  # of the share that pruning was asked to keep
_NEARLY_DEAD, _NOTICEABLE = 0.7, 0.05  # an output's error over its variation, and over its norm
_LEAST_AGREEMENT = 0.5
_LOWEST_LIMIT = 0.1  # of KL and of relative error, however many bits there are
_MOST_NAMED = 3


def unusable(
    hurt: Mapping[str, str] | None = None,
    outputs: Sequence[OutputDifference] = (),
    bits: float | None = None,
    remedy: str = "",
) -> list[str]:
    """Say why a result is unfit to use, in a sentence for each cause, or give none.

    The more `bits` a weight has, the less error is to be expected, and so the less is allowed. What a budget
    has bounded is the user's to decide, and is not to be asked about. The `remedy` follows the last cause.
    """
    reasons = [
        f"Output {output.name!r} is no longer like the original's: {flaw}."
        for output in outputs
        if (flaw := _flaw(output, bits or 0))
    ]
    if rest := reasons[_MOST_NAMED:]:
        reasons[_MOST_NAMED:] = [f"The same goes for {plural(len(rest), 'other output')}."]
    if hurt:
        named = some_of([f"{name} ({what})" for name, what in hurt.items()], _MOST_NAMED)
        reasons.append(f"Ruined: {plural(len(hurt), 'tensor')}, {named}.")
    if reasons and remedy:
        reasons[-1] += f" {remedy}"
    return reasons


def _flaw(output: OutputDifference, bits: float) -> str | None:
    if output.problem == NOT_FINITE:
        return NOT_FINITE
    most_kl = min(1, max(_LOWEST_LIMIT, 2 ** (4.5 - bits)))
    most_error = min(_GRAVE, max(_LOWEST_LIMIT, 2 ** (7 - bits)))
    error = output.relative_error or 0
    is_dead = error > _NOTICEABLE and (output.centred_error or 0) > _NEARLY_DEAD
    is_far = is_dead or not error <= most_error  # so that NaN is far
    if output.kl is None or output.top1_agreement is None:
        return f"its relative error is {format_share(error)}" if is_far else None
    if not output.kl <= most_kl:
        return f"its KL divergence is {output.kl:.3g}, over the limit of {most_kl:.2g}"
    if is_far and output.top1_agreement < _LEAST_AGREEMENT:
        return f"it has the same top class only {format_share(output.top1_agreement)} of the time"
    return None


def hurt_by_rounding(errors: Mapping[str, Error]) -> dict[str, str]:
    """Say what happened to each, worst first. Not for error feedback, which makes large errors on purpose."""
    overall = sum(errors.values(), Error()).relative_error
    limit = _GRAVE if overall >= _GRAVE else min(_ERASED, max(_GRAVE, _OUTSTANDING * overall))
    hurt = {}
    for name, error in sorted(errors.items(), key=lambda item: -item[1].relative_error):
        # A bias is only added, so a faint one may be erased with no effect.
        if error.relative_error >= limit and not is_bias(parts_of(name.rpartition(":")[2])):
            hurt[name] = f"{format_share(error.relative_error)} error"
        elif not error.is_signed and error.vanished > _MOST_VANISHED * error.count:
            # Variances and scales multiply or divide, so the small ones matter as much as the large.
            hurt[name] = f"{format_share(error.vanished, error.count)} of its values became 0"
    return hurt


def hurt_by_pruning(
    outcomes: Mapping[str, tuple[float, float]], sparsity: float, refitted: Container[str] = ()
) -> dict[str, str]:
    """Say what happened to each tensor that was all but erased, from its share of zeros and relative error.

    Errors are large by design, above all in the tensors that were `refitted`, so zeros mostly decide.
    """
    return {
        name: f"{format_share(zeros)} zeros"
        for name, (zeros, error) in sorted(outcomes.items(), key=lambda item: -item[1][0])
        if (error >= _GRAVE and 1 - zeros < _LEAST_KEPT * (1 - sparsity))
        or (error >= _ERASED and name not in refitted)
    }
