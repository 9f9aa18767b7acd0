"""The pack job."""

import math
import os
import time
from collections import Counter
from collections.abc import Iterable
from typing import Literal

from weightsmith.archive.container import SUFFIX
from weightsmith.archive.writer import Cargo, Packed, write_archive
from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.parallel import thread_count
from weightsmith.core.patterns import Patterns
from weightsmith.core.units import format_bytes, plural
from weightsmith.formats.pieces import Piece
from weightsmith.jobs.judging import Trial
from weightsmith.jobs.pack.base import Lineage
from weightsmith.jobs.pack.budget import budget_notes, checkpoint_to_run, pack_to_budget
from weightsmith.jobs.pack.calibrated import Calibration
from weightsmith.jobs.pack.packer import Packer
from weightsmith.jobs.pack.report import BaseUse, PackedFile, PackedTensor, PackReport
from weightsmith.jobs.pack.scaling import pack_at_scale
from weightsmith.jobs.pack.sizing import choose_weights, data_free, pack_to_size
from weightsmith.jobs.pack.weights import find_weights
from weightsmith.jobs.quantize import choose_tensors
from weightsmith.shrink.budget import Budget
from weightsmith.shrink.fixed_point import check_scale
from weightsmith.sources.chains import MAX_DEPTH
from weightsmith.sources.source import Source, open_source
from weightsmith.storage.hub import HubTree
from weightsmith.storage.locations import Location, Place, label_of, place_of
from weightsmith.storage.outputs import Output, output_at

_CODERS = ("rans", "exp-golomb")
_LARGE_COMPANION = 16_000_000  # bytes; tokenizers are smaller


def pack(
    src: Location,
    dst: Location | None = None,
    *,
    base: Location | None = None,
    bits: float | None = None,
    scale: float | None = None,
    budget: str | None = None,
    coder: Literal["rans", "exp-golomb"] = "rans",
    calibration: Location | None = None,
    inputs: Location | None = None,
    text: Location | None = None,
    trust_remote_code: bool = False,
    member: str | None = None,
    include: Patterns | None = None,
    exclude: Patterns | None = None,
    also: Patterns | None = None,
    force: bool = False,
    threads: int | None = None,
) -> PackReport:
    """Pack a file, a model or a folder into one archive, by default its name with `.wsz` added.

    That is lossless, unless `bits` gives the size for each value or `scale` the fixed-point scale. With
    `calibration`, the statistics that `calibrate` wrote, rounding to `bits` does far less damage. With
    `base`, tensors are coded against those of an earlier model, which unpacking then needs.

    A `budget` such as "kl=0.02" finds the smallest archive whose outputs keep to it, on `inputs` or `text`
    that calibration has not seen. If there is none, the nearest is written, and `passed` is false.
    """
    start = time.perf_counter()
    threads = thread_count(threads)
    _check_options(bits, scale, budget, coder, narrows=bool(member or include or exclude or also))
    if calibration is not None and bits is None and budget is None:
        raise UsageError("--calibration guides the choice of steps, so it needs --bits or --budget.")
    limits = None if budget is None else Budget.parse(budget)
    trial = Trial.of(inputs, text, trust_remote_code, threads, needed=limits is not None)
    if trial and not limits:
        raise UsageError("--inputs and --text measure a --budget. To round by them, run `calibrate` first.")
    source = open_source(src)
    if not source.paths():
        raise InputError(f"{source.label} is an empty folder.")
    lineage = None if base is None else Lineage.of(base, source)
    read = source.inputs() + (lineage.source.inputs() + lineage.places() if lineage else ())
    read += tuple(place_of(each) for each in (calibration, inputs, text) if each)
    output = output_at(_destination(source, dst), force, read, durable=True)
    usable_base = lineage.base_for(output.location) if lineage and not lineage.is_too_deep else None
    packer = Packer(source, output, usable_base, coder == "exp-golomb", threads)

    weights = calibrated = search = None
    if scale is not None:
        weights = find_weights(source, choose_tensors, member, include, exclude, also)
        attempt = pack_at_scale(packer, weights, check_scale(scale))
    elif bits is not None or trial:
        member = checkpoint_to_run(source, member, trial) if trial else member
        weights = found = find_weights(source, choose_weights, member, include, exclude, also)
        calibrated = None if calibration is None else Calibration(calibration, weights, threads)
        rounding = calibrated.rounding if calibrated else lambda: data_free(found, threads)
        if limits and trial:
            attempt, search = pack_to_budget(packer, weights, rounding, limits, trial, base)
        elif bits is not None:
            attempt = pack_to_size(packer, weights, bits, rounding)
    else:
        attempt = packer.write({}, {})

    packed = attempt.packed
    files = _files(source, packed)
    notes = _source_notes(source, files) + _base_notes(lineage, packed)
    if weights and not attempt.errors:
        cause = "it fits that size without loss" if weights.chosen else "there is no weight to round"
        notes.append(f"Nothing was rounded: {cause}.")
    if search:
        notes += budget_notes(search, is_calibrated=calibrated is not None)
    return PackReport(
        source=source.label,
        output=output.location,
        lossy=packed.index.lossy,
        source_bytes=source.size,
        output_bytes=packed.size,
        files=files,
        tensors=[
            PackedTensor(
                file=f.path, name=t.name, source_bytes=t.size, stored_bytes=packed.stored[f.path, t.name]
            )
            for f in packed.index.files
            for t in f.tensors
        ],
        repeats=packed.repeats,
        base=_base_use(lineage, packed),
        rounding=weights.report(attempt) if weights else None,
        calibration=None if calibration is None else label_of(calibration),
        uncalibrated=calibrated.uncalibrated() if calibrated else {},
        budget=str(limits) if limits else None,
        search=search,
        passed=search.spent <= 1 if search else None,
        seconds=time.perf_counter() - start,
        notes=notes,
    )


def pack_pieces(name: str, pieces: Iterable[Piece], output: Output, threads: int | None = None) -> int:
    """Write an archive of one new file, and return its size."""
    cargo = Cargo(name=name, entry=name, files=[(name, (("", piece) for piece in pieces))])
    with output.file() as stream:
        return write_archive(cargo, stream.write, threads, lambda done: None).size


def _destination(source: Source, dst: Location | None) -> Place:
    name = source.name + SUFFIX
    if dst is None:
        return source.beside(name)
    return place_of(dst) / name if os.fspath(dst).endswith(("/", os.sep)) else place_of(dst)


def _check_options(
    bits: float | None, scale: float | None, budget: str | None, coder: str, narrows: bool
) -> None:
    if bits is not None and scale is not None:
        raise UsageError("Give --bits or --scale, not both: each sets the steps.")
    if budget is not None and (bits is not None or scale is not None):
        raise UsageError("--budget finds the steps itself, so it takes neither --bits nor --scale.")
    if bits is not None and not 0 < bits < math.inf:
        raise UsageError(f"--bits must be a positive number such as 4.5, not {bits}.")
    if scale is not None:
        check_scale(scale)
    if coder not in _CODERS:
        raise UsageError(f"The coder must be {' or '.join(_CODERS)}, not {coder!r}.")
    if bits is None and scale is None and budget is None:
        if coder != "rans":
            raise UsageError("Exp-Golomb codes integers, so it needs --scale, --bits or --budget.")
        if narrows:
            raise UsageError(
                "--member, --include, --exclude and --also say what to round, so they need --bits, --scale "
                "or --budget. To leave tensors out, use convert."
            )


def _files(source: Source, packed: Packed) -> list[PackedFile]:
    formats = {path: model.format for model in source.models for path in model.storages}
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


def _source_notes(source: Source, files: list[PackedFile]) -> list[str]:
    notes = [
        f"{file.path} ({format_bytes(file.source_bytes)}) is not a weight file, and went through zstd."
        for file in files
        if file.format is None and file.source_bytes >= _LARGE_COMPANION
    ]
    if isinstance(source.tree, HubTree) and source.entry is None and (copies := source.tree.copies()):
        notes.append(
            f"{plural(len(copies), 'file')} with the same model in other formats, such as {copies[0]}, "
            "were left out. To pack one, name it in the address."
        )
    return notes


def _base_use(lineage: Lineage | None, packed: Packed) -> BaseUse | None:
    if lineage is None or packed.index.base is None:
        return None
    tensors = [tensor for file in packed.index.files for tensor in file.tensors]
    matched = sum(tensor.base is not None for tensor in tensors)
    return BaseUse(
        location=lineage.source.label,
        depth=len(lineage.chain),
        matched=matched,
        unmatched=len(tensors) - matched,
    )


def _base_notes(lineage: Lineage | None, packed: Packed) -> list[str]:
    if lineage is None or packed.index.base:
        return []
    if lineage.is_too_deep:
        return [f"The chain of bases has reached its depth of {MAX_DEPTH}, so this was coded without a base."]
    return [f"No tensor has the name, dtype and shape of one in {lineage.source.label}, so no base was used."]
