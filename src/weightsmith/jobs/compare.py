"""How two checkpoints differ: in their names, their values and their outputs."""

from dataclasses import dataclass

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import is_float, name_of
from weightsmith.core.errors import UsageError
from weightsmith.core.parallel import ordered_map
from weightsmith.core.patterns import Patterns, narrow
from weightsmith.core.progress import progress
from weightsmith.core.report import Report
from weightsmith.jobs.judging import Contender, Run, Trial, judge_for
from weightsmith.shrink.budget import Budget
from weightsmith.shrink.error import Error, tensor_error
from weightsmith.sources.pretrained import weights_of
from weightsmith.sources.source import Source, open_source
from weightsmith.storage.locations import Location


@dataclass(frozen=True, kw_only=True)
class TensorDifference:
    name: str
    dtype_a: str
    dtype_b: str
    values: int
    differing: int
    max_error: float
    rms_error: float
    relative_error: float  # the RMS error over the RMS of A


@dataclass(frozen=True, kw_only=True)
class ShapeDifference:
    name: str
    shape_a: list[int]
    shape_b: list[int]


@dataclass(frozen=True, kw_only=True)
class CompareReport(Report):
    a: str
    b: str
    identical: bool  # in names, shapes and values; dtypes may differ
    missing: list[str]  # in A and not in B
    added: list[str]
    reshaped: list[ShapeDifference]
    tensors: list[TensorDifference]
    max_error: float
    relative_error: float  # over the floating-point tensors that differ, if there are any
    run: Run | None
    atol: float | None
    budget: str | None
    passed: bool | None  # None without `atol` or `budget`


def compare(
    a: Location,
    b: Location,
    *,
    atol: float | None = None,
    inputs: Location | None = None,
    text: Location | None = None,
    budget: str | None = None,
    trust_remote_code: bool = False,
    include: Patterns | None = None,
    exclude: Patterns | None = None,
    base: Location | None = None,
    member: str | None = None,
    member_b: str | None = None,
    threads: int | None = None,
) -> CompareReport:
    """Compare `b` with the reference `a`, tensor by tensor, and on `inputs` or `text`, output by output.

    With `atol`, it passes if `b` has each tensor of `a`, in the same shape and within that error. When the
    models are run, that is asked of the outputs instead. With a `budget` such as "kl=0.02", the outputs must
    keep to it. `member` applies to each source that is a folder, and `base` to each archive that has one.
    """
    if atol is not None and not atol >= 0:
        raise UsageError(f"--atol must be zero or more, not {atol}.")
    limits = None if budget is None else Budget.parse(budget)
    trial = Trial.of(inputs, text, trust_remote_code, threads, needed=limits is not None)
    source_a, source_b = open_source(a, base), open_source(b, base)
    choose = Source.model if text is None else weights_of
    model_a = choose(source_a, None if source_a.entry and not source_b.entry else member)
    model_b = choose(source_b, member_b or (None if source_b.entry else member))
    first, second = model_a.checkpoint, model_b.checkpoint
    notes = list(dict.fromkeys(model_a.notes + model_b.notes))
    run = None
    if trial:
        contender = Contender(source_b, model_b)
        with judge_for(Contender(source_a, model_a), trial, contender) as judge:
            run, remarks = judge(contender)
        notes += remarks

    names = narrow(dict.fromkeys([*first, *second]), include, exclude)
    missing = [name for name in names if name not in second]
    added = [name for name in names if name not in first]
    shapes = {n: (first[n].shape, second[n].shape) for n in names if n in first and n in second}
    reshaped = [
        ShapeDifference(name=name, shape_a=list(shape_a), shape_b=list(shape_b))
        for name, (shape_a, shape_b) in shapes.items()
        if shape_a != shape_b
    ]
    errors = _errors(first, second, [name for name, (x, y) in shapes.items() if x == y], threads)
    total = sum(errors.values(), Error())
    # Integers such as token positions, and exact statistics, would swamp the weights' own size.
    floats = sum((e for name, e in errors.items() if e.differing and is_float(first[name].dtype)), Error())
    if missing and added and not shapes and run is None:
        notes.append("No name is in both. `convert` with --key, --strip or --rename can align them.")

    checks = [] if limits is None or run is None else [run.spent(limits) <= 1]
    if atol is not None:
        checks.append(run.is_within(atol) if run else not (missing or reshaped) and total.max_abs <= atol)
    return CompareReport(
        a=source_a.label,
        b=source_b.label,
        identical=not (missing or added or reshaped or total.differing),
        missing=missing,
        added=added,
        reshaped=reshaped,
        tensors=[
            TensorDifference(
                name=name,
                dtype_a=name_of(first[name].dtype),
                dtype_b=name_of(second[name].dtype),
                values=error.count,
                differing=error.differing,
                max_error=error.max_abs,
                rms_error=error.rms,
                relative_error=error.relative_error,
            )
            for name, error in errors.items()
        ],
        max_error=total.max_abs,
        relative_error=(floats if floats.count else total).relative_error,
        run=run,
        atol=atol,
        budget=str(limits) if limits else None,
        passed=all(checks) if checks else None,
        notes=notes,
    )


def _errors(first: Checkpoint, second: Checkpoint, names: list[str], threads: int | None) -> dict[str, Error]:
    errors = {}
    with progress("Comparing", sum(first[name].size for name in names)) as advance:
        found = ordered_map(lambda name: tensor_error(first[name], second[name]), names, threads)
        for name, error in zip(names, found, strict=True):
            errors[name] = error
            advance(error.count)
    return errors
