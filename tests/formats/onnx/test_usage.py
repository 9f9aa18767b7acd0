import numpy as np
import onnx
import pytest

import weightsmith as ws
from tests.formats.onnx import building as b
from tests.formats.onnx.building import node
from weightsmith.core.tensor import Role, Usage


def weight(axis, *operators):
    return Usage(Role.WEIGHT, axis, frozenset(operators))


def use(operator, *inputs, **attributes):
    return node(operator, inputs, ["y"], **attributes)


def through(operator, *inputs, **attributes):
    return node(operator, ["w", *inputs], ["v"], **attributes)


def branch(nodes, initializers=()):
    return use("If", "x", then_branch=b.graph(nodes, initializers, ()))


CASES = {
    "Conv": (4, [use("Conv", "x", "w")], weight(1, "Conv")),
    "ConvTranspose": (4, [use("ConvTranspose", "x", "w")], weight(0, "ConvTranspose")),
    "Gemm": (2, [use("Gemm", "x", "w")], weight(0, "Gemm")),
    "Gemm transB": (2, [use("Gemm", "x", "w", transB=1)], weight(1, "Gemm")),
    "Gemm left": (2, [use("Gemm", "w", "x")], weight(1, "Gemm")),
    "Gemm transA": (2, [use("Gemm", "w", "x", transA=1)], weight(0, "Gemm")),
    "MatMul": (2, [use("MatMul", "x", "w")], weight(0, "MatMul")),
    "MatMul left": (2, [use("MatMul", "w", "x")], weight(1, "MatMul")),
    "MatMul batched": (3, [use("MatMul", "x", "w")], weight(1, "MatMul")),
    "MatMul vector": (1, [use("MatMul", "x", "w")], weight(0, "MatMul")),
    "LSTM": (3, [use("LSTM", "x", "other", "w")], weight(2, "LSTM")),
    "fused": (4, [use("FusedConv", "x", "w", domain="com.microsoft")], weight(1, "Conv")),
    "Identity": (4, [through("Identity"), use("Conv", "x", "v")], weight(1, "Conv")),
    "Cast": (2, [through("Cast", to=10), use("MatMul", "x", "v")], weight(0, "MatMul")),
    "Transpose": (2, [through("Transpose"), use("MatMul", "x", "v")], weight(1, "MatMul")),
    "perm": (4, [through("Transpose", perm=[3, 2, 0, 1]), use("Conv", "x", "v")], weight(2, "Conv")),
    "Reshape": (2, [through("Reshape", "shape"), use("Conv", "x", "v")], weight(None, "Conv")),
    "two axes": (
        2,
        [use("MatMul", "x", "w"), use("Gemm", "x", "w", transB=1)],
        weight(None, "Gemm", "MatMul"),
    ),
    "tied table": (
        2,
        [use("Gather", "w", "x"), through("Transpose"), use("MatMul", "x", "v")],
        weight(1, "Gather", "MatMul"),
    ),
    "outer scope": (4, [branch([branch([use("Conv", "x", "w")])])], weight(1, "Conv")),
    "shadowed": (4, [branch([use("Conv", "x", "w")], [b.raw("w", b.weights(2))])], Usage(Role.CONSTANT)),
    "table": (2, [use("Gather", "w", "x")], Usage(Role.EMBEDDING, None, frozenset({"Gather"}))),
    "bias": (1, [use("Conv", "x", "other", "w")], Usage(Role.BIAS)),
    "added vector": (1, [use("Add", "x", "w")], Usage(Role.BIAS)),
    "added matrix": (2, [use("Add", "x", "w")], Usage(Role.CONSTANT)),
    "variance": (1, [use("BatchNormalization", "x", "s", "b", "m", "w")], Usage(Role.NORMALIZATION)),
    "dequantised": (4, [through("DequantizeLinear", "s"), use("Conv", "x", "v")], Usage(Role.QUANTIZED)),
    "integer op": (2, [use("MatMulInteger", "x", "w")], Usage(Role.QUANTIZED)),
    "foreign Conv": (4, [use("Conv", "x", "w", domain="vendor")], Usage(Role.CONSTANT)),
    "Resize scales": (1, [use("Resize", "x", "", "w")], Usage(Role.CONSTANT)),
}


def usages(proto, folder):
    return {name: tensor.usage for name, tensor in ws.open(b.save(proto, folder / "m.onnx")).items()}


@pytest.mark.parametrize(("ndim", "nodes", "expected"), CASES.values(), ids=CASES)
def test_a_tensor_is_known_by_its_use(ndim, nodes, expected, tmp_path):
    assert usages(b.model(nodes, [b.raw("w", b.weights(*[2] * ndim))]), tmp_path)["w"] == expected


def test_weights_are_followed_into_nested_functions_as_inputs_and_as_attributes(tmp_path):
    held = node("Constant", [], ["k"])
    held.attribute.add(name="value", ref_attr_name="kernel", type=onnx.AttributeProto.TENSOR)
    inner = b.function("Inner", ["i", "m"], ["y"], [use("MatMul", "i", "m")])
    body = [held, node("Conv", ["i", "k"], ["c"]), use("Inner", "c", "p", domain="local")]
    outer = b.function("Outer", ["i", "p"], ["y"], body, attributes=["kernel"])
    call = use("Outer", "x", "w", domain="local", kernel=b.raw("", b.weights(2, 2, 1, 1)))
    found = usages(b.model([call], [b.raw("w", b.weights(2, 2))], [inner, outer]), tmp_path)
    assert found == {"w": weight(0, "MatMul"), "y.kernel": weight(1, "Conv")}


def test_a_gathered_rotary_table_is_no_embedding(tmp_path):
    proto = b.model([use("Gather", "cos_cache", "x")], [b.raw("cos_cache", b.weights(8, 4))])
    assert usages(proto, tmp_path)["cos_cache"].role is Role.CONSTANT


def test_integers_cast_into_a_weight_are_already_quantised(tmp_path):
    proto = b.model([through("Cast", to=1), use("MatMul", "x", "v")], [b.raw("w", np.ones((2, 2), np.int8))])
    assert usages(proto, tmp_path)["w"].role is Role.QUANTIZED
