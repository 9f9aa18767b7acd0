import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

import weightsmith as ws
from tests.onnx.building import Builder, run
from tests.onnx.precision.models import (
    correlated,
    error,
    finished,
    language_model,
    lower,
    normal,
    perceptron,
    residual_network,
)
from tests.quant.layers import rounded
from weightsmith.onnx.precision.precisions import SCHEMES, Precision, pack_blocks


@given(st.integers(1, 9), st.integers(1, 100), st.sampled_from([4, 8]), st.sampled_from([0, 1e-9, 1, 1e9]))
def test_onnxruntime_reads_packed_blocks_as_the_weights_they_stand_for(outputs, inputs, bits, size):
    weights = np.float32(size * np.random.default_rng(inputs).normal(size=(1, outputs, inputs)))
    codes = rounded(weights, SCHEMES[Precision.INT4 if bits == 4 else Precision.INT8_BLOCKS])
    b = Builder({"x": ["n", inputs]})
    stored = b.constant(pack_blocks(codes)), b.constant(codes.scales[0])
    options = {"K": inputs, "N": outputs, "bits": bits, "block_size": 32, "domain": "com.microsoft"}
    model = finished(b, b.node("MatMulNBits", "x", *stored, **options))
    [read] = run(model, x=np.eye(inputs, dtype=np.float32))
    np.testing.assert_allclose(read.T, codes.values()[0], rtol=1e-5, atol=1e-6 * size)
    assert np.abs(read.T - weights[0]).max() <= np.abs(weights).max() * 2.5 / 2**bits + 1e-19


def test_error_feedback_beats_rounding_each_weight_alone(tmp_path):
    model, unseen = perceptron(), correlated(64, 64, seed=1)
    _, alone = lower(tmp_path, model, "int4")
    report, corrected = lower(tmp_path, model, "int4", x=correlated(128, 64))
    assert sum(node.op_type == "MatMulNBits" for node in corrected.graph.node) == 3
    assert report.output_bytes < 0.2 * report.source_bytes
    assert error(model, corrected, x=unseen) < 0.7 * error(model, alone, x=unseen)


@pytest.mark.parametrize("precision", ["int4", "int8"])
@pytest.mark.parametrize("options", [{}, {"transB": 1}, {"beta": 0.5}])
def test_gemm_keeps_its_meaning(tmp_path, precision, options):
    b = Builder({"x": ["n", 40]})
    bias = b.constant(np.float32(5 * b.random.normal(size=(1, 40))))
    model = finished(b, b.node("Gemm", "x", normal(b, 40, 40), bias, **options))
    _, lowered = lower(tmp_path, model, precision, x=correlated(200, 40))
    assert "Gemm" not in {node.op_type for node in lowered.graph.node}
    assert error(model, lowered, x=correlated(8, 40, seed=1)) < 0.03


def test_the_layer_that_matters_most_gets_more_bits(tmp_path):
    b = Builder({"x": ["n", 64]})
    branches = [b.node("MatMul", "x", normal(b, 64, 64)) for _ in range(12)]
    loud = b.node("Mul", branches[7], b.constant(np.float32(30)))
    model = finished(b, b.node("Sum", loud, *branches))
    report, _ = lower(tmp_path, model, "int4", x=correlated(32, 64))
    assert [(each.name, each.precision) for each in report.layers if each.reason] == [
        (branches[7], "int8 blocks")
    ]


@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize(("width", "tied"), [(96, True), (96, False), (50, True)])
def test_embedding_tables_shrink_and_a_tied_one_is_stored_once(tmp_path, width, tied, calibrated):
    model, ids = language_model(width, tied=tied), np.random.default_rng(0).integers(200, size=(16, 20))
    report, lowered = lower(tmp_path, model, "int4", **({"ids": ids} if calibrated else {}))
    assert report.output_bytes < (0.33 if tied else 0.22) * report.source_bytes
    assert error(model, lowered, ids=-ids) < 0.25


def test_convolutions_get_int8_weights_and_the_report_says_why(tmp_path):
    report, _ = lower(tmp_path, residual_network(), "int4")
    assert [layer.precision for layer in report.layers] == ["int8 weights"] * 3 + ["int4"]
    assert all("Conv" in layer.reason for layer in report.layers[:3])


def test_a_value_that_a_subgraph_reads_is_still_there(tmp_path):
    b = Builder({"x": ["n", 64]})
    weight = normal(b, 64, 64)
    product = b.node("MatMul", "x", weight)
    inner = helper.make_node("MatMul", [product, weight], ["inner"])
    branch = helper.make_graph([inner], "branch", [], [helper.make_tensor_value_info("inner", 1, None)])
    model = finished(b, b.node("If", b.constant(True), then_branch=branch, else_branch=branch))
    _, lowered = lower(tmp_path, model, "int4")
    assert error(model, lowered, x=correlated(8, 64)) < 0.15


def test_a_statistics_file_serves_in_place_of_inputs(tmp_path):
    b = Builder({"x": ["n", 64]})
    branches = [b.node("MatMul", "x", normal(b, 64, 64)) for _ in range(12)]
    model = finished(b, b.node("Sum", b.node("Mul", branches[7], b.constant(np.float32(30))), *branches))
    source, unseen = tmp_path / "m.onnx", correlated(64, 64, seed=1)
    onnx.save(model, source)
    np.savez(tmp_path / "x.npz", x=correlated(256, 64))
    statistics = ws.calibrate(source, inputs=tmp_path / "x.npz").output
    errors = {}
    for name, options in {"alone": {}, "calibrated": {"calibration": statistics}}.items():
        report = ws.quantize(source, tmp_path / f"{name}.onnx", precision="int4", **options)
        errors[name] = error(model, onnx.load(report.output), x=unseen)
    assert [(each.name, each.precision) for each in report.layers if each.reason] == [
        (branches[7], "int8 blocks")
    ]
    assert (report.calibration, report.uncalibrated) == (statistics, {})
    assert errors["calibrated"] < 0.15 * errors["alone"]


@pytest.mark.parametrize("has_inputs", [False, True])
@pytest.mark.parametrize("precision", ["int4", "int8"])
def test_statistics_follow_a_weight_that_is_folded_or_balanced(tmp_path, precision, has_inputs):
    b = Builder({"x": ["n", 4, 6, 6]})
    gains = [b.constant(np.float32(b.random.uniform(0.2, 3, 8))) for _ in range(4)]
    hidden = b.node("Relu", b.node("BatchNormalization", b.node("Conv", "x", normal(b, 8, 4, 3, 3)), *gains))
    model = finished(b, b.node("Conv", hidden, normal(b, 8, 8, 1, 1)))
    onnx.save(model, source := tmp_path / "m.onnx")
    x = np.float32(b.random.normal(size=(40, 4, 6, 6)))
    np.savez(inputs := tmp_path / "x.npz", x=x[:32])
    statistics = ws.calibrate(source, inputs=inputs).output
    report = ws.quantize(
        source, precision=precision, calibration=statistics, inputs=inputs if has_inputs else None
    )
    assert report.uncalibrated == {}
    assert error(model, onnx.load(report.output), x=x[32:]) < 0.04


def test_statistics_of_other_weights_are_refused(tmp_path):
    onnx.save(perceptron(), tmp_path / "m.onnx")
    onnx.save(residual_network(), tmp_path / "other.onnx")
    np.savez(tmp_path / "x.npz", x=correlated(64, 64))
    statistics = ws.calibrate(tmp_path / "m.onnx", inputs=tmp_path / "x.npz").output
    with pytest.raises(ws.WeightsmithError, match="other weights"):
        ws.quantize(tmp_path / "other.onnx", precision="int4", calibration=statistics)
