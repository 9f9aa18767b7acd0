"""What a checkpoint holds."""

from collections import Counter
from dataclasses import dataclass

from weightsmith.archive.reader import Archive
from weightsmith.core.dtypes import name_of
from weightsmith.core.errors import InputError, MissingExtraError, UsageError
from weightsmith.core.extras import require_extra
from weightsmith.core.notes import note
from weightsmith.core.parallel import ordered_map
from weightsmith.core.progress import announced
from weightsmith.core.report import Report, reporting
from weightsmith.core.tensor import Role
from weightsmith.core.units import format_bytes, plural
from weightsmith.formats.adapters.settings import AdapterFacts
from weightsmith.formats.model import Model, UnreadableTensor
from weightsmith.shrink.summary import Interface, LayerCost, ValueSummary, summarise
from weightsmith.sources.adapters import settings_of
from weightsmith.sources.source import note_unused_base, open_source
from weightsmith.steps.shapes import Shapes, parse_shapes
from weightsmith.storage.locations import Location

_MOST_STEERING = 16  # values


@dataclass(frozen=True, kw_only=True)
class TensorEntry:
    name: str
    dtype: str  # as it is stored, such as Q4_0
    form: str | None  # "quantised", "sparse", "meta" or "unknown", unless it is a plain array
    shape: list[int]
    parameters: int
    bytes: int
    tied_to: str | None
    stats: ValueSummary | None
    steers: bool = False  # a graph's small constant that is no parameter: a shape, an axis or a factor


@dataclass(frozen=True, kw_only=True)
class DtypeTotal:
    dtype: str
    tensors: int
    parameters: int
    bytes: int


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
    layers: list[LayerCost]
    adapter: AdapterFacts | None = None
    graph: Interface | None = None


@reporting
def inspect(
    src: Location,
    *,
    base: Location | None = None,
    member: str | None = None,
    stats: bool = False,
    shape: Shapes | None = None,
    threads: int | None = None,
) -> InspectReport:
    """List the tensors of `src` and their totals. Values are read only for `stats`.

    An ONNX model's cost is for inputs of `shape`, as "NAME=1x3x224x224" or as a mapping.
    """
    shapes = parse_shapes(shape or ())
    source = open_source(src, base)
    model = source.listed_model(member)
    if shapes and not model.format.has_graph:
        raise UsageError(
            f"--shape is for an ONNX model's inputs, and {model.label} is a {model.format} file."
        )
    checkpoint = model.checkpoint
    if model.flaw:
        note(model.flaw)
    note_unused_base(base, source)
    if isinstance(source.tree, Archive):
        kind, size = "lossy" if source.tree.index.lossy else "lossless", format_bytes(source.tree.file.size)
        note(f"This is a {kind} archive of {size}. The sizes above are as it unpacks.")
    summaries = _summaries(model, threads) if stats else {}
    if broken := [name for name, summary in summaries.items() if summary.nans or summary.infinities]:
        note(f"NaN or infinity occurs in {plural(len(broken), 'tensor')}, first in {broken[0]!r}.")
    graph, layers = _graph(model, shapes) if model.format.has_graph else (None, [])
    counted = [layer.macs for layer in layers if layer.macs is not None]
    entries = [_entry(model, name, summaries) for name in checkpoint]
    dtypes = _dtype_totals([entry for entry in entries if entry.tied_to is None])
    tensor_bytes = sum(total.bytes for total in dtypes)
    if tensor_bytes > model.file_bytes:
        note("Tensors are given as they are read. The file holds some in a smaller form.")
    return InspectReport(
        source=source.label,
        format=model.format.name,
        files=sorted(model.storages),
        file_bytes=model.file_bytes,
        tensor_bytes=tensor_bytes,
        parameters=sum(total.parameters for total in dtypes),
        dtypes=dtypes,
        metadata=checkpoint.metadata,
        tensors=entries,
        macs=sum(counted) if 0 < len(counted) == len(layers) else None,
        layers=layers,
        graph=graph,
        adapter=_adapter(model),
    )


def _adapter(model: Model) -> AdapterFacts | None:
    try:
        settings = settings_of(model)
    except InputError as error:
        note(str(error))
        return None
    return settings.facts if settings else None


def _entry(model: Model, name: str, summaries: dict[str, ValueSummary]) -> TensorEntry:
    tensor, encoding = model.checkpoint[name], model.encodings.get(name)
    tied_to = model.checkpoint.aliases.get(name)
    return TensorEntry(
        name=name,
        dtype=encoding.dtype if encoding else name_of(tensor.dtype),
        form=encoding.form if encoding else None,
        shape=list(tensor.shape),
        parameters=tensor.size,
        bytes=encoding.size if encoding else tensor.nbytes,
        tied_to=tied_to,
        stats=summaries.get(tied_to or name),
        steers=model.format.has_graph
        and tensor.usage.role is Role.CONSTANT
        and tensor.size <= _MOST_STEERING,
    )


def _summaries(model: Model, threads: int | None) -> dict[str, ValueSummary]:
    tensors = {n: t for n, t in model.checkpoint.distinct().items() if not isinstance(t, UnreadableTensor)}
    found = zip(tensors, ordered_map(summarise, tensors.values(), threads), strict=True)
    total = sum(tensor.size for tensor in tensors.values())
    return dict(announced("Reading", found, total, lambda item: tensors[item[0]].size))


def _dtype_totals(entries: list[TensorEntry]) -> list[DtypeTotal]:
    """Return each dtype's totals, starting with the one that has the most bytes."""
    counts: Counter[str] = Counter()
    parameters: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for entry in entries:
        counts[entry.dtype] += 1
        parameters[entry.dtype] += entry.parameters
        sizes[entry.dtype] += entry.bytes
    return [
        DtypeTotal(dtype=dtype, tensors=counts[dtype], parameters=parameters[dtype], bytes=size)
        for dtype, size in sizes.most_common()
    ]


def _graph(model: Model, shapes: dict[str, tuple[int, ...]]) -> tuple[Interface | None, list[LayerCost]]:
    """Return a graph's interface and cost. A failure is only a note, unless `shapes` were given."""
    try:
        require_extra("onnx", "Counting multiply-accumulates")
        from weightsmith.onnx.graph.files import load_graph
        from weightsmith.onnx.graph.interface import interface_of
        from weightsmith.onnx.measure.cost import layer_costs

        graph = load_graph(model, weights=False)
        return interface_of(graph), layer_costs(graph, shapes)
    except (MissingExtraError, InputError) as error:
        if shapes:
            raise
        note(str(error))
        return None, []
