"""`quantize --precision`: a graph in float16, int8 or int4, with what that did to its speed and outputs."""

import posixpath
from dataclasses import replace

from weightsmith.core.errors import InputError
from weightsmith.core.notes import note
from weightsmith.formats.model import Model
from weightsmith.onnx.float16.pipeline import lower_to_float16
from weightsmith.onnx.graph.files import load_graph
from weightsmith.onnx.graph.index import GraphIndex
from weightsmith.onnx.graph.layers import find_layers
from weightsmith.onnx.graph.shapes import fixed_lengths, input_shapes
from weightsmith.onnx.precision.normal_form import prepare
from weightsmith.onnx.precision.pipeline import lower_to_integers
from weightsmith.onnx.precision.request import Lowered, Request
from weightsmith.onnx.runtime.chains import chain_of
from weightsmith.onnx.runtime.evaluators import HeldOutEvaluator, PairEvaluator
from weightsmith.onnx.runtime.outputs import run_both
from weightsmith.onnx.runtime.pairs import for_decoder, with_decoder_ids
from weightsmith.onnx.runtime.samples import Samples
from weightsmith.onnx.runtime.sessions import Session
from weightsmith.onnx.runtime.split import Split, made_up
from weightsmith.sources.generators import DECODER, DECODER_PREFIX, ENCODER, ENCODER_PREFIX, Pair


def lower_graphs(source: Model, request: Request) -> dict[str, Lowered]:
    """Return each graph by the name of its file. The last one's run is that of the whole model."""
    if isinstance(source, Pair):
        return _lower_pair(source, request)
    return {posixpath.basename(source.path): _lower(source, request)}


def _lower_pair(pair: Pair, request: Request) -> dict[str, Lowered]:
    """Lower both graphs, and evaluate each by the decoder's logits. The encoder may spend half the budget."""
    reading, writing = request.under(ENCODER_PREFIX), request.under(DECODER_PREFIX)
    lower_encoder = _kept if _is_excluded(pair.encoder, reading) else _lower
    lower_decoder = _kept if lower_encoder is _lower and _is_excluded(pair.decoder, writing) else _lower
    if request.inputs is None:
        return {ENCODER: lower_encoder(pair.encoder, reading), DECODER: lower_decoder(pair.decoder, writing)}
    chain, budget = chain_of(pair, request.threads), request.budget
    inputs = with_decoder_ids(request.inputs, chain)
    whole = PairEvaluator(chain, Split(Samples(inputs, chain), str(inputs)), budget.rule if budget else None)
    share = budget.halved() if budget and lower_decoder is _lower else budget
    first = lower_encoder(pair.encoder, replace(reading, inputs=inputs, budget=share), whole)
    if lower_decoder is _kept:
        return {ENCODER: first, DECODER: replace(_kept(pair.decoder, writing), run=first.run)}
    whole = replace(whole, encoder=chain.encoder.variant(first.model, fused=not request.symmetric))
    writing = replace(writing, inputs=for_decoder(inputs, chain))
    return {ENCODER: first, DECODER: _lower(pair.decoder, writing, whole)}


def _is_excluded(source: Model, request: Request) -> bool:
    layers = find_layers(GraphIndex(load_graph(source, weights=False).graph))
    return all(layer.weight in request.exact for layer in layers)


def _kept(source: Model, request: Request, whole: PairEvaluator | None = None) -> Lowered:
    note(f"{source.label} is excluded, and stays as it is.")
    return Lowered(load_graph(source), [])


def _lower(source: Model, request: Request, whole: PairEvaluator | None = None) -> Lowered:
    """Lower one graph. Raises CheckError if nothing meets the budget."""
    model = load_graph(source)
    weights = {layer.name: layer.weight for layer in find_layers(GraphIndex(model.graph))}
    model, statistics = prepare(model, source.label, request)
    request, evaluator = replace(request, statistics=statistics), None
    if request.inputs:
        original = Session(source, threads=request.threads)
        narrowed = original.variant(model) if request.shapes else None
        evaluator = HeldOutEvaluator(original, request.inputs, request.budget, narrowed, whole)
    lower = lower_to_float16 if request.precision == "float16" else lower_to_integers
    lowered = lower(model, source.label, request, evaluator)
    free = [name for name, shape in input_shapes(model).items() if fixed_lengths(shape) is None]
    if request.shapes and free:
        note(f"The shape of {', '.join(map(repr, free))} is still free. --shape can fix that too.")
    lowered = replace(lowered, uncalibrated=[weights.get(name, name) for name in lowered.uncalibrated])
    return lowered if evaluator else _timed(source, lowered, request.threads)


def _timed(source: Model, lowered: Lowered, threads: int) -> Lowered:
    try:
        original = Session(source, threads=threads)
    except InputError as error:  # a custom operator, perhaps
        note(f"Speed was not measured. {error}")
        return lowered
    session = original.variant(lowered.model)
    if not (batches := made_up(session, original)):
        return lowered
    return replace(lowered, run=run_both(original, session, batches, "made-up inputs"))
