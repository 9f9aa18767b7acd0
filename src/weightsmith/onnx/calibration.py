"""Gathering the statistics of a graph's layers by running it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from weightsmith.core.dtypes import Array, is_float
from weightsmith.onnx.graphs import attribute, constant_tensors, input_at, operator_of
from weightsmith.onnx.running import Session
from weightsmith.onnx.samples import Batch
from weightsmith.shrink.patches import Window
from weightsmith.shrink.statistics import LayerStatistics, Layout, Moments


@dataclass(frozen=True)
class Tap:
    """A value of the graph, and how a layer cuts it into vectors. Layers with equal taps share statistics."""

    value: str
    window: Window | None = None
    pads: tuple[int, ...] | str = ()  # all the starts and then all the ends, or an `auto_pad` rule
    by_columns: bool = False

    def vectors(self, values: Array, rng: np.random.Generator) -> Array:
        """[groups, count, inputs]"""
        if self.window is not None:
            pads = [(0, 0), (0, 0), *self._padding(self.window, values.shape[2:])]
            return self.window.patches(np.pad(values, pads), rng)
        if self.by_columns and values.ndim > 1:
            values = values.swapaxes(-1, -2)
        return values.reshape(1, -1, values.shape[-1])

    def _padding(self, window: Window, sizes: tuple[int, ...]) -> list[tuple[int, int]]:
        if not isinstance(self.pads, str):
            return list(zip(self.pads[: len(sizes)], self.pads[len(sizes) :], strict=True))
        axes = zip(sizes, window.strides, window.spans, strict=True)
        totals = [max(0, (size - 1) // stride * stride + span - size) for size, stride, span in axes]
        order = 1 if self.pads == "SAME_UPPER" else -1
        return [(total // 2, total - total // 2)[::order] for total in totals]  # type: ignore[misc]


@dataclass(frozen=True)
class Layer:
    """A node that multiplies its input by a stored weight."""

    weight: str
    layout: Layout
    tap: Tap
    node: onnx.NodeProto

    @property
    def output_axis(self) -> int:
        """The axis of the node's result that runs over the weight's outputs."""
        if self.tap.window is not None:
            return 1
        return -1 if self.tap.value == self.node.input[0] else -2


def find_layers(graph: onnx.GraphProto) -> dict[str, list[Layer]]:
    """The Conv, Gemm and MatMul nodes outside subgraphs, by their weight. A weight has one layout."""
    constants = constant_tensors(graph)
    # A value that is a float constant handed on, and whether it was transposed on the way.
    origins = {
        name: (name, False)
        for name, tensor in constants.items()
        if is_float(np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))) and 0 not in tensor.dims
    }
    layers: dict[str, list[Layer]] = defaultdict(list)
    for node in graph.node:
        operator, first, second = operator_of(node), input_at(node, 0), input_at(node, 1)
        if operator in ("Identity", "Cast", "Transpose") and first in origins:
            name, flipped = origins[first]
            if operator != "Transpose" or len(constants[name].dims) == 2:
                flips = operator == "Transpose" and attribute(node, "perm") != [0, 1]
                origins[node.output[0]] = name, flipped != flips
        elif operator in ("Conv", "Gemm", "MatMul") and (first in origins) != (second in origins):
            name, flipped = origins[first if first in origins else second]
            layer = _layer(node, name, tuple(constants[name].dims), flipped, first in origins)
            if layer and all(other.layout == layer.layout for other in layers[name]):
                layers[name].append(layer)
    return dict(layers)


def gather_statistics(
    proto: onnx.ModelProto, batches: Iterable[Batch], *, threads: int | None = None, label: str | None = None
) -> dict[str, LayerStatistics]:
    """The input statistics of each weight that the batches reach with finite values. `proto` is unchanged."""
    layers = find_layers(proto.graph)
    taps = {name: tuple(layer.tap for layer in uses) for name, uses in layers.items()}
    layouts = {taps[name]: uses[0].layout for name, uses in layers.items()}
    moments = {key: Moments(layout.groups, layout.inputs) for key, layout in layouts.items()}
    session = _exposing(proto, {tap.value for key in moments for tap in key}, threads, label)
    rng = np.random.default_rng(0)
    for batch in batches:
        values: Mapping[str, Array] = {**batch.feeds, **session.run(batch.feeds)}
        for key, sums in moments.items():
            for tap in key:
                if values[tap.value].size:
                    sums.add(tap.vectors(batch.trim(values[tap.value]), rng))
    averages = {key: sums.averages() for key, sums in moments.items() if sums.count}
    return {
        name: LayerStatistics(uses[0].layout, *averages[key], moments[key].count)
        for name, uses in layers.items()
        if (key := taps[name]) in averages and np.isfinite(averages[key][0]).all()
    }


def _layer(
    node: onnx.NodeProto, name: str, shape: tuple[int, ...], flipped: bool, leads: bool
) -> Layer | None:
    """`leads` says that the weight is the node's first input."""
    if node.op_type == "Conv":
        if leads or len(shape) < 3:
            return None
        ones = [1] * (len(shape) - 2)
        strides, dilations = (tuple(attribute(node, key, ones)) for key in ("strides", "dilations"))
        window = Window(shape[2:], strides, dilations, attribute(node, "group", 1))
        rule = attribute(node, "auto_pad", b"").decode()
        pads = rule if rule.startswith("SAME") else tuple(attribute(node, "pads", [0] * 2 * len(ones)))
        return Layer(name, Layout(shape, window.groups), Tap(node.input[0], window, pads), node)
    if len(shape) != 2:
        return None
    left, right = (bool(attribute(node, key, 0)) for key in ("transA", "transB"))
    if leads:
        return Layer(
            name, Layout(shape, transposed=left != flipped), Tap(node.input[1], by_columns=not right), node
        )
    return Layer(name, Layout(shape, transposed=right == flipped), Tap(node.input[0], by_columns=left), node)


def _exposing(proto: onnx.ModelProto, values: set[str], threads: int | None, label: str | None) -> Session:
    """A session that gives these values as outputs too."""
    outputs = proto.graph.output
    count = len(outputs)
    known = {each.name for each in (*outputs, *proto.graph.input)}
    outputs.extend(onnx.ValueInfoProto(name=name) for name in sorted(values - known))
    try:
        return Session(proto, threads=threads, label=label)
    finally:
        del outputs[count:]
