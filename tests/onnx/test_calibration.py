import numpy as np
import pytest
from onnx import numpy_helper

from tests.onnx.building import Builder, run
from weightsmith.onnx.calibration import gather_statistics
from weightsmith.onnx.graphs import constant_tensors
from weightsmith.onnx.samples import Batch
from weightsmith.onnx.sensitivity import add_sensitivities


def batches_of(x):
    return [Batch({"x": part}, len(part), len(part)) for part in np.split(x, 2)]


def random(*shape):
    return np.float32(np.random.default_rng(0).normal(0.5, 1, shape))


def assert_predicts_the_outputs(model, x, axis):
    """A layer's mean and mean square follow from the statistics and the weight."""
    layer = gather_statistics(model, batches_of(x))["w"]
    matrices = layer.layout.to_matrices(numpy_helper.to_array(constant_tensors(model.graph)["w"]))
    outputs = np.moveaxis(run(model, x=x)[0], axis, 0).reshape(layer.layout.groups, layer.layout.outputs, -1)
    power = np.einsum("goi,gij,goj->go", matrices, layer.covariance, matrices)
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
    layers = gather_statistics(model, batches_of(random(20, 6)))
    assert layers["q"].covariance is layers["k"].covariance
    assert model.SerializeToString() == before


def two_branches(last="Identity"):
    b = Builder({"x": ["n", 30]})
    loud, quiet = (b.node("MatMul", "x", b.weight(30, 40, name=name)) for name in ("loud", "quiet"))
    total = b.node("Add", loud, b.node("Mul", quiet, b.constant(np.float32(0.1))))
    return b.model(b.node("Add", total, b.node(last, total)))


def test_noise_finds_that_a_tenth_of_the_gain_is_a_hundredth_of_the_sensitivity():
    model, batches = two_branches(), batches_of(random(100, 30))
    layers = add_sensitivities(model, gather_statistics(model, batches), batches)
    assert layers["loud"].sensitivity.mean() / layers["quiet"].sensitivity.mean() == pytest.approx(
        100, rel=0.2
    )


def test_a_model_with_random_outputs_has_no_sensitivities():
    model, batches = two_branches("RandomNormalLike"), batches_of(random(100, 30))
    assert add_sensitivities(model, gather_statistics(model, batches), batches) is None
