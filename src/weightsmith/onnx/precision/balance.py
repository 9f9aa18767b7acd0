"""Evening out the channels of a value, so that one grid suits them all, at the expense of the weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from weightsmith.core.dtypes import Array
from weightsmith.onnx.graph.draft import Draft
from weightsmith.onnx.graph.index import GraphIndex
from weightsmith.onnx.graph.layers import Layer
from weightsmith.onnx.graph.nodes import attribute, names_read, operator_of
from weightsmith.onnx.precision.activations import Peaks, Site, site_of
from weightsmith.onnx.precision.precisions import Precision, scheme_of

_STRENGTHS = (0.25, 0.5, 0.75)
_LEAST_RELATIVE_REACH = 0.5  # a channel that was quiet may not stay so, and is raised only this far
_WORTHWHILE = 0.8  # of the noise without balancing
_LEFT_BY_FEEDBACK = 0.3  # roughly, of the output noise that plain rounding of the weights would give

# f(s x) = s f(x), for a positive s of each channel.
_PASS_SCALES = frozenset(
    ("Add", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Identity", "LeakyRelu", "MaxPool", "Relu")
)


@dataclass(frozen=True)
class Balance:
    """What to divide each channel by, and the peaks to expect afterwards."""

    divisors: Array
    surprise: Array | float = 1.0  # [batches, channels]: how much higher a peak would be, had it been unseen

    def of(self, peaks: Peaks) -> Peaks:
        divided = peaks.divided(self.divisors)
        return replace(divided, lows=divided.lows * self.surprise, highs=divided.highs * self.surprise)


def choose_balance(readers: Sequence[tuple[Layer, Peaks]], *, wary: bool = False) -> Balance | None:
    """Return the balance that gives the least noise in these layers' outputs, if it gains much.

    In a wide hidden layer, a channel may fire for one input in a thousand. Divisors fit the inputs that were
    seen, so others would be clipped. With `wary`, each batch is scored by the divisors that the rest give.
    """
    reaches = np.max([np.maximum(peaks.highs, -peaks.lows) for _, peaks in readers], axis=0)
    reach = reaches.max(axis=0)
    if not reach.any():
        return None
    relative = np.maximum(reaches / np.median(reach[reach > 0]), _LEAST_RELATIVE_REACH)
    ranked = np.sort(relative, axis=0)
    lead = np.maximum(relative / ranked[-2], 1) if wary and len(ranked) > 1 else 1.0
    tries = [Balance(ranked[-1] ** strength, lead**strength) for strength in (0, *_STRENGTHS)]
    noise = np.array([_noise(layer, peaks, tries) for layer, peaks in readers])
    shares = (noise / np.maximum(noise[:, :1], np.finfo(float).tiny)).mean(axis=0)
    return tries[int(shares.argmin())] if shares.min() < _WORTHWHILE * shares[0] else None


def _noise(layer: Layer, peaks: Peaks, tries: Sequence[Balance]) -> list[float]:
    groups, outputs = layer.layout.groups, layer.layout.outputs
    magnitudes = np.abs(layer.matrices()).reshape(groups, outputs, -1, layer.kernel_size).max(axis=3)
    importance = layer.importance()
    noise, highest = [], scheme_of(Precision.INT8, peaks.symmetric).high
    for balance in tries:
        divisors, balanced = balance.divisors, balance.of(peaks)
        of_inputs = float(balanced.full_grid().scale) ** 2 * (importance @ divisors**2)
        steps = (magnitudes * divisors.reshape(groups, 1, -1)).max(axis=2).astype(np.float64) / highest
        of_weights = np.square(steps).sum(axis=1) @ balanced.power.reshape(groups, -1).sum(axis=1)
        noise.append(float(of_inputs + _LEFT_BY_FEEDBACK * layer.kernel_size * of_weights))
    return noise


@dataclass(eq=False)
class _Stream:
    """Values whose channels can only be rescaled together, such as those along a residual path."""

    values: list[str] = field(default_factory=list)
    makers: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)
    is_closed: bool = True  # nothing else sees it


def balance_convolutions(
    model: onnx.ModelProto, layers: Sequence[Layer], peaks: Mapping[Site, Peaks]
) -> tuple[onnx.ModelProto, dict[Site, Peaks]]:
    """Return the same function with its channels evened out between convolutions, and the peaks that it has.

    This costs nothing at run time: the layer before divides, and the layer after multiplies.
    """
    divisors: dict[str, Array] = {}
    for stream in _find_streams(model.graph, layers):
        sites = [site_of(layer, layer.products[0]) for layer in stream.readers]
        widths = {layer.layout.shape[0] for layer in stream.makers}
        if stream.is_closed and sites and len(widths) == 1 and all(site in peaks for site in sites):
            readers = [(layer, peaks[site]) for layer, site in zip(stream.readers, sites, strict=True)]
            if (chosen := choose_balance(readers)) is not None:
                divisors |= dict.fromkeys(stream.values, chosen.divisors)
    if not divisors:
        return model, dict(peaks)

    draft = Draft(model)
    owners = {layer.nodes[0].output[0]: layer for layer in layers if layer.products}
    for node in model.graph.node:
        layer = owners.get(next(iter(node.output), ""))
        if layer is None or not (node.input[0] in divisors or node.output[0] in divisors):
            draft.keep(node)
            continue
        matrices, rest = layer.matrices(), node.input[2:]
        if node.input[0] in divisors:
            matrices = matrices * layer.by_column(divisors[node.input[0]])
        if (after := divisors.get(node.output[0])) is not None:
            matrices = matrices / after.reshape(layer.layout.groups, -1, 1)
            if (bias := layer.products[0].bias) is not None:
                rest = [draft.constant(node.input[2], bias / after)]
        weight = draft.constant(layer.weight, layer.as_read_by(node, matrices))
        draft.keep(node, [node.input[0], weight, *rest])
    balanced = {site: each.divided(divisors[site[0]]) for site, each in peaks.items() if site[0] in divisors}
    return draft.finish(), {**peaks, **balanced}


def _find_streams(graph: onnx.GraphProto, layers: Sequence[Layer]) -> list[_Stream]:
    index = GraphIndex(graph)
    owners = {layer.nodes[0].output[0]: layer for layer in layers if layer.products and not layer.is_shared}
    streams: dict[str, _Stream] = {}
    flattened: set[str] = set()
    for node in graph.node:
        read, operator = names_read(node), operator_of(node)
        layer = owners.get(next(iter(node.output), ""))
        flattens = bool(read) and read[0] in streams and _flattens_pooled(node, index)
        passes = operator in _PASS_SCALES and len(node.output) == 1 and flattened.isdisjoint(read)
        if layer and (layer.is_conv or read[0] in flattened):
            if read[0] in streams:
                streams[read[0]].readers.append(layer)
            if layer.is_conv:
                streams[node.output[0]] = _Stream([node.output[0]], [layer])
        elif (passes or flattens) and all(name in streams for name in read):
            first, *others = dict.fromkeys(streams[name] for name in read)
            for other in others:
                first.values += other.values
                first.makers += other.makers
                first.readers += other.readers
                first.is_closed &= other.is_closed
            first.values.append(node.output[0])
            streams |= dict.fromkeys(first.values, first)
            flattened.update(node.output if flattens else ())
        elif operator != "Shape":
            for name in streams.keys() & read:
                streams[name].is_closed = False
    for name in streams.keys() & index.outputs:
        streams[name].is_closed = False
    return list(dict.fromkeys(streams.values()))


def _flattens_pooled(node: onnx.NodeProto, index: GraphIndex) -> bool:
    """Say whether this turns [batch, channels, 1, 1] into [batch, channels]."""
    is_flatten = operator_of(node) == "Flatten" and attribute(node, "axis", 1) == 1
    return is_flatten and index.makers[node.input[0]].op_type.startswith("Global")
