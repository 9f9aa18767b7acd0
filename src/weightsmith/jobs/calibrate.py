"""Run a model on a little data, and keep what compression needs to know about each layer."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.extras import require_extra
from weightsmith.core.parallel import thread_count
from weightsmith.core.progress import progress
from weightsmith.formats.model import Model
from weightsmith.formats.statistics import write_statistics
from weightsmith.shrink.coverage import Coverage, coverage_of
from weightsmith.shrink.statistics import LayerStatistics
from weightsmith.sources.pretrained import CONFIG, description_of, weights_of
from weightsmith.sources.source import Source, open_source
from weightsmith.storage.locations import Location, place_of
from weightsmith.storage.outputs import output_at

if TYPE_CHECKING:
    from weightsmith.onnx.samples import Batch

DEFAULT_TOKENS = 8192
_PROBED_SAMPLES = 6  # each costs a run of the model for every layer


@dataclass(frozen=True, kw_only=True)
class CalibrateReport(Coverage):
    source: str
    output: str
    output_bytes: int
    samples: int  # for text, its windows
    tokens: int | None
    seconds: float


@dataclass(frozen=True)
class _Gathered:
    layers: dict[str, LayerStatistics]
    samples: int
    tokens: int | None = None
    notes: list[str] = field(default_factory=list)


def calibrate(
    src: Location,
    dst: Location | None = None,
    *,
    inputs: Location | None = None,
    text: Location | None = None,
    tokens: int | None = None,
    member: str | None = None,
    trust_remote_code: bool = False,
    force: bool = False,
    threads: int | None = None,
) -> CalibrateReport:
    """Write the statistics that `pack` and `prune` take as `calibration`.

    An ONNX model runs on all of `inputs`, and a transformers model on about `tokens` tokens spread over
    `text`. For any other torch module, use `weightsmith.torch.calibrate`.
    """
    started = time.perf_counter()
    data = inputs if text is None else text
    if data is None or (inputs is not None and text is not None):
        raise UsageError(
            "Give either --inputs X.npz for an ONNX model or --text FILE for a transformers model."
        )
    if tokens is not None and (text is None or tokens < 2):
        raise UsageError("--tokens says how much of --text to read, and must be at least 2.")
    thread_count(threads)
    source = open_source(src)
    model = weights_of(source, member)
    default = source.beside(f"{Path(source.name).stem if source.entry else source.name}.stats")
    protected = (*source.inputs(), place_of(data))
    output = output_at(default if dst is None else dst, force, protected)

    if text is None:
        gathered = _from_inputs(model, data, threads)
    else:
        gathered = _from_text(source, model, text, tokens or DEFAULT_TOKENS, trust_remote_code, threads)
    coverage = coverage_of(gathered.layers, model.checkpoint, model.label)
    return CalibrateReport(
        source=source.label,
        output=output.location,
        output_bytes=write_statistics(gathered.layers, model.checkpoint, output),
        samples=gathered.samples,
        tokens=gathered.tokens,
        layers=coverage.layers,
        unreached=coverage.unreached,
        notes=coverage.notes + gathered.notes,
        seconds=time.perf_counter() - started,
    )


def _from_inputs(model: Model, inputs: Location, threads: int | None) -> _Gathered:
    if model.format != "onnx":
        raise InputError(
            f"--inputs runs ONNX models, and {model.label} is {model.format}. Use --text for a language "
            "model. For any other, `export` it first, or use weightsmith.torch.calibrate."
        )
    require_extra("onnx", "Calibrating an ONNX model")
    from weightsmith.onnx.calibration import gather_statistics
    from weightsmith.onnx.files import load_graph
    from weightsmith.onnx.running import Session
    from weightsmith.onnx.samples import Samples
    from weightsmith.onnx.sensitivity import add_sensitivities

    samples = Samples(inputs, Session(model, threads=threads))
    proto = load_graph(model)
    probed: list[Batch] = []

    def batches() -> Iterator["Batch"]:
        """Every sample, of which a few that are spread evenly are kept for probing."""
        done = 0
        with progress("Calibrating", samples.count) as advance:
            for batch in samples.batches():
                if done * _PROBED_SAMPLES >= samples.count * sum(each.count for each in probed):
                    probed.append(batch)
                yield batch
                done += batch.count
                advance(batch.count)

    found = gather_statistics(proto, batches(), threads=threads, label=model.label)
    layers = {name: layer for name, layer in found.items() if name in model.checkpoint}
    notes = [f"The model has no input named {name!r}, so that array was not used." for name in samples.unused]
    measured = add_sensitivities(proto, layers, probed, threads=threads) if layers else None
    if measured is None:
        notes.append(
            "The layers' sensitivities could not be measured, as happens if the outputs are random or change "
            "their shape. Every layer is taken to matter alike."
        )
    return _Gathered(measured or layers, samples.count, notes=notes)


def _from_text(
    source: Source, model: Model, text: Location, tokens: int, trust_remote_code: bool, threads: int | None
) -> _Gathered:
    if model.format == "onnx":
        raise InputError(f"--text runs transformers models, and {model.label} is ONNX. Use --inputs.")
    description = description_of(source, model)
    if description is None:
        raise InputError(
            f"{source.label} has no {CONFIG} in it or beside it, so it cannot be run. Give its folder, "
            "or build the module in Python and use weightsmith.torch.calibrate."
        )
    require_extra("torch", "Calibrating on text")
    from weightsmith.torch.calibration.pretrained import gather_from_text
    from weightsmith.torch.pretrained import blueprint_of

    with blueprint_of(description, trust_remote_code) as blueprint:
        layers, lengths = gather_from_text(blueprint, model, text, tokens, threads)
    return _Gathered(layers, len(lengths), sum(lengths))
