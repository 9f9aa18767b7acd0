"""What a checkpoint holds."""

from collections import Counter
from dataclasses import dataclass

from weightsmith.archive.reader import Archive
from weightsmith.core.dtypes import name_of
from weightsmith.core.errors import InputError, MissingExtraError, UsageError
from weightsmith.core.extras import require_extra
from weightsmith.core.parallel import ordered_map
from weightsmith.core.progress import progress
from weightsmith.core.report import Report
from weightsmith.core.tensor import Tensor
from weightsmith.core.units import format_bytes, plural
from weightsmith.formats.model import Model
from weightsmith.jobs.shapes import Shapes, parse_shapes
from weightsmith.shrink.summary import Summary, summarise
from weightsmith.sources.source import open_source
from weightsmith.storage.locations import Location


@dataclass(frozen=True, kw_only=True)
class TensorEntry:
    name: str
    dtype: str
    shape: list[int]
    parameters: int
    bytes: int
    tied_to: str | None
    stats: Summary | None


@dataclass(frozen=True, kw_only=True)
class DtypeTotal:
    dtype: str
    tensors: int
    parameters: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class LayerEntry:
    name: str
    operator: str
    output_shape: list[int | None] | None
    macs: int | None


@dataclass(frozen=True, kw_only=True)
class InspectReport(Report):
    """Totals count a tie once. `tensors` lists every name."""

    source: str
    format: str
    files: list[str]
    file_bytes: int
    tensor_bytes: int
    parameters: int
    dtypes: list[DtypeTotal]
    metadata: dict[str, str]
    tensors: list[TensorEntry]
    macs: int | None  # of an ONNX model, if every layer has a count
    layers: list[LayerEntry]


def inspect(
    src: Location,
    *,
    base: Location | None = None,
    member: str | None = None,
    stats: bool = False,
    shape: Shapes | None = None,
    threads: int | None = None,
) -> InspectReport:
    """The tensors of `src` and their totals. Values are read only for `stats`.

    An ONNX model's cost is for inputs of `shape`, as "NAME=1x3x224x224" or as a mapping.
    """
    shapes = parse_shapes(shape or ())
    source = open_source(src, base)
    model = source.model(member)
    if shapes and model.format != "onnx":
        raise UsageError(
            f"--shape is for an ONNX model's inputs, and {model.label} is a {model.format} file."
        )
    checkpoint = model.checkpoint
    distinct = checkpoint.distinct()
    notes = list(model.notes)
    if isinstance(source.tree, Archive):
        kind, size = "lossy" if source.tree.index.lossy else "lossless", format_bytes(source.tree.file.size)
        notes.append(f"This is a {kind} archive of {size}. The sizes above are as it unpacks.")
    summaries = _summaries(distinct, threads) if stats else {}
    if broken := [name for name, summary in summaries.items() if summary.nans or summary.infinities]:
        notes.append(f"NaN or infinity occurs in {plural(len(broken), 'tensor')}, first in {broken[0]!r}.")
    layers = _layers(model, shapes, notes) if model.format == "onnx" else []
    counted = [layer.macs for layer in layers if layer.macs is not None]
    dtypes = _dtype_totals(distinct)
    tensor_bytes = sum(total.bytes for total in dtypes)
    if tensor_bytes > model.file_bytes:
        notes.append("Tensors are given as they are read. The file holds some in a smaller form.")
    return InspectReport(
        source=source.label,
        format=model.format,
        files=sorted(model.storages),
        file_bytes=model.file_bytes,
        tensor_bytes=tensor_bytes,
        parameters=sum(total.parameters for total in dtypes),
        dtypes=dtypes,
        metadata=checkpoint.metadata,
        tensors=[
            TensorEntry(
                name=name,
                dtype=name_of(tensor.dtype),
                shape=list(tensor.shape),
                parameters=tensor.size,
                bytes=tensor.nbytes,
                tied_to=checkpoint.aliases.get(name),
                stats=summaries.get(checkpoint.aliases.get(name, name)),
            )
            for name, tensor in checkpoint.items()
        ],
        macs=sum(counted) if 0 < len(counted) == len(layers) else None,
        layers=layers,
        notes=notes,
    )


def _summaries(tensors: dict[str, Tensor], threads: int | None) -> dict[str, Summary]:
    summaries = {}
    with progress("Reading", sum(tensor.size for tensor in tensors.values())) as advance:
        for name, summary in zip(tensors, ordered_map(summarise, tensors.values(), threads), strict=True):
            summaries[name] = summary
            advance(tensors[name].size)
    return summaries


def _dtype_totals(tensors: dict[str, Tensor]) -> list[DtypeTotal]:
    """The dtype with the most bytes comes first."""
    counts: Counter[str] = Counter()
    parameters: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        dtype = name_of(tensor.dtype)
        counts[dtype] += 1
        parameters[dtype] += tensor.size
        sizes[dtype] += tensor.nbytes
    return [
        DtypeTotal(dtype=dtype, tensors=counts[dtype], parameters=parameters[dtype], bytes=size)
        for dtype, size in sizes.most_common()
    ]


def _layers(model: Model, shapes: dict[str, tuple[int, ...]], notes: list[str]) -> list[LayerEntry]:
    """A graph that cannot be costed gives only a note, unless `shapes` show that its cost is wanted."""
    try:
        require_extra("onnx", "Counting multiply-accumulates")
        from weightsmith.onnx.cost import count_macs
        from weightsmith.onnx.files import load_graph

        cost = count_macs(load_graph(model, weights=False), shapes)
    except (MissingExtraError, InputError) as error:
        if shapes:
            raise
        notes.append(str(error))
        return []
    notes += cost.notes
    return [LayerEntry(**vars(layer)) for layer in cost.layers]
