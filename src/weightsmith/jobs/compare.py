"""How two checkpoints differ: in their names, their values and their outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from weightsmith.archive.reader import Archive
from weightsmith.core.dtypes import is_float, name_of
from weightsmith.core.errors import InputError, MissingExtraError, UnfamiliarError, UsageError
from weightsmith.core.notes import note
from weightsmith.core.parallel import ordered_map
from weightsmith.core.patterns import Filter, Patterns
from weightsmith.core.progress import announced
from weightsmith.core.report import Report, reporting
from weightsmith.core.tensor import Tensor
from weightsmith.evaluation.budget import Budget, Rule
from weightsmith.evaluation.outputs import Run
from weightsmith.formats.model import Model
from weightsmith.formats.table import GGUF
from weightsmith.shrink.error import Error, tensor_error
from weightsmith.sources.derived import DerivedModel
from weightsmith.sources.inputs import Inputs, Numbers
from weightsmith.sources.pretrained import Pretrained, note_unused_trust, open_pretrained
from weightsmith.sources.source import Source, note_unused_base, open_source
from weightsmith.steps.evaluate import NO_DEVICE_FOR_ONNX, EvaluationData, Runner, evaluator_for, require_data
from weightsmith.steps.losses import Loss
from weightsmith.storage.locations import Location
from weightsmith.text.corpus import Corpus


@dataclass(frozen=True, kw_only=True)
class TensorDifference(Loss):
    name: str
    dtype_a: str
    dtype_b: str
    differing: int


@dataclass(frozen=True, kw_only=True)
class ShapeDifference:
    name: str
    shape_a: list[int]
    shape_b: list[int]


@dataclass(frozen=True, kw_only=True)
class CompareReport(Report):
    a: str
    b: str
    a_bytes: int
    b_bytes: int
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


@reporting
def compare(
    a: Location,
    b: Location,
    *,
    atol: float | None = None,
    inputs: Location | None = None,
    image_size: Numbers | None = None,
    image_mean: Numbers | None = None,
    image_std: Numbers | None = None,
    text: Location | None = None,
    budget: str | Rule | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    include: Patterns | None = None,
    exclude: Patterns | None = None,
    adapter: Location | None = None,
    any_base: bool = False,
    base: Location | None = None,
    member: str | None = None,
    member_b: str | None = None,
    threads: int | None = None,
) -> CompareReport:
    """Compare `b` with the reference `a`, tensor by tensor, and on `inputs` or `text`, output by output.

    With `atol`, it passes if `b` has each tensor of `a`, in the same shape and within that error. When the
    models are run, that is asked of the outputs instead. With a `budget` such as "kl=0.02", the outputs must
    keep to it. `member` applies to each source that is a folder, and `base` to each archive that has one.

    Two GGUF models are run in llama.cpp even with no `text`, on the samples of `a`, unless `atol` or a
    pattern asks about their tensors. Language models run on `device`.

    Quantised releases are read by their true values, and an `adapter` is added to `a`.
    """
    if atol is not None and not atol >= 0:
        raise UsageError(f"--atol must be zero or more, not {atol}.")
    limits = Budget.of(budget)
    if limits and (limits.rule or limits.top1) and inputs is None:
        kind = "A function" if limits.rule else "top1"
        raise UsageError(f"{kind} can be the budget only of ONNX models, with `inputs`.")
    samples = Inputs.of(inputs, image_size, image_mean, image_std, bool(limits and limits.top1))
    data = EvaluationData.of(samples, text, trust_remote_code, threads)
    source_a, source_b = open_source(a, base, adapter, any_base), open_source(b, base)
    pretrained_a = _open(
        source_a, None if source_a.entry and not source_b.entry else member, text is not None
    )
    pretrained_b = _open(source_b, member_b or (None if source_b.entry else member), text is not None)
    model_a, model_b = pretrained_a.model, pretrained_b.model
    first, second = _tensors_of(model_a, model_b)
    note_unused_base(base, source_a, source_b)
    if member is not None and member_b and source_a.entry and not source_b.entry:
        note("--member was not used: A is one file, and --member-b picks from B.")
    note_unused_trust(trust_remote_code, runs_on_text=text is not None)
    own = (
        EvaluationData(Corpus(), Runner(threads=threads))
        if model_a.format is model_b.format is GGUF
        else None
    )
    if limits:
        data = replace(require_data(data or (None if limits.rule else own)), rule=limits.rule)
    run = None
    if data:
        run = _run(pretrained_a, pretrained_b, data, device)
    elif own and atol is None and not include and not exclude:
        try:
            run = _run(pretrained_a, pretrained_b, own, device)
        except (InputError, MissingExtraError) as error:
            note(f"Only their tensors were compared. {error}")
    elif device:
        raise UsageError("--device says where language models run, and none is run here. Add --text FILE.")

    names = Filter.of(include, exclude).narrow(dict.fromkeys([*first, *second]))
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
        note("No name is in both. `convert` with --key, --strip or --rename can align them.")

    checks = [] if limits is None or run is None else [limits.is_met(run)]
    if limits and run:
        limits.note_doubt(run)
    if atol is not None:
        checks.append(run.is_within(atol) if run else not (missing or reshaped) and total.max_abs <= atol)
    return CompareReport(
        a=source_a.label,
        b=source_b.label,
        a_bytes=_stored_bytes(source_a, model_a),
        b_bytes=_stored_bytes(source_b, model_b),
        identical=not (missing or added or reshaped or total.differing),
        missing=missing,
        added=added,
        reshaped=reshaped,
        tensors=[
            TensorDifference(
                name=name,
                dtype_a=_type_of(model_a, name, first[name]),
                dtype_b=_type_of(model_b, name, second[name]),
                differing=error.differing,
                **vars(Loss.of(error)),
            )
            for name, error in errors.items()
        ],
        max_error=total.max_abs,
        relative_error=(floats if floats.count else total).relative_error,
        run=run,
        atol=atol,
        budget=str(limits) if limits else None,
        passed=all(checks) if checks else None,
    )


def _run(a: Pretrained, b: Pretrained, data: EvaluationData, device: str | None) -> Run:
    if device and a.model.format.has_graph:
        raise UsageError(NO_DEVICE_FOR_ONNX)
    run = evaluator_for(a, replace(data, runner=replace(data.runner, device=device)), b).evaluate(b)
    run.note_caveats()
    return run


def _type_of(model: Model, name: str, tensor: Tensor) -> str:
    return (
        model.encodings[name].dtype
        if model.format is GGUF and name in model.encodings
        else name_of(tensor.dtype)
    )


def _stored_bytes(source: Source, model: Model) -> int:
    return source.tree.file.size if isinstance(source.tree, Archive) else model.file_bytes


def _open(source: Source, member: str | None, to_run: bool) -> Pretrained:
    """Open a model. Codes in an unknown layout can be compared as they are stored, but not run."""
    try:
        return open_pretrained(source, member, to_run=to_run, pairs=True)
    except UnfamiliarError as error:
        if to_run:
            raise
        note(f"Its tensors are taken as they are stored. {error}")
        return open_pretrained(source, member, to_run=False, dequantize=False)


def _tensors_of(*models: Model) -> list[Mapping[str, Tensor]]:
    # The scales of activations count only between two models that are both quantised.
    rebuilt = [model.rebuilt for model in models if isinstance(model, DerivedModel) and model.rebuilt]
    if len(rebuilt) < len(models):
        return [model.checkpoint for model in models]
    return [{**model.checkpoint, **each.unused} for model, each in zip(models, rebuilt, strict=True)]


def _errors(
    first: Mapping[str, Tensor], second: Mapping[str, Tensor], names: list[str], threads: int | None
) -> dict[str, Error]:
    found = ordered_map(lambda name: tensor_error(first[name], second[name]), names, threads)
    total = sum(first[name].size for name in names)
    return dict(zip(names, announced("Comparing", found, total, lambda error: error.count), strict=True))
