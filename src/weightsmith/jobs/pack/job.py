"""The pack job."""

import math
from collections import Counter
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from weightsmith.archive.writer import Packed
from weightsmith.core.errors import InputError, OutputError, UsageError, WeightsmithError
from weightsmith.core.notes import note
from weightsmith.core.parallel import thread_count
from weightsmith.core.patterns import Filter, Patterns
from weightsmith.core.report import reporting
from weightsmith.core.units import format_bytes, some_of
from weightsmith.evaluation.usability import unusable
from weightsmith.jobs.pack.budget import pack_to_budget
from weightsmith.jobs.pack.calibration import Calibration
from weightsmith.jobs.pack.optimizer import AdamState
from weightsmith.jobs.pack.packer import Attempt, Packer
from weightsmith.jobs.pack.report import (
    BaseUse,
    BudgetSearch,
    LossyPacking,
    PackedFile,
    PackedTensor,
    PackReport,
)
from weightsmith.jobs.pack.rounding import data_free_rounding
from weightsmith.jobs.pack.size import pack_to_size
from weightsmith.jobs.pack.targets import PackTarget, Quality, Scale, target_of
from weightsmith.jobs.pack.weights import Weights, find_weights
from weightsmith.shrink.fixed_point import check_extents, extents_of
from weightsmith.sources.chains import MAX_DEPTH, identify, open_archive
from weightsmith.sources.companions import Companions, companions_in_kind, note_hidden
from weightsmith.sources.discovery import is_hidden
from weightsmith.sources.inputs import Inputs, Numbers
from weightsmith.sources.pretrained import note_unused_trust
from weightsmith.sources.source import Source, open_source
from weightsmith.steps.evaluate import EvaluationData
from weightsmith.steps.held_out import require_held_out
from weightsmith.steps.lineage import Lineage, base_in_store
from weightsmith.steps.selection.select import FIXED_POINT, SHRINK, note_overruled
from weightsmith.storage.locations import (
    Location,
    Place,
    destination_of,
    ends_in_slash,
    label_of,
    location_of,
    place_of,
)
from weightsmith.storage.outputs import Output
from weightsmith.storage.rules import ARCHIVE_SUFFIX

_CODERS = ("rans", "exp-golomb")
_LARGE_COMPANION = 16_000_000  # bytes; tokenizers are smaller


@reporting
def pack(
    src: Location,
    dst: Location | None = None,
    *,
    base: Location | None = None,
    auto_base: bool = False,
    bits: float | None = None,
    optimizer_bits: float | None = None,
    scale: float | None = None,
    budget: str | None = None,
    coder: Literal["rans", "exp-golomb"] = "rans",
    calibration: Location | None = None,
    inputs: Location | None = None,
    image_size: Numbers | None = None,
    image_mean: Numbers | None = None,
    image_std: Numbers | None = None,
    text: Location | None = None,
    trust_remote_code: bool = False,
    member: str | None = None,
    include: Patterns | None = None,
    exclude: Patterns | None = None,
    also: Patterns | None = None,
    without: Collection[str] | None = None,
    force: bool = False,
    threads: int | None = None,
) -> PackReport:
    """Pack a file, a model or a folder into one archive, by default its name with `.wsz` added.

    That is lossless, unless `bits` gives the size for each value or `scale` the fixed-point scale. With
    `calibration`, the statistics that `calibrate` wrote, rounding to `bits` does far less damage. With
    `base`, tensors are coded against those of an earlier model, which unpacking then needs.
    `auto_base` picks one by content, among the archives of the folder or store that is written to.
    `without` names the checkpoints that a batch packs apart from the rest of a training run's folder.
    `optimizer_bits` rounds the moments of Adam, with or without the weights.

    A `budget` such as "kl=0.02" finds the smallest archive whose outputs keep to it, on `inputs` or `text`
    that calibration has not seen. If there is none, the nearest is written, and `passed` is false.
    """
    threads = thread_count(threads)
    names = Filter.of(include, exclude, also)
    samples = Inputs.of(inputs, image_size, image_mean, image_std)
    evaluation = EvaluationData.of(samples, text, trust_remote_code, threads)
    target = target_of(bits, scale, budget, calibration, evaluation)
    _check_options(target, coder, narrows=bool(member or names.patterns))
    if optimizer_bits is not None and not 0 < optimizer_bits < math.inf:
        raise UsageError(f"--optimizer-bits must be a positive number such as 4.5, not {optimizer_bits}.")
    if auto_base and base is not None:
        raise UsageError("Give --base or --auto-base, not both.")
    source = open_source(src).without(without)
    if not source.paths():
        raise InputError(f"{source.label} is an empty folder.")
    base = base_in_store(source, _destination(source, dst), threads) if auto_base else base
    lineage = None if base is None else Lineage.of(base, source)
    read = source.inputs() + (lineage.source.inputs() + lineage.places() if lineage else ())
    read += tuple(place_of(each) for each in (calibration, inputs, text) if each)
    output = Output(_destination(source, dst), force, read, is_archive=True, dst=dst)
    if force and without is None:
        _require_no_weights_lost(source, output)
    usable_base = lineage.base_for(output.location) if lineage and not lineage.is_too_deep else None
    packer = Packer(
        source, output, usable_base, coder == "exp-golomb", threads, is_run_top=without is not None
    )

    with lineage.held() if lineage else nullcontext():
        weights = _weights_for(source, target, member, names) if target else None
        whole = packer
        if weights or optimizer_bits is not None:
            companions = _companions(source, weights)
            packer = replace(packer, companions=companions)
            weights = weights and weights.without(companions.left)
        moments = None
        if optimizer_bits is not None:
            moments = AdamState.of(packer, optimizer_bits, weights.chosen if weights else ())
            packer = replace(packer, moments=changes) if (changes := moments.changes()) or weights else whole
        if target and weights:
            result = _pack_lossy(packer, weights, target, base)
        else:
            result = _Result(packer.write({}, {}))

    packed, search = result.attempt.packed, result.search
    files = _files(source, packed)
    if weights:
        note_overruled({weights.label(key): role for key, role in weights.overruled.items()})
    _note_files(packer, files)
    if lineage and lineage.is_too_deep:
        note(f"The chain of bases has reached its depth of {MAX_DEPTH}, so this was coded without a base.")
    elif lineage and not packed.index.base:
        note(f"No tensor has the name and shape of one in {lineage.source.label}, so no base was used.")
    if weights and not result.attempt.errors:
        cause = "it fits that size without loss" if weights.chosen else "there is no weight to round"
        note(f"{'No weight' if packer.moments else 'Nothing'} was rounded: {cause}.")
    if moments and not packer.moments:
        note("This has no moments of Adam or its kin, so --optimizer-bits had no effect on it.")
    note_unused_trust(trust_remote_code, runs_on_text=text is not None)
    rounding = weights.report(result.attempt, packer.moments, result.hurt) if weights else None
    return PackReport(
        source=source.label,
        output=output.location,
        lossy=packed.index.lossy,
        source_bytes=packer.size,
        output_bytes=packed.size,
        files=files,
        tensors=[
            PackedTensor(
                file=f.path, name=t.name, source_bytes=t.size, stored_bytes=packed.stored[f.path, t.name]
            )
            for f in packed.index.files
            for t in f.tensors
            if t.name or t.size < f.size  # or it is a whole file that the base has too
        ],
        repeats=packed.repeats,
        base=_base_use(lineage, packed),
        rounding=rounding,
        optimizer=moments.report(packed) if moments else None,
        calibration=None if calibration is None else label_of(calibration),
        uncalibrated=result.uncalibrated,
        budget=str(target.budget) if isinstance(target, Quality) else None,
        search=search,
        unusable=_unusable(rounding, target, search),
        passed=search.spent <= 1 if search else None,
    )


@dataclass(frozen=True)
class _Result:
    attempt: Attempt
    uncalibrated: dict[str, str] = field(default_factory=dict)
    search: BudgetSearch | None = None
    hurt: dict[str, str] = field(default_factory=dict)  # by the statistics


def _weights_for(source: Source, target: PackTarget, member: str | None, names: Filter) -> Weights:
    if isinstance(target, Quality):  # the loss in any other checkpoint would go unmeasured
        member = target.evaluation.model_of(source, member).path
    return find_weights(source, member, names, FIXED_POINT if isinstance(target, Scale) else SHRINK)


def _companions(source: Source, weights: Weights | None) -> Companions:
    if source.entry:
        return Companions([], {})
    changed = weights.rounded_models if weights else [m for m in source.usable_models() if m.checkpoint]
    return companions_in_kind(source.tree, source.paths(), changed, source.models, has_card=True)


def _pack_lossy(packer: Packer, weights: Weights, target: PackTarget, base: Location | None) -> _Result:
    source, threads = packer.source, packer.threads
    if isinstance(target, Scale):
        labelled = {weights.label(key): tensor for key, tensor in weights.chosen.items()}
        check_extents(extents_of(labelled, threads), target.scale, source.label)
        changes = {key: target.rounded(tensor) for key, tensor in weights.chosen.items()}
        return _Result(packer.write(changes, weights.chosen))
    if isinstance(target, Quality):
        for model in weights.models.values():
            require_held_out(target.evaluation.data, target.calibration, model, threads)
    calibration = None if target.calibration is None else Calibration(target.calibration, weights, threads)
    planned = calibration.rounding if calibration else partial(data_free_rounding, weights, threads)
    if isinstance(target, Quality):
        attempt, search = pack_to_budget(packer, weights, planned, target.budget, target.evaluation, base)
        if search.spent > 1:
            note("No rounding met the budget, so this is the nearest. Without --budget, packing is lossless.")
        elif calibration is None:
            note("With --calibration, from `calibrate`, the same budget takes fewer bits.")
    else:
        attempt, search = pack_to_size(packer, weights, target.bits, planned), None
    if calibration is None:
        return _Result(attempt, search=search)
    return _Result(attempt, calibration.uncalibrated, search, {} if search else calibration.hurt(attempt))


def _unusable(
    rounding: LossyPacking | None, target: PackTarget | None, search: BudgetSearch | None
) -> list[str]:
    if isinstance(target, Quality) and search:
        return unusable(outputs=target.budget.unbounded(search.run), remedy="Bound it in the --budget.")
    finer = "a larger --scale" if isinstance(target, Scale) else "more --bits"
    return unusable(
        rounding.hurt if rounding else None,
        remedy=f"Use {finer} or --exclude, or bound the loss with --budget.",
    )


def _destination(source: Source, dst: Location | None) -> Place:
    name = source.name + ARCHIVE_SUFFIX
    if dst is None:
        return source.beside(name)
    return place_of(dst) / name if ends_in_slash(dst) else destination_of(dst)


def _require_no_weights_lost(source: Source, output: Output) -> None:
    """Refuse to replace an archive that may be all that is left of deleted checkpoints."""
    try:
        old = open_archive(location_of(output.path)).index
    except WeightsmithError:
        return
    lost = [
        file.path
        for file in old.files
        if any(t.name for t in file.tensors) and not source.tree.has(file.path)
    ]
    kept = (file for file in old.files if file.tensors and source.tree.has(file.path))
    is_same = (identify(file.path, source.tree.blob(file.path)).hash == file.hash for file in kept)
    if lost and old.entry is None and (old.name == source.name or any(is_same)):
        raise OutputError(
            f"{output.location} holds {some_of(lost, 3)}, which {source.label} no longer has, so it stays. "
            "Choose another output, or to let that go, `remove` the archive first."
        )


def _check_options(target: PackTarget | None, coder: str, narrows: bool) -> None:
    if coder not in _CODERS:
        raise UsageError(f"The coder must be {' or '.join(_CODERS)}, not {coder!r}.")
    if target is None:
        if coder != "rans":
            raise UsageError("Exp-Golomb codes integers, so it needs --scale, --bits or --budget.")
        if narrows:
            raise UsageError(
                "--member, --include, --exclude and --also say what to round, so they need --bits, --scale "
                "or --budget. To leave tensors out, use convert."
            )


def _files(source: Source, packed: Packed) -> list[PackedFile]:
    formats = {path: model.format.name for model in source.models for path in model.storages}
    stored: Counter[str] = Counter()
    for (path, _), size in packed.stored.items():
        stored[path] += size
    return [
        PackedFile(
            path=file.path,
            format=formats.get(file.path),
            source_bytes=file.size,
            stored_bytes=stored[file.path],
        )
        for file in packed.index.files
    ]


def _note_files(packer: Packer, files: list[PackedFile]) -> None:
    source = packer.source
    if packer.companions:
        packer.companions.note_left()
    else:  # a distributed checkpoint's `.metadata` is part of the model
        own = {path for model in source.own_models for path in model.storages}
        note_hidden([path for path in source.paths() if not (path in own and is_hidden(path))])
    for file in files:
        if file.format is None and (size := file.source_bytes) >= _LARGE_COMPANION:
            note(f"{file.path} ({format_bytes(size)}) is not a weight file, and went through zstd.")
    if source.hub_folder:
        source.hub_folder.note_gaps()
    source.note_oddities()


def _base_use(lineage: Lineage | None, packed: Packed) -> BaseUse | None:
    if lineage is None or packed.index.base is None:
        return None
    tensors = [tensor for file in packed.index.files for tensor in file.tensors if tensor.name]
    matched = sum(tensor.base is not None for tensor in tensors)
    return BaseUse(
        location=lineage.source.label,
        depth=len(lineage.chain),
        matched=matched,
        unmatched=len(tensors) - matched,
    )
