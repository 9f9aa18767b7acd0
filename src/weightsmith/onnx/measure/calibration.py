"""All that calibration learns of a graph: its layers' inputs, and how much each layer matters."""

from collections.abc import Iterable, Iterator

from weightsmith.core.notes import note
from weightsmith.core.progress import announced
from weightsmith.formats.model import Model
from weightsmith.onnx.graph.files import load_graph
from weightsmith.onnx.graph.index import GraphIndex
from weightsmith.onnx.graph.layers import find_layers
from weightsmith.onnx.measure.sensitivity import add_sensitivities
from weightsmith.onnx.measure.statistics import gather_statistics
from weightsmith.onnx.runtime.chains import chain_of
from weightsmith.onnx.runtime.pairs import for_decoder, with_decoder_ids
from weightsmith.onnx.runtime.samples import Batch, Samples
from weightsmith.onnx.runtime.sessions import Session
from weightsmith.onnx.runtime.split import shortened
from weightsmith.quant.statistics import LayerStatistics
from weightsmith.sources.generators import Pair, prefixed
from weightsmith.sources.inputs import Inputs

Layers = dict[str, LayerStatistics]

_PROBED_SAMPLES = 6  # each costs a run of the model for every layer
_PROBED_TOKENS = 64  # each position is a sample of the noise


def calibrate_model(model: Model, inputs: Inputs, threads: int | None) -> tuple[Layers, int]:
    """Return statistics by weight from all the samples, and their number."""
    if isinstance(model, Pair):
        chain = chain_of(model, threads)
        inputs = with_decoder_ids(inputs, chain)
        reading, count = _calibrate(model.encoder, chain.encoder, inputs)
        writing, _ = _calibrate(model.decoder, chain.decoder, for_decoder(inputs, chain))
        return prefixed(reading, writing), count
    return _calibrate(model, Session(model, threads=threads), inputs)


def _calibrate(model: Model, session: Session, inputs: Inputs) -> tuple[Layers, int]:
    samples = Samples(inputs, session)
    samples.require_variety()
    batches = announced("Calibrating", samples.batches(), samples.count, lambda each: each.count)
    return calibrate_graph(model, session, batches, samples.count), samples.count


def calibrate_graph(model: Model, session: Session, batches: Iterable[Batch], samples: int) -> Layers:
    """Return statistics by weight, from batches of so many `samples` in all."""
    graph = load_graph(model)
    probed: list[Batch] = []

    def keeping_some() -> Iterator[Batch]:
        done = 0
        for batch in batches:
            if done * _PROBED_SAMPLES >= samples * sum(each.count for each in probed):
                probed.append(shortened(batch, session, _PROBED_TOKENS) if batch.is_text else batch)
            yield batch
            done += batch.count

    found = [layer for layer in find_layers(GraphIndex(graph.graph)) if layer.weight in model.checkpoint]
    layers = gather_statistics(graph, found, keeping_some(), session)
    if not layers:
        note("No layer could be calibrated. Those inside an If or a Loop never are.")
    elif measured := add_sensitivities(graph, found, layers, probed, session):
        return measured
    else:
        note(
            "The layers' sensitivities could not be measured, as happens if the outputs are random or change "
            "their shape. Every layer is taken to matter alike."
        )
    return layers
