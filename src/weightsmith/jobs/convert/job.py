"""The steps of a conversion, in order. Each is lazy: no value is read until the output is written."""

from dataclasses import dataclass, field

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DTYPES, DType, name_of
from weightsmith.core.errors import InputError, UsageError, naming
from weightsmith.core.notes import note
from weightsmith.core.patterns import Filter, Patterns, as_patterns
from weightsmith.core.report import LossyReport, reporting
from weightsmith.core.units import format_bytes, plural
from weightsmith.evaluation.usability import unusable
from weightsmith.formats.configs import CONFIG, WEIGHTS, ModelFiles
from weightsmith.formats.model import Model
from weightsmith.formats.table import Format
from weightsmith.jobs.convert import wrappers
from weightsmith.jobs.convert.casts import Casts, cast_target, with_roles_marked
from weightsmith.jobs.convert.folder import files_beside
from weightsmith.jobs.convert.merge import MergeReport
from weightsmith.jobs.convert.renamer import apply_rules
from weightsmith.jobs.convert.rules import load_rules
from weightsmith.sources.adapters import is_adapter, require_plain_model, settings_of
from weightsmith.sources.derived import DerivedModel, is_widened
from weightsmith.sources.pretrained import open_pretrained
from weightsmith.sources.source import Source, note_unused_base, open_source
from weightsmith.steps.destination import SCALE_KEY, Destination
from weightsmith.steps.loader_names import require_no_adapter
from weightsmith.steps.names import model_name
from weightsmith.steps.tensors import checkpoint_of
from weightsmith.storage.locations import Location


@dataclass(frozen=True, kw_only=True)
class ConvertReport(LossyReport):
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
    hurt: dict[str, str] = field(default_factory=dict)  # what happened to each tensor that a cast ruined
    dequantized: list[str] = field(default_factory=list)
    merge: MergeReport | None = None
    source_bytes: int
    output_bytes: int


@reporting
def convert(
    src: Location,
    dst: Location,
    *,
    base: Location | None = None,
    member: str | None = None,
    dequantize: bool = False,
    adapter: Location | None = None,
    any_base: bool = False,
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
    target = None if dtype is None else cast_target(dtype)
    rules = None if rename is None else load_rules(rename)
    source = open_source(src, base, adapter, any_base)
    destination = Destination.of(dst, format, max_shard_size, force, source.inputs(), has_config=True)
    to_run = destination.format.needs_config
    if to_run and not adapter and settings_of(stored := source.model(member, usual=WEIGHTS)):
        if any((dequantize, key, include, exclude, strip, fold_masks, rename, max_shard_size)):
            raise UsageError("An adapter is written whole, as one GGUF file. Only --base and --dtype apply.")
        return _convert_lora(source, stored, base, target, destination, threads)
    pretrained = open_pretrained(
        source, member, to_run=to_run, dequantize=dequantize, dtype=target, keeps_names=True
    )
    model = pretrained.model
    target = DTYPES["float32"] if is_widened(model) else target
    if destination.format.has_shards and not is_adapter(model):
        require_no_adapter(destination.output.path, is_folder=destination.is_folder)
    derived = model if isinstance(model, DerivedModel) else None
    original = model.checkpoint
    note_unused_base(base, source)
    rebuilt = derived.rebuilt.rebuilt if derived and derived.rebuilt else []
    if dequantize and not rebuilt:
        note("--dequantize had no effect: no codes with scales beside them were there to rebuild.")

    with naming(source.label):
        chosen = Filter.of(include, exclude).narrow(wrappers.names_under(key, original))
        # From here on, a tie is one object under several names.
        has_one_float = destination.format.only_float is not None
        marked = with_roles_marked(model) if target or has_one_float else original.distinct()
        tensors = {name: marked[original.aliases.get(name, name)] for name in chosen}
        left_out = [name for name in original if name not in tensors]
        tensors = wrappers.strip_key(tensors, key)
        tensors = wrappers.strip_prefixes(tensors, as_patterns(strip), keep_wrappers)
        # transformers knows neither name of a masked weight, and would draw it at random.
        if destination.is_folder and not keep_wrappers and wrappers.masked_names(tensors):
            fold_masks = fold_masks or ModelFiles.beside(model).has(CONFIG)
        tensors = wrappers.fold_masks(tensors) if fold_masks else tensors
        if rules:
            tensors, dropped = apply_rules(rules, tensors)
            left_out += dropped
        if not tensors:
            raise InputError("no tensor is left to write." if original else "it holds no tensors.")
    if (destination.is_folder and not keep_wrappers) or to_run:
        require_plain_model(tensors, source.label)
    if not fold_masks and (masked := wrappers.masked_names(tensors)):
        note(f"{masked[0]!r} is kept as a value and a pruning mask. --fold-masks multiplies them.")

    checkpoint = checkpoint_of(tensors, original.metadata)
    if to_run:
        from weightsmith.jobs.convert.gguf import FloatFile  # the gguf package is slow to import

        file = FloatFile.of(pretrained, checkpoint, model_name(source), target)
        checkpoint, target, recast = file.checkpoint, file.dtype, file.recast
        left_out += file.conversion.left_out
        written, hurt = file.write(destination, threads), file.hurt()
    else:
        with naming(source.label):
            casts = Casts.of(tensors, target, destination.format)
        checkpoint, target, recast, hurt = casts.applied(checkpoint), casts.dtype, casts.names, casts.hurt
        if dtype and not recast and not derived:  # whose new tensors were rounded to it straight away
            note(f"--dtype had no effect: no tensor was there to cast to {target}.")
        _note_losses(checkpoint, destination.format)
        declared = None if casts.spares_codes else target
        companions = files_beside(source, model, declared) if destination.is_folder else {}
        with naming(source.label):
            written = destination.write(checkpoint, threads, companions, model.path)
        if max_shard_size is not None and len(written.files) == len(companions) + 1:
            note("--max-shard-size had no effect: the tensors went into one file.")
    return ConvertReport(
        source=source.label,
        output=str(written.path),
        source_format=model.format.name,
        format=destination.format.name,
        files=written.files,
        tensor_count=len(checkpoint),
        parameters=sum(tensor.size for tensor in checkpoint.distinct().values()),
        left_out=left_out,
        cast=recast,
        dtype=None if target is None else name_of(target),
        hurt=hurt,
        unusable=unusable(hurt, remedy="Choose a dtype with more range, such as bfloat16."),
        dequantized=rebuilt,
        merge=MergeReport.of_model(derived) if derived else None,
        source_bytes=model.file_bytes,
        output_bytes=written.size,
    )


def _convert_lora(
    source: Source,
    model: Model,
    base: Location | None,
    dtype: DType | None,
    destination: Destination,
    threads: int | None,
) -> ConvertReport:
    from weightsmith.jobs.convert.lora import lora_file

    file = lora_file(source, model, base, dtype)
    written = file.write(destination, threads)
    return ConvertReport(
        source=source.label,
        output=str(written.path),
        source_format=model.format.name,
        format=destination.format.name,
        files=written.files,
        tensor_count=len(file.checkpoint),
        parameters=sum(tensor.size for tensor in file.checkpoint.values()),
        left_out=[],
        cast=file.recast,
        dtype=name_of(file.dtype),
        hurt=(hurt := file.hurt()),
        unusable=unusable(hurt, remedy="Leave out --dtype."),
        source_bytes=model.file_bytes,
        output_bytes=written.size,
    )


def _note_losses(checkpoint: Checkpoint, format: Format) -> None:
    """Note each thing that the format cannot hold."""
    if checkpoint.aliases and not format.has_ties:
        alias, first = next(iter(checkpoint.aliases.items()))
        size = format_bytes(sum(checkpoint[name].nbytes for name in checkpoint.aliases))
        note(
            f"{format} files have no ties, so {plural(len(checkpoint.aliases), 'tied name')} got a copy, "
            f"{size} in all: {alias!r} repeats {first!r}. --exclude leaves a copy out."
        )
    if not format.has_metadata and (keys := checkpoint.metadata.keys() - {"format", SCALE_KEY}):
        note(f"{format} files hold no metadata, so {plural(len(keys), 'field')} of it stayed behind.")
