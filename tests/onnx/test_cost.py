import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.onnx.building import Builder, linear
from weightsmith.core.errors import InputError
from weightsmith.onnx.measure.cost import layer_costs


def macs(model, shapes=None):
    return [layer.macs for layer in layer_costs(model, shapes or {})]


def test_each_operator_costs_what_arithmetic_says(notes):
    b = Builder({"x": ["n", 4, 10, 10]}, storage="node")
    x = b.node("Conv", "x", b.weight(64, 2, 3, 3), group=2, strides=[2, 2], pads=[1] * 4)
    x = b.node("ConvTranspose", x, b.weight(64, 3, 2, 2), strides=[2, 2])
    x = b.node("MatMul", x, b.node("Transpose", x, perm=[0, 1, 3, 2]))
    model = b.model(b.node("Gemm", b.node("Flatten", x), b.weight(7, 300), transB=1))
    expected = [64 * 5 * 5 * 2 * 9, 64 * 5 * 5 * 3 * 4, 3 * 10 * 10 * 10, 300 * 7]
    assert macs(model) == expected
    assert "batch of one" in " ".join(notes)


@pytest.mark.parametrize("free", ["size", -1])
def test_a_free_length_is_never_guessed(free, notes):
    b = Builder({"x": [2, 3, free, free]})
    model = b.model(b.conv(b.node("GlobalAveragePool", b.conv("x", 3, 8)), 8, 5))
    assert macs(model) == [None, 2 * 8 * 5]
    assert "depends on the size of 'x'" in " ".join(notes)
    assert macs(model, {"x": (1, 3, 6, 6)}) == [3 * 8 * 36, 8 * 5]
    with pytest.raises(InputError, match="no input named 'xx'"):
        macs(model, {"xx": (1,)})


def test_quantised_layers_cost_the_same_as_plain_ones():
    b = Builder({"x": [1, 32, 4, 32]})
    scale, zero = b.weight(), b.constant(np.uint8(0))
    filters, matrix = b.constant(np.ones((8, 32, 1, 1), np.uint8)), b.constant(np.ones((32, 5), np.uint8))
    q = b.node("QuantizeLinear", "x", scale, zero)
    b.node("QLinearConv", q, scale, zero, filters, scale, zero, scale, zero)
    b.node("ConvInteger", q, filters)
    b.node("Conv", "x", b.node("DequantizeLinear", filters, scale))
    b.node("QLinearMatMul", q, scale, zero, matrix, scale, zero, scale, zero)
    b.node("MatMulInteger", q, matrix)
    packed = b.constant(np.ones((5, 1, 16), np.uint8))
    x = b.node("MatMulNBits", "x", packed, b.weight(5), K=32, N=5, block_size=32, domain="com.microsoft")
    model = b.model(b.node("MatMul", b.node("Relu", x), b.weight(5, 2)))
    assert macs(model) == [128 * 32 * 8] * 3 + [128 * 32 * 5] * 3 + [128 * 5 * 2]


def test_shapes_that_the_graph_computes_are_followed():
    b = Builder({"x": ["n", 6, 8]})
    shape = b.node("Div", b.node("Mul", b.node("Shape", "x"), b.constant([1, 2, 1])), b.constant([1, 1, 2]))
    assert macs(b.model(b.node("MatMul", b.node("Reshape", "x", shape), b.weight(4, 5)))) == [12 * 4 * 5]


def test_the_weights_values_are_not_needed():
    model = linear(np.ones((40, 50)))
    model.graph.initializer[0].ClearField("raw_data")
    model.graph.initializer[0].data_location = TensorProto.EXTERNAL
    assert macs(model) == [2000]


def test_a_function_counts_at_each_call_and_a_branch_is_reported(notes):
    b = Builder({"x": [3, 4]})
    weight = b.weight(4, 4)
    product = helper.make_node("MatMul", ["x", weight], ["y"])
    branch = helper.make_graph([product], "branch", [], [helper.make_empty_tensor_value_info("y")])
    x = b.node("Dense", b.node("Dense", "x", weight, domain="mine"), weight, domain="mine")
    model = b.model(x, b.node("If", b.constant(True), then_branch=branch, else_branch=branch))
    opsets = [helper.make_opsetid("", 17)]
    model.functions.append(helper.make_function("mine", "Dense", ["x", weight], ["y"], [product], opsets))
    assert macs(model) == [48, 48, None, None]
    assert list(notes) == ["Not counted: 2 layers in branches, loops or functions."]
