import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import weightsmith
from tests.onnx.building import Builder, run
from tests.onnx.precision.models import (
    correlated,
    error,
    finished,
    kernels,
    language_model,
    lower,
    normal,
    perceptron,
    residual_network,
)

FLOAT_KERNELS = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul", "BatchNormalization"}


@pytest.mark.parametrize(
    "options",
    [{}, {"storage": "node"}, {"storage": "identity"}, {"opset": 9, "ir_version": 3}, {"opset": 21}],
)
def test_a_residual_network_runs_wholly_in_integer_kernels(tmp_path, options):
    model = residual_network(**options)
    report, lowered = lower(tmp_path, model, "int8", x=correlated(24, 4, 8, 8))
    fused = kernels(report.output)
    assert (fused["QLinearConv"], fused["QLinearAdd"]) == (3, 1)
    assert FLOAT_KERNELS.isdisjoint(fused)
    assert {node.domain for node in lowered.graph.node} == {""}
    assert error(model, lowered, x=correlated(8, 4, 8, 8, seed=1)) < 0.03


@pytest.mark.parametrize("shape", [("n",), ("n", 5), (1, 5), (1,)])
def test_matrix_products_fuse_whatever_their_shape(tmp_path, shape):
    model = perceptron(shape=shape)
    report, lowered = lower(tmp_path, model, "int8", x=correlated(64, *shape[1:], 64))
    assert FLOAT_KERNELS.isdisjoint(kernels(report.output))
    assert error(model, lowered, x=correlated(1, *shape[1:], 64)) < 0.04


def test_an_old_resize_keeps_its_meaning_when_the_opset_is_raised(tmp_path):
    """Its default for where pixels lie changed in opset 11, which onnx's converter overlooked until 1.24."""
    b = Builder({"x": ["n", 4, 8, 8]}, opset=10)
    doubled = b.node("Resize", b.conv("x", 4, 16), b.constant(np.float32([1, 1, 2, 2])), mode="linear")
    model = finished(b, b.conv(doubled, 16, 16), ir_version=5)
    _, lowered = lower(tmp_path, model, "int8", x=correlated(24, 4, 8, 8))
    assert error(model, lowered, x=correlated(8, 4, 8, 8, seed=1)) < 0.05


def test_no_pair_of_products_can_saturate_sixteen_bits(tmp_path):
    report, lowered = lower(tmp_path, perceptron((64, 64)), "int8", x=correlated(32, 64))
    assert {layer.precision for layer in report.layers} == {"int8"}
    arrays = map(numpy_helper.to_array, lowered.graph.initializer)
    largest = max(np.abs(each.astype(int)).max() for each in arrays if each.dtype == np.int8)
    assert 2**14 < 2 * 255 * largest < 2**15


def test_an_outlying_channel_does_not_drown_the_others(tmp_path):
    sizes = np.float32([500] + [1] * 63)
    b = Builder({"x": ["n", 64]})
    weight = np.float32(b.random.normal(size=(64, 32))) / sizes[:, None]
    model = finished(b, b.node("MatMul", "x", b.constant(weight)))
    report, lowered = lower(tmp_path, model, "int8", x=correlated(64, 64) * sizes)
    assert report.layers[0].precision == "int8"
    # One grid for the raw input would have steps of about 10, and so lose all the other channels.
    assert error(model, lowered, x=correlated(16, 64, seed=1) * sizes) < 0.1


def test_uneven_channels_between_convolutions_are_evened_out_for_free(tmp_path):
    b = Builder({"x": ["n", 4, 6, 6]})
    sizes = np.float32([300] + [1] * 15)
    first = np.float32(b.random.normal(size=(16, 4, 1, 1))) * sizes[:, None, None, None]
    second = np.float32(b.random.normal(size=(8, 16, 1, 1))) / sizes[:, None, None]
    hidden = b.node("Relu", b.node("Conv", "x", b.constant(first), b.constant(sizes / 10)))
    model = finished(b, b.node("Conv", hidden, b.constant(second)), "features")
    report, lowered = lower(tmp_path, model, "int8", x=correlated(32, 4, 6, 6))
    assert kernels(report.output)["QLinearConv"] == 2
    assert "Mul" not in {node.op_type for node in lowered.graph.node}
    assert error(model, lowered, x=correlated(8, 4, 6, 6, seed=1)) < 0.1


def test_a_sensitive_convolution_stays_in_float_even_in_the_runtime(tmp_path):
    """Its input is a faint signal on a large offset, which eight bits cannot hold."""
    b = Builder({"x": ["n", 4, 6, 6]})
    shifted = b.node("Sub", b.conv("x", 4, 8), b.constant(np.float32(-1000)))
    weight = np.float32(b.random.normal(size=(8, 8, 1, 1)))
    sensitive = b.node("Conv", shifted, b.constant(weight), b.constant(-1000 * weight.sum(axis=(1, 2, 3))))
    model = finished(b, b.conv(sensitive, 8, 8), "features")
    report, lowered = lower(tmp_path, model, "int8", x=correlated(16, 4, 6, 6))
    assert [(each.name, each.precision) for each in report.layers if each.reason] == [(sensitive, "float")]
    assert kernels(report.output)["QLinearConv"] == 2
    assert error(model, lowered, x=correlated(4, 4, 6, 6, seed=1)) < 0.1


@pytest.mark.parametrize("level", [3, -3, 1e-38])
@pytest.mark.parametrize(("make", "shape"), [(residual_network, (4, 8, 8)), (perceptron, (64,))])
def test_constant_activations_give_positive_finite_scales(tmp_path, make, shape, level):
    inputs = np.full((1, *shape), level, np.float32)
    _, lowered = lower(tmp_path, make(), "int8", x=inputs)
    arrays = {each.name: numpy_helper.to_array(each) for each in lowered.graph.initializer}
    scales = [arrays[node.input[1]] for node in lowered.graph.node if node.op_type.endswith("Linear")]
    assert scales
    assert all(np.isfinite(each).all() and (each > 0).all() for each in scales)
    assert error(make(), lowered, x=inputs) < 0.05


def test_a_layer_that_meets_infinity_is_left_in_float(tmp_path):
    b = Builder({"x": ["n", 64]})
    logs = b.node("Log", b.node("Relu", b.node("MatMul", "x", normal(b, 64, 64))))
    model = finished(b, b.node("MatMul", logs, normal(b, 64, 8)))
    report, _ = lower(tmp_path, model, "int8", x=correlated(8, 64))
    assert [layer.precision for layer in report.layers] == ["int8", "float"]
    assert "not finite" in report.layers[1].reason


def test_a_dead_channel_keeps_its_bias(tmp_path):
    b = Builder({"x": ["n", 4, 6, 6]})
    weight = np.float32(b.random.normal(size=(3, 4, 1, 1)) * np.array([1, 0, 1e-12])[:, None, None, None])
    model = finished(
        b, b.node("Conv", "x", b.constant(weight), b.constant(np.float32([0, 2, -2]))), "features"
    )
    _, lowered = lower(tmp_path, model, "int8", x=correlated(8, 4, 6, 6))
    [output] = run(lowered, x=correlated(1, 4, 6, 6))
    np.testing.assert_allclose(output[0, 1:, 0, 0], [2, -2], atol=0.1)


def test_a_weight_that_layers_share_is_stored_once(tmp_path):
    b = Builder({"x": ["n", 128]})
    weight, value = normal(b, 128, 128), "x"
    for _ in range(3):
        value = b.node("Tanh", b.node("MatMul", value, weight))
    model = finished(b, value)
    report, lowered = lower(tmp_path, model, "int8", x=correlated(32, 128))
    assert report.output_bytes < 0.3 * report.source_bytes
    assert error(model, lowered, x=correlated(8, 128)) < 0.05


@pytest.mark.parametrize("tied", [True, False])
def test_embedding_tables_shrink(tmp_path, tied):
    model, ids = language_model(tied=tied), np.random.default_rng(0).integers(200, size=(16, 20))
    report, lowered = lower(tmp_path, model, "int8", ids=ids)
    assert report.output_bytes < 0.32 * report.source_bytes
    assert error(model, lowered, ids=ids[::-1, ::-1]) < 0.04
    onnx.checker.check_model(onnx.shape_inference.infer_shapes(lowered))


def test_memory_does_not_grow_with_the_samples(tmp_path):
    def peak(count):
        inputs = correlated(count, 64, 64)
        np.savez(tmp_path / "inputs.npz", x=inputs)
        tracemalloc.start()
        weightsmith.quantize(
            tmp_path / "m.onnx", precision="int8", inputs=tmp_path / "inputs.npz", force=True
        )
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    onnx.save(perceptron((64, 16), shape=("n", 64)), tmp_path / "m.onnx")
    peak(2)  # imports
    assert peak(140) - peak(40) < 0.2 * 100 * 64 * 64 * 4


def test_channels_that_fire_rarely_are_not_clipped_when_they_do(tmp_path):
    """Each sample fires one channel. Most never fire during calibration."""
    b = Builder({"x": ["n", 256]})
    model = finished(b, b.node("MatMul", "x", normal(b, 256, 32)))
    inputs = np.float32(40 * np.eye(256) + b.random.uniform(size=(256, 256)))
    report, lowered = lower(tmp_path, model, "int8", x=inputs[:24])
    assert report.layers[0].precision == "int8"
    assert error(model, lowered, x=inputs[24:]) < 0.05


def test_depths_that_a_relu_discards_do_not_widen_the_grid(tmp_path):
    b = Builder({"x": ["n", 4, 6, 6]})
    deep = b.node("Conv", "x", b.weight(8, 4, 1, 1), b.constant(np.float32([-500] + [0] * 7)))
    joined = b.node("Relu", b.node("Add", deep, b.conv("x", 4, 8)))
    model = finished(b, b.conv(joined, 8, 8), "features")
    report, lowered = lower(tmp_path, model, "int8", x=correlated(32, 4, 6, 6))
    assert {layer.precision for layer in report.layers} == {"int8"}
    assert error(model, lowered, x=correlated(4, 4, 6, 6, seed=1)) < 0.05
