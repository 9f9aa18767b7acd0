"""Refusing the graphs that cannot be lowered, and bringing the others to one form."""

from collections.abc import Container

import numpy as np
import onnx
from onnx import version_converter

from weightsmith.core.errors import InputError
from weightsmith.onnx.graphs import STANDARD_DOMAINS, attribute, input_at, name_of, nested_nodes, operator_of
from weightsmith.onnx.precision.editing import Draft, Wiring
from weightsmith.onnx.runtime import cause_of

_OPSET_WITH_CHANNEL_SCALES = 13
# Before this, broadcasting followed other rules, and onnxruntime makes no promise to run the original.
_OLDEST_OPSET = 7

_QUANTISED = ("Quant", "Dequant", "QLinear", "Integer", "NBits", "QGemm", "QAttention", "Bnb4")


def prepare(model: onnx.ModelProto, label: str, exact: Container[str]) -> onnx.ModelProto:
    """The same function, in an opset with scales by channel, and with no BatchNormalization after a Conv.

    The weights named in `exact` keep their values, and so their BatchNormalization.
    """
    _refuse_quantised(model, label)
    model = _raise_opset(model, label)
    has_norms = any(node.op_type == "BatchNormalization" for node in model.graph.node)
    return _fold_batch_norms(model, exact) if has_norms else model


def _refuse_quantised(model: onnx.ModelProto, label: str) -> None:
    for node in nested_nodes([*model.graph.node, *(node for each in model.functions for node in each.node)]):
        if any(mark in node.op_type for mark in _QUANTISED):
            raise InputError(
                f"{label} is already quantised: {name_of(node)!r} is a {node.op_type}. Rounding twice adds "
                "the errors up, so start from the float model. To store this one in less, use "
                "`weightsmith pack`."
            )


def _raise_opset(model: onnx.ModelProto, label: str) -> onnx.ModelProto:
    needed = _OPSET_WITH_CHANNEL_SCALES
    opset = max(
        (each.version for each in model.opset_import if each.domain in STANDARD_DOMAINS), default=needed
    )
    if opset >= needed:
        return model
    if opset < _OLDEST_OPSET:
        cause = f"operators had other meanings before opset {_OLDEST_OPSET}."
    elif model.functions:
        cause = "it has functions of its own."
    else:
        try:
            return version_converter.convert_version(model, needed)
        except Exception as error:  # its C++ raises several types, with no common base
            cause = cause_of(error)
    raise InputError(
        f"{label} has opset {opset}, which cannot be raised safely to the {needed} that quantising needs: "
        f"{cause} Export it again with a newer opset, as `weightsmith export --opset 17` does."
    )


def _fold_batch_norms(model: onnx.ModelProto, exact: Container[str]) -> onnx.ModelProto:
    """The runtime does this for float weights as it loads them, but cannot once they are integers."""
    wiring, draft = Wiring(model.graph), Draft(model)
    folded: set[str] = set()
    for node in model.graph.node:
        if not folded.isdisjoint(node.output):
            continue
        may_fold = operator_of(node) == "Conv" and node.input[1] not in exact
        norm = may_fold and wiring.only_reader(node.output[0], "BatchNormalization")
        names = [name for name in (*norm.input[1:], *node.input[1:]) if name] if norm else []
        arrays = [array for name in names if (array := wiring.array(name)) is not None]
        if not norm or len(norm.output) > 1 or len(arrays) < len(names):
            draft.keep(node)
            continue
        gain, offset, mean, variance, weight = arrays[:5]
        factor = gain / np.sqrt(variance + attribute(norm, "epsilon", 1e-5))
        bias = ((arrays[5] if input_at(node, 2) else 0) - mean) * factor + offset
        scaled = weight * factor.reshape(-1, *[1] * (weight.ndim - 1))
        constants = [draft.constant(node.input[1], each.astype(weight.dtype)) for each in (scaled, bias)]
        folded.add(draft.keep(node, [node.input[0], *constants], norm.output[0]))
    return draft.finish()
