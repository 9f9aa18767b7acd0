"""The quantize job: its options, and rounding at a fixed-point scale."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from weightsmith.core.errors import UsageError
from weightsmith.core.parallel import thread_count
from weightsmith.core.patterns import Patterns
from weightsmith.core.progress import progress
from weightsmith.core.report import Report
from weightsmith.core.tensor import Tensor, map_values
from weightsmith.jobs.losses import Loss, TensorLoss, tensor_losses, total_loss
from weightsmith.jobs.quantize.choosing import choose_tensors
from weightsmith.jobs.quantize.integers import as_integers, integer_destination
from weightsmith.jobs.quantize.precision import PrecisionReport, quantize_graph
from weightsmith.jobs.quantize.suffix import check_suffix
from weightsmith.jobs.rewriting import output_for, write_changed
from weightsmith.shrink.error import Error, tensor_error
from weightsmith.shrink.fixed_point import check_extents, check_scale, extents_of, quantize_values
from weightsmith.sources.source import open_source
from weightsmith.storage.locations import Location


@dataclass(frozen=True, kw_only=True)
class QuantizeReport(Report):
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
    seconds: float


def quantize(
    src: Location,
    dst: Location | None = None,
    *,
    scale: float | None = None,
    integers: bool = False,
    precision: str | None = None,
    inputs: Location | None = None,
    budget: str | None = None,
    member: str | None = None,
    include: Patterns | None = None,
    exclude: Patterns | None = None,
    also: Patterns | None = None,
    force: bool = False,
    threads: int | None = None,
) -> QuantizeReport | PrecisionReport:
    """Write round(x * scale) / scale in the source's own format and dtypes, or with `integers`, the int32s.

    Nothing is written if a value overflows.

    With a `precision` of "int8" or "int4" instead, write an ONNX model that runs in it, fitted to `inputs`.
    A `budget` such as "kl=0.02" keeps as few layers wide as meet it, or else raises CheckError.
    """
    start = time.perf_counter()
    if precision is not None:
        if scale is not None or integers or also:
            raise UsageError(
                "--precision chooses its own scales, and lowers only layers that have a kernel, so it does "
                "not go with --scale, --integers or --also."
            )
        return quantize_graph(
            src,
            dst,
            precision=precision,
            inputs=inputs,
            budget=budget,
            member=member,
            include=include,
            exclude=exclude,
            force=force,
            threads=threads,
        )
    if inputs is not None or budget is not None:
        raise UsageError("--inputs and --budget go with --precision int8 or int4.")
    if scale is None:
        raise UsageError(
            "Say how to round: --scale 256 gives steps of 1/256, and --precision int8 lowers an ONNX model."
        )
    scale, threads = check_scale(scale), thread_count(threads)
    source = open_source(src)
    model = source.model(member)
    destination = integer_destination(source, model, dst, force) if integers else None
    output = destination.output if destination else output_for(source, dst, "quantized", force)
    if not integers and source.entry:
        check_suffix("quantize", output.path, model)

    selection = choose_tensors(model, include, exclude, also)
    originals = {name: model.checkpoint[name] for name in selection.chosen}
    extents = extents_of(originals, threads)
    check_extents(extents, scale, model.label)
    whole_numbers = as_integers(model, extents, scale, destination.format.name) if destination else None
    rounded = {name: map_values(t, lambda x: quantize_values(x, scale)) for name, t in originals.items()}
    errors = _measure(originals, rounded, threads)

    notes = list(model.notes)
    if not originals:
        notes.append("No tensor was rounded.")
    if destination and whole_numbers is not None:
        size = destination.write(whole_numbers, threads).size
        if model.format not in ("safetensors", "npz", "npy") or source.entry is None:
            notes.append("The output holds the tensors alone, under their dotted names.")
    else:
        size = write_changed(source, model, rounded, output)
    return QuantizeReport(
        source=source.label,
        output=str(output.path),
        format=destination.format.name if destination else model.format,
        scale=scale,
        integers=integers,
        source_bytes=sum(source.tree.blob(path).size for path in source.paths()),
        output_bytes=size,
        error=total_loss(errors),
        tensors=tensor_losses(originals, errors),
        left=selection.left,
        seconds=time.perf_counter() - start,
        notes=notes,
    )


def _measure(
    originals: Mapping[str, Tensor], rounded: Mapping[str, Tensor], threads: int
) -> dict[str, Error]:
    errors = {}
    with progress("Measuring", sum(tensor.size for tensor in originals.values())) as advance:
        for name, tensor in originals.items():
            errors[name] = tensor_error(
                tensor, rounded[name], threads if tensor.nbytes > tensor.chunk_bytes else 1
            )
            advance(tensor.size)
    return errors
