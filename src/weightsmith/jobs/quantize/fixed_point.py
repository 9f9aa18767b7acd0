"""The fixed-point target: the rounded floats, or the int32 values themselves."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from weightsmith.core.blob import CHUNK_BYTES
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DTYPES, name_of
from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.notes import note
from weightsmith.core.parallel import thread_count
from weightsmith.core.progress import announced
from weightsmith.core.report import LossyReport
from weightsmith.core.tensor import map_values
from weightsmith.evaluation.usability import hurt_by_rounding, unusable
from weightsmith.formats.model import Model
from weightsmith.formats.table import FORMATS, SAFETENSORS, Format, format_by_suffix
from weightsmith.jobs.quantize.target import Options, Target
from weightsmith.shrink.error import tensor_error
from weightsmith.shrink.fixed_point import (
    Extent,
    check_extents,
    check_scale,
    extents_of,
    quantize_values,
    to_integers,
)
from weightsmith.sources.pretrained import open_pretrained
from weightsmith.sources.source import Source
from weightsmith.steps.destination import SCALE_KEY, Destination
from weightsmith.steps.losses import Loss, TensorLoss, tensor_losses, total_loss
from weightsmith.steps.names import beside, mirrored
from weightsmith.steps.results import output_in_kind, write_changed
from weightsmith.steps.selection.select import FIXED_POINT, note_overruled, select_tensors

_DTYPES_KEY = "weightsmith.dtypes"


@dataclass(frozen=True, kw_only=True)
class QuantizeReport(LossyReport):
    source: str
    output: str
    format: str
    scale: float
    integers: bool
    source_bytes: int
    output_bytes: int
    error: Loss  # over all the tensors that were rounded
    tensors: list[TensorLoss]
    left: dict[str, str]  # why each other tensor is exact
    hurt: dict[str, str]  # what happened to each tensor that was badly hurt


def _write(options: Options, tag: str) -> QuantizeReport:
    assert options.scale is not None
    scale, threads = check_scale(options.scale), thread_count(options.threads)
    source, member = options.source(), options.member
    # The folder's other files are copied, so an adapter among them is applied when the result is loaded.
    if options.adapter is None:
        model = source.model(member)
    else:
        model = open_pretrained(source, member, dequantize=False, dtype=None, to_run=False).model
    destination = _integer_destination(source, model, options, tag) if options.integers else None
    output = (
        destination.output
        if destination
        else output_in_kind(source, model, options.dst, options.force, tag=tag)
    )
    selection = select_tensors(model, options.names, FIXED_POINT)
    originals = {name: model.checkpoint[name] for name in selection.chosen}
    extents = extents_of({name: model.as_stored(name, tensor) for name, tensor in originals.items()}, threads)
    check_extents(extents, scale, model.label)
    whole_numbers = _as_integers(model, extents, scale) if destination else None
    rounded = {name: map_values(t, lambda x: quantize_values(x, scale)) for name, t in originals.items()}
    total = sum(tensor.size for tensor in originals.values())
    errors = {
        name: tensor_error(tensor, rounded[name], threads if tensor.nbytes > CHUNK_BYTES else 1)
        for name, tensor in announced("Measuring", originals.items(), total, lambda item: item[1].size)
    }
    hurt = hurt_by_rounding(errors)
    note_overruled(selection.overruled)
    if not originals:
        note("No tensor was rounded.")
    if destination and whole_numbers is not None:
        size = destination.write(whole_numbers, threads).size
        if not model.format.is_flat or source.entry is None:
            note("The output holds the tensors alone, under their dotted names.")
    else:
        size = write_changed(source, model, rounded, output)
    return QuantizeReport(
        source=source.label,
        output=output.location,
        format=(destination or model).format.name,
        scale=scale,
        integers=options.integers,
        source_bytes=source.size,
        output_bytes=size,
        error=total_loss(errors),
        tensors=tensor_losses(originals, errors),
        left=selection.left,
        hurt=hurt,
        unusable=unusable(hurt, remedy="Use a larger --scale, or --exclude."),
    )


def _integer_destination(source: Source, model: Model, options: Options, tag: str) -> Destination:
    dst = beside(source, tag, _for_integers(model.format).suffix) if options.dst is None else options.dst
    destination = Destination.of(dst, None, None, options.force, source.inputs())
    if not destination.format.holds_int32:
        suffixes = ", ".join(format.suffix for format in FORMATS if format.holds_int32)
        raise UsageError(f"{dst} cannot hold int32 values. End its name in {suffixes}.")
    return destination


def _as_integers(model: Model, extents: Mapping[str, Extent], scale: float) -> Checkpoint:
    """Return the model with the tensors of `extents` as integers, and the scale in its metadata."""
    checkpoint = model.checkpoint
    if SCALE_KEY in checkpoint.metadata or SCALE_KEY in checkpoint:
        raise InputError(f"{model.label} holds integers at a scale already. Start from the original.")
    for name, extent in extents.items():
        if extent.non_finite:
            raise InputError(
                f"{model.label}: tensor {name!r} holds NaN or infinity, "
                "which no integer stands for. Leave out --integers, or --exclude the tensor."
            )
    tensors = dict(checkpoint)
    dtypes = {}
    for name, tensor in checkpoint.items():
        if checkpoint.aliases.get(name, name) in extents:
            dtypes[name] = name_of(tensor.dtype)
            tensors[name] = map_values(
                tensor, lambda x: to_integers(x, scale).astype(np.int32), DTYPES["int32"]
            )
    record = {SCALE_KEY: repr(scale), _DTYPES_KEY: json.dumps(dtypes)}
    return Checkpoint(tensors, checkpoint.metadata | record, checkpoint.aliases)


def _for_integers(own: Format | None) -> Format:
    return own if own and own.holds_int32 else SAFETENSORS


def _mirrored(name: str, options: Options) -> str:
    if not options.integers:
        return mirrored(name)
    own = format_by_suffix(name)
    return name if name.endswith("/") or _for_integers(own) is own else mirrored(name, SAFETENSORS.suffix)


TARGET = Target(
    name="fixed point",
    hint="--scale 256 gives steps of 1/256",
    options=("scale", "integers", "also"),
    claims=lambda options: options.scale is not None,
    tag=lambda options: "integers" if options.integers else "quantized",
    mirrored=_mirrored,
    write=_write,
)
