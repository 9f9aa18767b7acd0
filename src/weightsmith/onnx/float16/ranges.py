"""How large each float32 value of a graph gets, in its subgraphs too."""

from collections.abc import Container, Iterable
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper

from weightsmith.onnx.graph.draft import Draft
from weightsmith.onnx.graph.nodes import copy_of, nested_graphs, operator_of, subgraphs
from weightsmith.onnx.runtime.samples import Batch
from weightsmith.onnx.runtime.sessions import Session

_GIVE_OUTPUTS = ("If", "Loop")


@dataclass(frozen=True)
class ValueRange:
    """The largest magnitude of a value in one run: the most that this was, and the least but for zero."""

    most: float
    least: float


def measure_extents(
    model: onnx.ModelProto, floats: Container[str], batches: Iterable[Batch], original: Session
) -> dict[str, ValueRange]:
    """Measure the `floats` that were ever not zero. The graph reduces each itself, to keep memory low.

    NaN is passed over, and the body of a Scan is not reached.
    """
    draft = Draft(model)
    zero, flat = draft.constant("zero", np.zeros(1, np.float32)), draft.constant("flat", np.array([-1]))

    def peak(value: str) -> str:
        magnitudes = draft.add("Concat", draft.add("Reshape", draft.add("Abs", value), flat), zero, axis=0)
        return draft.add("ReduceMax", magnitudes)

    def write(graph: onnx.GraphProto) -> dict[str, str]:
        """Add the nodes that find peaks, and return the name of each value's peak in this graph."""
        peaks = {each.name: peak(each.name) for each in graph.input if each.name in floats}
        for node in graph.node:
            if operator_of(node) in _GIVE_OUTPUTS:
                peaks |= write_bodies(node)
            else:
                draft.keep(node)
            if operator_of(node) != "Constant":
                peaks |= {name: peak(name) for name in node.output if name in floats}
        return peaks

    def write_bodies(node: onnx.NodeProto) -> dict[str, str]:
        """Make each body give every peak as a further output: zero, if it is one of the other branch."""
        node = copy_of(node)
        graphs = [graph for body in subgraphs(node) for graph in nested_graphs(body)]
        names = [each.name for graph in graphs for each in graph.input]
        names += [name for graph in graphs for inner in graph.node for name in inner.output]
        names = [name for name in names if name in floats]
        for body in subgraphs(node):
            body.output.extend(
                helper.make_tensor_value_info(draft.fresh("peak"), TensorProto.FLOAT, [1]) for _ in names
            )

        def write_body(body: onnx.GraphProto) -> None:
            peaks = write(body)
            for name, output in zip(names, body.output[len(body.output) - len(names) :], strict=True):
                draft.add("Identity", peaks.get(name, zero), output=output.name)

        outputs = [draft.fresh("peaks") for _ in names]
        node.output.extend(outputs)
        draft.keep(draft.rewrite_bodies(node, write_body))
        return {name: peak(output) for name, output in zip(names, outputs, strict=True)}

    peaks = write(model.graph)
    joined = draft.add("Concat", zero, *peaks.values(), axis=0)
    session = original.variant(draft.finish(outputs=[joined]))
    runs = np.nan_to_num([session.run(batch.feeds)[joined][1:] for batch in batches], posinf=np.inf)
    most, least = runs.max(axis=0), np.where(runs > 0, runs, np.inf).min(axis=0)
    return {
        name: ValueRange(float(high), float(low))
        for name, high, low in zip(peaks, most, least, strict=True)
        if high
    }
