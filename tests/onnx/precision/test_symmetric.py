import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

import weightsmith as ws
from tests.onnx.building import Builder, run
from tests.onnx.precision.models import (
    correlated,
    finished,
    language_model,
    lower,
    normal,
    perceptron,
    residual_network,
    upsampling,
)
from weightsmith.core.errors import InputError, UsageError

SYMMETRIC = {"symmetric": True}
NPU = SYMMETRIC | {"npu": True}
WEIGHTED = ("Conv", "ConvTranspose", "MatMul")


def error(original, lowered, **feeds):
    """By the standard's arithmetic. Without VNNI, onnxruntime's saturates with these weights."""
    expected = run(original, **feeds)[0]
    actual = ReferenceEvaluator(onnx.version_converter.convert_version(lowered, 19)).run(None, feeds)[0]
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def mobile_network():
    b = Builder({"x": ["n", 4, 8, 8]})
    value = b.conv(b.node("Mul", "x", b.weight(4, 1, 1, low=0.8)), 4, 16, kernel=3)
    gate = b.node(
        "Clip", b.node("Add", value, b.constant(np.float32(3))), *(b.constant(np.float32(n)) for n in (0, 6))
    )
    value = b.node("Div", b.node("Mul", value, gate), b.constant(np.float32(6)))
    value = b.node("Mul", value, b.node("Sigmoid", b.conv(b.node("GlobalAveragePool", value), 16, 16)))
    left, right = b.node(
        "Split", b.node("Resize", value, "", b.constant(np.float32([1, 1, 2, 2]))), outputs=2, axis=1
    )
    return finished(b, b.conv(b.node("Concat", b.node("LeakyRelu", left), right, axis=1), 16, 8), "map")


def attention():
    b = Builder({"x": ["n", 6, 64]})
    normed = b.node("LayerNormalization", "x", b.constant(np.ones(64, np.float32)))
    queries, keys = (b.node("Add", b.node("MatMul", normed, normal(b, 64, 64)), b.weight(64)) for _ in "qk")
    scores = b.node(
        "Div",
        b.node("MatMul", queries, b.node("Transpose", keys, perm=[0, 2, 1])),
        b.constant(np.float32(32)),
    )
    return finished(b, b.node("Add", "x", b.node("MatMul", b.node("Softmax", scores), keys)), "hidden")


CASES = {
    "residual": (residual_network, {"x": correlated(32, 4, 8, 8)}),
    "mobile": (mobile_network, {"x": correlated(32, 4, 8, 8)}),
    "upsampling": (upsampling, {"x": correlated(32, 4, 8, 8)}),
    "perceptron": (perceptron, {"x": correlated(32, 64)}),
    "attention": (attention, {"x": correlated(32, 6, 64)}),
    "language": (language_model, {"ids": np.random.default_rng(0).integers(200, size=(32, 8))}),
}


def assert_keeps_tensorrts_rules(model):
    """Those of its manual's "Explicit Quantization", and those that its ONNX parser asserts."""
    arrays = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    makers = {name: node for node in model.graph.node for name in node.output}
    for node in model.graph.node:
        assert node.domain == ""
        stored = [arrays[name].dtype for name in node.input if name in arrays]
        if node.op_type.endswith("Linear"):
            scale, zero = arrays[node.input[1]], arrays[node.input[2]]
            assert (scale.dtype, zero.dtype, scale.shape) == (np.float32, np.int8, zero.shape)
            assert (scale > 0).all()
            assert not zero.any()
            assert scale.ndim == 0 or arrays[node.input[0]].dtype == np.int8
        else:
            assert np.int8 not in stored
        if node.op_type in WEIGHTED and (weight := makers.get(node.input[1])) and weight.input[0] in arrays:
            assert weight.attribute[0].i == (node.op_type != "Conv")
            assert np.abs(arrays[weight.input[0]].astype(int)).max() == 127


def in_float(model):
    """The operators of the nodes that read a float which is not dequantised, nor fused with what made it."""
    makers = {name: node.op_type for node in model.graph.node for name in node.output}
    sizes = {each.name: np.prod(each.dims) for each in model.graph.initializer}
    return sorted(
        node.op_type
        for node in model.graph.node
        if not node.op_type.endswith("Linear")
        if not (node.op_type == "Mul" and makers.get(node.input[0]) == "LayerNormalization")  # it balances
        if not (node.op_type in ("Relu", "Clip", "Add") and makers.get(node.input[0]) in (*WEIGHTED, "Add"))
        if any(name and name not in sizes and makers.get(name) != "DequantizeLinear" for name in node.input)
    )


@pytest.mark.parametrize("options", [SYMMETRIC, NPU], ids=["TensorRT", "NPU"])
@pytest.mark.parametrize("case", CASES)
def test_the_graph_keeps_tensorrts_rules_and_the_report_gives_the_standards_error(tmp_path, case, options):
    make, inputs = CASES[case]
    report, lowered = lower(tmp_path, make(), "int8", None, options, **inputs)
    onnx.checker.check_model(lowered, full_check=True)
    assert_keeps_tensorrts_rules(lowered)
    held_out = {name: values[3::4] for name, values in inputs.items()}
    difference = error(make(), lowered, **held_out)
    assert difference == pytest.approx(report.run.outputs[0].relative_error, rel=0.05)
    assert difference < 0.06


@pytest.mark.parametrize("case", ["residual", "mobile", "upsampling", "attention"])
def test_for_an_npu_every_node_runs_in_integers_or_is_listed(tmp_path, case):
    make, inputs = CASES[case]
    report, lowered = lower(tmp_path, make(), "int8", "error=10", NPU, **inputs)
    listed = sorted(node.operator for node in report.float32_nodes)
    assert listed == (["LayerNormalization"] if case == "attention" else [])
    assert in_float(lowered) == listed


def makers_of_operands(model, operator):
    """For each node of a kind, what makes each of its inputs that is not stored."""
    makers = {name: node.op_type for node in model.graph.node for name in node.output}
    nodes = (node for node in model.graph.node if node.op_type == operator)
    return [sorted(makers[name] for name in node.input if name in makers) for node in nodes]


def test_for_tensorrt_only_the_skip_of_a_residual_is_quantised(tmp_path):
    report, lowered = lower(
        tmp_path, residual_network(), "int8", "error=10", SYMMETRIC, **CASES["residual"][1]
    )
    assert makers_of_operands(lowered, "Add")[0] == ["Conv", "DequantizeLinear"]
    assert makers_of_operands(lowered, "Conv") == [["DequantizeLinear"] * 2] * 3
    assert ["Conv"] not in makers_of_operands(lowered, "QuantizeLinear")
    assert not report.float32_nodes


def test_for_tensorrt_nothing_is_quantised_between_a_layer_and_its_activation(tmp_path):
    _, lowered = lower(tmp_path, mobile_network(), "int8", "error=10", SYMMETRIC, **CASES["mobile"][1])
    assert makers_of_operands(lowered, "Sigmoid") == [["Conv"]]
    assert ["Clip", "Conv"] in makers_of_operands(lowered, "Mul")
    assert ["Conv"] not in makers_of_operands(lowered, "QuantizeLinear")


def test_a_value_that_int8_would_ruin_stays_in_float_and_is_listed(tmp_path):
    b = Builder({"x": ["n", 64]})
    scores = b.node(
        "Add", b.node("MatMul", "x", normal(b, 64, 64)), b.constant(np.float32([0] * 63 + [-1e9]))
    )
    masked = b.node(
        "Softmax", b.node("Add", b.node("Tanh", b.node("MatMul", "x", normal(b, 64, 64))), scores)
    )
    model = finished(b, b.node("MatMul", masked, normal(b, 64, 64)), "hidden")
    report, lowered = lower(tmp_path, model, "int8", None, NPU, x=correlated(32, 64))
    assert {node.operator for node in report.float32_nodes if "sensitive" in node.reason} == {
        "Add",
        "Softmax",
    }
    assert error(model, lowered, x=correlated(8, 64, seed=1)) < 0.1


@pytest.mark.parametrize(("precision", "options"), [("int8", SYMMETRIC), ("int8", {}), ("float16", {})])
def test_a_fixed_shape_leaves_no_shape_arithmetic(tmp_path, precision, options):
    b = Builder({"x": ["n", "length", 64], "mask": ["n", "length", 1]})
    hidden = b.node("Mul", b.node("MatMul", "x", normal(b, 64, 64)), "mask")
    batch = b.node("Gather", b.node("Shape", hidden), b.constant([0]))
    model = finished(
        b, b.node("Reshape", hidden, b.node("Concat", batch, b.constant([-1]), axis=0)), "hidden"
    )
    inputs = {"x": correlated(17, 5, 64), "mask": np.ones((17, 5, 1), np.float32)}
    report, lowered = lower(tmp_path, model, precision, None, options | {"shape": "x=2x5x64"}, **inputs)
    shapes = [
        [axis.dim_value for axis in each.type.tensor_type.shape.dim]
        for each in (*lowered.graph.input, *lowered.graph.output)
    ]
    assert shapes == [[2, 5, 64], [2, 5, 1], [2, 320]]
    assert not {"Shape", "Gather", "Concat"} & {node.op_type for node in lowered.graph.node}
    assert report.run.outputs[0].relative_error < 0.03
    assert lowered.graph.input[0].type.tensor_type.elem_type == TensorProto.FLOAT


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"precision": "int8", "symmetric": True}, UsageError, "needs --inputs"),
        (
            {"precision": "int4", "symmetric": True, "inputs": "x.npz"},
            UsageError,
            "goes with --precision int8",
        ),
        ({"precision": "int8", "npu": True}, UsageError, "Add --symmetric"),
        ({"scale": 4, "shape": "x=1x64"}, UsageError, "--shape is for ONNX"),
        ({"precision": "int8", "shape": "x=1x65"}, InputError, r"cannot make 'x' 1x65: it is \?x64"),
        ({"precision": "int8", "shape": "y=1x64"}, InputError, "no input named 'y'"),
    ],
)
def test_options_that_cannot_hold_are_refused(tmp_path, options, kind, message):
    onnx.save(perceptron(), tmp_path / "m.onnx")
    with pytest.raises(kind, match=message):
        ws.quantize(tmp_path / "m.onnx", **options)
