"""Refusing the graphs that cannot be lowered, and bringing the others to one form."""

from collections.abc import Mapping

import onnx
from onnx import inliner, version_converter

from weightsmith.core.errors import InputError
from weightsmith.onnx.graph.fixing import fix_shapes
from weightsmith.onnx.graph.loader import cause_of
from weightsmith.onnx.graph.nodes import name_of, nested_nodes, opset_of
from weightsmith.onnx.graph.scopes import hoist_weights, make_names_unique
from weightsmith.onnx.precision.folding import fold_into_convolutions
from weightsmith.onnx.precision.request import Request
from weightsmith.quant.statistics import LayerStatistics

_OPSET_WITH_CHANNEL_SCALES = 13
# Before this, broadcasting followed other rules, and onnxruntime makes no promise to run the original.
_OLDEST_OPSET = 7

_QUANTISED = ("Quant", "Dequant", "QLinear", "Integer", "NBits", "QGemm", "QAttention", "Bnb4")


def prepare(
    model: onnx.ModelProto, label: str, request: Request
) -> tuple[onnx.ModelProto, Mapping[str, LayerStatistics]]:
    """Return the same function, with all its weights in the main graph, and their statistics.

    It has the shapes asked for and an opset that suits the precision. What only scales and shifts the
    channels of a convolution is folded into it. The model that is given may be changed.
    """
    _refuse_quantised(model, label)
    if model.functions:
        model = inliner.inline_local_functions(model)
    make_names_unique(model)
    hoist_weights(model)
    model = _raise_opset(
        model, label, _OLDEST_OPSET if request.precision == "float16" else _OPSET_WITH_CHANNEL_SCALES
    )
    model = fix_shapes(model, request.shapes) if request.shapes else model
    return fold_into_convolutions(model, request)


def _refuse_quantised(model: onnx.ModelProto, label: str) -> None:
    for node in nested_nodes([*model.graph.node, *(node for each in model.functions for node in each.node)]):
        if any(mark in node.op_type for mark in _QUANTISED):
            raise InputError(
                f"{label} is already quantised: {name_of(node)!r} is a {node.op_type}. Rounding twice adds "
                "the errors up, so start from the float model. To store this one in less, use "
                "`weightsmith pack`."
            )


def _raise_opset(model: onnx.ModelProto, label: str, needed: int) -> onnx.ModelProto:
    opset = opset_of(model) or needed
    if opset >= needed:
        return model
    if opset < _OLDEST_OPSET:
        cause = f"operators had other meanings before opset {_OLDEST_OPSET}."
    else:
        try:
            raised = version_converter.convert_version(model, needed)
        except Exception as error:  # its C++ raises several types, with no common base
            cause = cause_of(error)
        else:
            make_names_unique(raised)
            return raised
    raise InputError(
        f"{label} has opset {opset}, which cannot be raised safely to the {needed} that quantising needs: "
        f"{cause} Export it again with a newer opset, as `weightsmith export --opset 17` does."
    )
