"""How two checkpoints differ: in their names, their values and, for ONNX models, their outputs."""

from dataclasses import dataclass

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import name_of
from weightsmith.core.errors import UsageError
from weightsmith.core.extras import require_extra
from weightsmith.core.parallel import ordered_map
from weightsmith.core.patterns import Patterns, narrow
from weightsmith.core.progress import progress
from weightsmith.core.report import Report
from weightsmith.formats.model import Model
from weightsmith.shrink.error import Error, tensor_error
from weightsmith.sources.source import open_source
from weightsmith.storage.locations import Location


@dataclass(frozen=True, kw_only=True)
class TensorDifference:
    name: str
    dtype_a: str
    dtype_b: str
    values: int
    differing: int
    max_abs_error: float
    rms_error: float
    relative_error: float  # the RMS error over the RMS of A


@dataclass(frozen=True, kw_only=True)
class ShapeDifference:
    name: str
    shape_a: list[int]
    shape_b: list[int]


@dataclass(frozen=True, kw_only=True)
class OutputDifference:
    """If an output cannot be compared, `problem` says why and it has no figures."""

    name: str
    max_abs_error: float | None
    relative_error: float | None
    kl: float | None
    top1_agreement: float | None
    problem: str | None


@dataclass(frozen=True, kw_only=True)
class Run:
    """Both models on the same inputs."""

    samples: int
    outputs: list[OutputDifference]
    missing: list[str]  # outputs of A that pair with none of B
    seconds_a: float
    seconds_b: float


@dataclass(frozen=True, kw_only=True)
class CompareReport(Report):
    a: str
    b: str
    identical: bool  # in names, shapes and values; dtypes may differ
    missing: list[str]  # in A and not in B
    added: list[str]
    reshaped: list[ShapeDifference]
    tensors: list[TensorDifference]
    max_abs_error: float
    relative_error: float
    run: Run | None
    atol: float | None
    passed: bool | None  # None without `atol`


def compare(
    a: Location,
    b: Location,
    *,
    atol: float | None = None,
    inputs: Location | None = None,
    include: Patterns | None = None,
    exclude: Patterns | None = None,
    member: str | None = None,
    member_b: str | None = None,
    threads: int | None = None,
) -> CompareReport:
    """Compare `b` with the reference `a`, tensor by tensor, and with `inputs`, output by output.

    With `atol`, it passes if `b` has each tensor of `a`, in the same shape and within that error. With
    `inputs` too, that is asked of the outputs instead. `member` applies to each source that is a folder.
    """
    if atol is not None and not atol >= 0:
        raise UsageError(f"--atol must be zero or more, not {atol}.")
    source_a, source_b = open_source(a), open_source(b)
    model_a = source_a.model(None if source_a.entry and not source_b.entry else member)
    model_b = source_b.model(member_b or (None if source_b.entry else member))
    first, second = model_a.checkpoint, model_b.checkpoint
    notes = list(dict.fromkeys(model_a.notes + model_b.notes))
    run = None if inputs is None else _run(model_a, model_b, inputs, threads, notes)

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
    if missing and added and not shapes and run is None:
        notes.append("No name is in both. `convert` with --key, --strip or --rename can align them.")

    if atol is None:
        passed = None
    elif run is None:
        passed = not (missing or reshaped) and total.max_abs <= atol
    else:
        drifts = [output.max_abs_error for output in run.outputs]
        passed = not run.missing and all(drift is not None and drift <= atol for drift in drifts)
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
                max_abs_error=error.max_abs,
                rms_error=error.rms,
                relative_error=error.relative_rms,
            )
            for name, error in errors.items()
        ],
        max_abs_error=total.max_abs,
        relative_error=total.relative_rms,
        run=run,
        atol=atol,
        passed=passed,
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


def _run(first: Model, second: Model, inputs: Location, threads: int | None, notes: list[str]) -> Run:
    require_extra("onnx", "Comparing outputs")
    from weightsmith.onnx.drift import measure_drift
    from weightsmith.onnx.running import Session

    session_a, session_b = Session(first, threads=threads), Session(second, threads=threads)
    drift = measure_drift(session_a, session_b, inputs)
    notes += drift.notes
    paired = {output.name for output in drift.outputs}
    return Run(
        samples=drift.samples,
        outputs=[OutputDifference(**vars(output)) for output in drift.outputs],
        missing=[name for name in session_a.output_names if name not in paired],
        seconds_a=drift.first_seconds,
        seconds_b=drift.second_seconds,
    )
