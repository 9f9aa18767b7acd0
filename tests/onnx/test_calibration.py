import numpy as np
import pytest
from onnx import numpy_helper

from tests.onnx.building import Builder, run
from weightsmith.onnx.graph.index import GraphIndex
from weightsmith.onnx.graph.layers import find_layers
from weightsmith.onnx.graph.nodes import constant_tensors
from weightsmith.onnx.measure.sensitivity import add_sensitivities
from weightsmith.onnx.measure.statistics import gather_statistics
from weightsmith.onnx.runtime.samples import Batch
from weightsmith.onnx.runtime.sessions import Session


def batches_of(x):
    return [Batch({"x": part}, len(part), len(part)) for part in np.split(x, 2)]


def layers_of(model):
    return find_layers(GraphIndex(model.graph))


def statistics_of(model, batches):
    return gather_statistics(model, layers_of(model), batches, Session(model))


def sensitivities_of(model):
    batches = batches_of(random(100, 30))
    return add_sensitivities(model, layers_of(model), statistics_of(model, batches), batches, Session(model))


def random(*shape):
    return np.float32(np.random.default_rng(0).normal(0.5, 1, shape))


def assert_predicts_the_outputs(model, x, axis):
    """A layer's mean and mean square follow from the statistics and the weight."""
    layer = statistics_of(model, batches_of(x))["w"]
    matrices = layer.layout.to_matrices(numpy_helper.to_array(constant_tensors(model.graph)["w"]))
    outputs = np.moveaxis(run(model, x=x)[0], axis, 0).reshape(layer.layout.groups, layer.layout.outputs, -1)
    power = np.einsum("goi,gij,goj->go", matrices, layer.hessian, matrices)
    np.testing.assert_allclose(power, (outputs**2).mean(axis=2), rtol=1e-4)
    np.testing.assert_allclose(np.einsum("goi,gi->go", matrices, layer.mean), outputs.mean(axis=2), atol=1e-5)
    assert layer.count == outputs.shape[2]


@pytest.mark.parametrize(
    ("sizes", "kernel", "attributes"),
    [
        ((7, 8), (3, 2), {"pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]}),
        ((7, 8), (3, 3), {"group": 2}),
        ((7, 8), (2, 3), {"auto_pad": "SAME_UPPER", "strides": [1, 2]}),
        ((7, 8), (2, 3), {"auto_pad": "SAME_LOWER", "strides": [1, 2]}),
        ((9,), (3,), {"auto_pad": "VALID", "group": 4}),
        ((4, 4, 4), (2, 2, 2), {}),
    ],
)
def test_a_convolutions_statistics_predict_its_outputs(sizes, kernel, attributes):
    b = Builder({"x": ["n", 4, *sizes]})
    weight = b.weight(8, 4 // attributes.get("group", 1), *kernel, name="w")
    assert_predicts_the_outputs(b.model(b.node("Conv", "x", weight, **attributes)), random(4, 4, *sizes), 1)


@pytest.mark.parametrize("storage", ["initializer", "node", "identity"])
@pytest.mark.parametrize(
    ("build", "axis"),
    [
        (lambda b: b.node("MatMul", "x", b.weight(6, 3, name="w")), -1),
        (lambda b: b.node("MatMul", "x", b.node("Transpose", b.weight(3, 6, name="w"))), -1),
        (lambda b: b.node("Gemm", "x", b.weight(3, 6, name="w"), transB=1), -1),
        (lambda b: b.node("Gemm", b.node("Transpose", "x"), b.weight(6, 3, name="w"), transA=1), -1),
        (lambda b: b.node("MatMul", b.weight(3, 6, name="w"), b.node("Transpose", "x")), 0),
        (lambda b: b.node("Gemm", b.weight(6, 3, name="w"), "x", transA=1, transB=1), 0),
    ],
)
def test_a_products_statistics_predict_its_outputs(build, axis, storage):
    b = Builder({"x": ["n", 6]}, storage=storage)
    assert_predicts_the_outputs(b.model(build(b)), random(20, 6), axis)


def test_layers_with_one_input_share_statistics_and_the_graph_is_left_alone():
    b = Builder({"x": ["n", 6]})
    hidden = b.node("Relu", "x")
    model = b.model(b.node("Add", *(b.node("MatMul", hidden, b.weight(6, 3, name=name)) for name in "qk")))
    before = model.SerializeToString()
    layers = statistics_of(model, batches_of(random(20, 6)))
    assert layers["q"].hessian is layers["k"].hessian
    assert model.SerializeToString() == before


def two_branches(last="Identity"):
    b = Builder({"x": ["n", 30]})
    loud, quiet = (b.node("MatMul", "x", b.weight(30, 40, name=name)) for name in ("loud", "quiet"))
    total = b.node("Add", loud, b.node("Mul", quiet, b.constant(np.float32(0.1))))
    return b.model(b.node("Add", total, b.node(last, total)))


@pytest.mark.parametrize("last", ["Identity", "RandomNormalLike"])
def test_noise_finds_that_a_tenth_of_the_gain_is_a_hundredth_of_the_sensitivity(last):
    loud, quiet = (each.sensitivity.mean() for each in sensitivities_of(two_branches(last)).values())
    assert loud / quiet == pytest.approx(100, rel=0.2)


@pytest.mark.parametrize("group", [1, 2])
def test_a_transposed_convolutions_statistics_predict_its_outputs(group):
    b = Builder({"x": ["n", 4, 5, 5]})
    model = b.model(b.node("ConvTranspose", "x", b.weight(4, 3, 2, 2, name="w"), strides=[2, 2], group=group))
    layer = statistics_of(model, batches_of(x := random(4, 4, 5, 5)))["w"]
    matrices = layer.layout.to_matrices(numpy_helper.to_array(constant_tensors(model.graph)["w"]))
    by_place = run(model, x=x)[0].reshape(4, group * 3, 5, 2, 5, 2)
    power = np.einsum("goi,gij,goj->go", matrices, layer.hessian, matrices)
    np.testing.assert_allclose(power.reshape(-1, 2, 2), (by_place**2).mean(axis=(0, 2, 4)), rtol=1e-4)


def test_a_wide_layer_that_saw_few_vectors_gets_no_covariance():
    b = Builder({"x": ["n", 6000]})
    model = b.model(b.node("MatMul", "x", b.weight(6000, 2)))
    assert statistics_of(model, batches_of(random(20, 6000))) == {}
