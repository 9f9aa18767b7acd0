"""Changes to a graph that make onnxruntime's results fit to be measured. They never reach a user's file."""

import numpy as np
import onnx
from onnx import TensorProto

from weightsmith.onnx.graph.draft import Draft, redraft
from weightsmith.onnx.graph.nodes import (
    STANDARD_DOMAINS,
    attribute,
    copy_of,
    nested_graphs,
    nested_nodes,
    operator_of,
    opset_of,
    stored_tensors,
    subgraphs,
)
from weightsmith.onnx.graph.scopes import make_names_unique
from weightsmith.onnx.graph.shapes import element_types

_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_OPSET_WITH_RANGE = 11
_DRAWS = 65_521  # a prime, so that no axis repeats another
# An attribute sets these nodes' types, or else they compute nothing.
_UNTOUCHED = (
    "Cast",
    "CastLike",
    "Constant",
    "ConstantOfShape",
    "EyeLike",
    "Identity",
    "SequenceAt",
    "DequantizeLinear",
    *_RANDOM,
)


def draws_at_random(model: onnx.ModelProto) -> bool:
    operators = map(operator_of, nested_nodes(model.graph.node))
    return (opset_of(model) or 0) >= _OPSET_WITH_RANGE and any(each in _RANDOM for each in operators)


def has_float16(model: onnx.ModelProto) -> bool:
    types = {tensor.data_type for tensor in stored_tensors(model)}
    types |= {attribute(node, "to") for node in nested_nodes(model.graph.node) if node.op_type == "Cast"}
    types |= {each.type.tensor_type.elem_type for graph in nested_graphs(model.graph) for each in graph.input}
    return TensorProto.FLOAT16 in types


def with_fixed_draws(model: onnx.ModelProto) -> onnx.ModelProto:
    """Make each random node give the same values on every run, and in every version of the model."""
    random, types = np.random.default_rng(0), element_types(model)

    def write(draft: Draft, node: onnx.NodeProto) -> None:
        if (operator := operator_of(node)) not in _RANDOM:
            draft.keep(node)
            return
        if "Normal" in operator:
            draws = random.normal(attribute(node, "mean", 0.0), attribute(node, "scale", 1.0), _DRAWS)
        else:
            draws = random.uniform(attribute(node, "low", 0.0), attribute(node, "high", 1.0), _DRAWS)
        name = node.output[0]
        drawn = draft.keep(node, None, draft.fresh(name))  # for its shape
        start, step, period = (draft.constant(name, np.int64(each)) for each in (0, 1, _DRAWS))
        places = draft.add("Mod", draft.add("Range", start, draft.add("Size", drawn), step), period)
        table = draft.constant(name, draws.astype(np.float32))
        values = draft.add("Reshape", draft.add("Gather", table, places), draft.add("Shape", drawn))
        draft.add("Cast", values, output=name, to=types.get(name, TensorProto.FLOAT))

    return redraft(model, write)


def with_true_float16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Round each node's float16 result, so that it may overflow as on a GPU.

    On a CPU, onnxruntime computes runs of such nodes in float32, and rounds only at their ends.
    """
    model = copy_of(model)
    make_names_unique(model)
    halves = {name for name, kind in element_types(model).items() if kind == TensorProto.FLOAT16}

    def write(draft: Draft, node: onnx.NodeProto) -> None:
        computes = (
            node.domain in STANDARD_DOMAINS and node.op_type not in _UNTOUCHED and not any(subgraphs(node))
        )
        if not computes or halves.isdisjoint(node.input) or halves.isdisjoint(node.output):
            draft.keep(node)
            return
        inputs = [draft.add("Cast", n, to=TensorProto.FLOAT) if n in halves else n for n in node.input]
        outputs = [draft.fresh(f"{name}/exact") if name in halves else name for name in node.output]
        draft.keep(node, inputs, *outputs)
        for name, exact in zip(node.output, outputs, strict=True):
            if name in halves:
                draft.add("Cast", exact, output=name, to=TensorProto.FLOAT16)

    return redraft(model, write)
