"""The steps of a conversion, in order. Each is lazy: no value is read until the output is written."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from weightsmith.core.casting import cast
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DTYPES, DType, bits_of, dtype_named, is_float, name_of
from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.patterns import Patterns, as_patterns, narrow
from weightsmith.core.report import Report
from weightsmith.core.units import format_bytes, plural
from weightsmith.jobs.convert import unwrapping
from weightsmith.jobs.convert.companions import companions_of
from weightsmith.jobs.convert.renaming import apply_rules
from weightsmith.jobs.convert.rules import load_rules
from weightsmith.jobs.destination import Destination
from weightsmith.jobs.saving import checkpoint_of
from weightsmith.sources.source import open_source
from weightsmith.storage.locations import Location

# The other float types mean nothing without a tensor of scales, or are themselves scales.
_CAST_TARGETS = [n for n, t in DTYPES.items() if is_float(t) and bits_of(t) >= 8 and n != "float8_e8m0fnu"]


@dataclass(frozen=True, kw_only=True)
class ConvertReport(Report):
    source: str
    output: str
    source_format: str
    format: str
    files: list[str]
    tensor_count: int
    parameters: int  # ties counted once
    left_out: list[str]  # by key, include, exclude or a rule
    cast: list[str]  # by their new names
    dtype: str | None
    source_bytes: int
    output_bytes: int
    seconds: float


def convert(
    src: Location,
    dst: Location,
    *,
    base: Location | None = None,
    member: str | None = None,
    key: str | None = None,
    include: Patterns | None = None,
    exclude: Patterns | None = None,
    strip: Patterns | None = None,
    keep_wrappers: bool = False,
    fold_masks: bool = False,
    rename: Location | None = None,
    dtype: str | None = None,
    format: str | None = None,
    max_shard_size: int | str | None = None,
    force: bool = False,
    threads: int | None = None,
) -> ConvertReport:
    """Write the tensors of `src` to `dst`, in the format that its suffix or `format` names.

    The options from `member` to `dtype` act in the order in which they are listed.
    """
    started = time.perf_counter()
    target = None if dtype is None else _cast_target(dtype)
    rules = None if rename is None else load_rules(rename)
    source = open_source(src, base)
    destination = Destination.of(dst, format, max_shard_size, force, source.inputs())
    model = source.model(member)
    original = model.checkpoint
    notes = list(model.notes)

    with _naming(source.label):
        chosen = narrow(unwrapping.names_under(key, original), include, exclude)
        # From here on, a tie is one object under several names.
        tensors = {name: original[original.aliases.get(name, name)] for name in chosen}
        left_out = [name for name in original if name not in tensors]
        tensors = unwrapping.strip_key(tensors, key)
        tensors = unwrapping.strip_prefixes(tensors, as_patterns(strip), keep_wrappers, notes)
        tensors = unwrapping.fold_masks(tensors, notes) if fold_masks else tensors
        if rules:
            tensors, dropped = apply_rules(rules, tensors)
            left_out += dropped
        if not tensors:
            raise InputError("no tensor is left to write." if original else "it holds no tensors.")
    if not fold_masks and (masked := unwrapping.masked_names(tensors)):
        notes.append(f"{masked[0]!r} is kept as a value and a pruning mask. --fold-masks multiplies them.")

    checkpoint = checkpoint_of(tensors, original.metadata)
    is_cpm = destination.format.name == "cpm"
    target = _cpm_target(target) if is_cpm else target
    recast = [n for n, t in tensors.items() if target is not None and is_float(t.dtype) and t.dtype != target]
    if target is not None and not is_cpm:  # CPM's writer does its own casting
        checkpoint = _with_casts(checkpoint, recast, target)
    notes += _losses(checkpoint, destination.format.name)
    companions = companions_of(source, model, target, notes) if destination.is_folder else {}
    with _naming(source.label):
        written = destination.write(checkpoint, threads, companions)
    return ConvertReport(
        source=source.label,
        output=str(written.path),
        source_format=model.format,
        format=destination.format.name,
        files=written.files,
        tensor_count=len(checkpoint),
        parameters=sum(tensor.size for tensor in checkpoint.distinct().values()),
        left_out=left_out,
        cast=recast,
        dtype=None if target is None else name_of(target),
        source_bytes=model.file_bytes,
        output_bytes=written.size,
        seconds=time.perf_counter() - started,
        notes=notes,
    )


@contextmanager
def _naming(label: str) -> Iterator[None]:
    """Put the source's name on errors from steps that know only tensors."""
    try:
        yield
    except InputError as error:
        if label in str(error):
            raise
        raise InputError(f"{label}: {error}") from None


def _cast_target(dtype: object) -> DType:
    target = dtype_named(dtype.__name__ if isinstance(dtype, type) else str(dtype))
    if name_of(target) not in _CAST_TARGETS:
        raise UsageError(
            f"--dtype takes one of {', '.join(_CAST_TARGETS)}, not {name_of(target)}. "
            "For fewer bits or for integers, use pack --bits or quantize."
        )
    return target


def _cpm_target(target: DType | None) -> DType:
    if target is not None and target != DTYPES["float16"]:
        raise UsageError(f"A CPM file holds its floats as float16, not {name_of(target)}. Leave out --dtype.")
    return DTYPES["float16"]


def _with_casts(checkpoint: Checkpoint, names: list[str], dtype: DType) -> Checkpoint:
    casts = {name: cast(name, checkpoint[name], dtype) for name in names}
    return Checkpoint({**checkpoint, **casts}, checkpoint.metadata, checkpoint.aliases)


def _losses(checkpoint: Checkpoint, format: str) -> Iterator[str]:
    """A note for each thing that the format cannot hold."""
    if checkpoint.aliases and format != "pytorch":
        alias, first = next(iter(checkpoint.aliases.items()))
        size = format_bytes(sum(checkpoint[name].nbytes for name in checkpoint.aliases))
        yield (
            f"{format} files have no ties, so {plural(len(checkpoint.aliases), 'tied name')} got a copy, "
            f"{size} in all: {alias!r} repeats {first!r}. --exclude leaves a copy out."
        )
    if format != "safetensors" and (keys := checkpoint.metadata.keys() - {"format"}):
        yield f"{format} files hold no metadata, so {plural(len(keys), 'field')} of it stayed behind."
