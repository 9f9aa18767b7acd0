from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import weightsmith
from tests.jobs.matmul_graph import save_matmul
from tests.onnx.building import Builder, linear
from tests.onnx.precision.models import (
    correlated,
    error,
    finished,
    lower,
    normal,
    perceptron,
    residual_network,
)
from weightsmith.core.errors import InputError, OutputError, UsageError
from weightsmith.onnx import lowering


@pytest.fixture
def files(tmp_path):
    onnx.save(perceptron(), tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", x=correlated(40, 64))
    return tmp_path / "m.onnx", tmp_path / "x.npz"


def test_the_report_gives_size_speed_and_output_error_on_held_out_samples(cli, files):
    model, inputs = files
    report = cli("quantize", model, "--precision", "int8", "--inputs", inputs, "--json").json
    output = model.with_name("m_int8.onnx")
    assert (report["source_bytes"], report["output_bytes"]) == (model.stat().st_size, output.stat().st_size)
    assert (report["run"]["samples"], report["run"]["data"]) == (10, f"the held-out part of {inputs}")
    expected = error(onnx.load(model), onnx.load(output), x=np.load(inputs)["x"][3::4])
    assert report["run"]["outputs"][0]["relative_error"] == pytest.approx(expected, rel=0.01)
    text = cli("quantize", model, "--precision", "int4", "--inputs", inputs).stdout
    assert all(word in text for word in ("size", "speed", "KL"))


def test_without_inputs_only_weights_change_and_the_report_says_what_data_gains(tmp_path):
    report, lowered = lower(tmp_path, perceptron(), "int8")
    operators = {node.op_type for node in lowered.graph.node}
    assert "DequantizeLinear" in operators
    assert "QuantizeLinear" not in operators
    assert not report.run.outputs
    assert report.run.seconds_b
    assert "--inputs" in report.notes[0]
    assert error(perceptron(), lowered, x=correlated(8, 64)) < 0.02


@pytest.mark.parametrize(("seconds", "warns"), [(2.0, True), (0.5, False)])
def test_a_slower_result_is_warned_of(tmp_path, monkeypatch, seconds, warns):
    run = lowering.run_both
    times = {"seconds_a": 1.0, "seconds_b": seconds}
    monkeypatch.setattr(lowering, "run_both", lambda *given, **named: replace(run(*given, **named), **times))
    report, _ = lower(tmp_path, perceptron(), "int8")
    assert any("slower" in note for note in report.notes) == warns


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("has_inputs", [True, False])
def test_each_excluded_weight_stays_exact(tmp_path, precision, has_inputs):
    onnx.save(model := residual_network(), path := tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", x=correlated(8, 4, 8, 8))
    options = {"precision": precision, "inputs": tmp_path / "x.npz" if has_inputs else None, "force": True}
    for weight in (each for each in model.graph.initializer if len(each.dims) > 1):
        report = weightsmith.quantize(path, exclude=weight.name, **options)
        assert [layer.precision for layer in report.layers if layer.reason == "excluded"] == ["float"]
        assert np.array_equal(weightsmith.load(report.output)[weight.name], numpy_helper.to_array(weight))
        assert error(model, onnx.load(report.output), x=correlated(8, 4, 8, 8, seed=1)) < 0.2


def test_include_narrows_the_layers_and_must_leave_one(files):
    first, bias = (each.name for each in onnx.load(files[0]).graph.initializer[:2])
    report = weightsmith.quantize(files[0], precision="int4", include=first)
    assert [layer.reason for layer in report.layers] == [None, "not included", "not included"]
    with pytest.raises(InputError, match="leave no layer"):
        weightsmith.quantize(files[0], precision="int8", include=bias)


def test_a_tighter_budget_keeps_more_layers_in_higher_precision(tmp_path):
    model, inputs = perceptron((64,) * 7, output="embedding"), correlated(80, 64)
    loose, _ = lower(tmp_path, model, "int4", "error=0.9", x=inputs)
    limit = 0.7 * loose.run.outputs[0].relative_error
    tight, _ = lower(tmp_path, model, "int4", f"error={limit}", x=inputs)
    assert not any(layer.reason for layer in loose.layers)
    assert 0 < sum(layer.reason is not None for layer in tight.layers) < 6
    assert tight.run.outputs[0].relative_error <= limit


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_budget_out_of_reach_exits_with_3_and_writes_nothing(cli, files, precision):
    model, inputs = files
    outcome = cli("quantize", model, "--precision", precision, "--inputs", inputs, "--budget", "kl=1e-14")
    assert outcome.status == 3
    assert "Raise the budget" in outcome.stderr
    assert sorted(model.parent.iterdir()) == [model, inputs]


def test_a_kl_budget_on_an_embedding_points_to_relative_error(tmp_path):
    with pytest.raises(UsageError, match="error="):
        lower(tmp_path, perceptron(output="embedding"), "int8", "kl=0.1", x=correlated(8, 64))


def test_one_sample_calibrates_but_cannot_check_a_budget(tmp_path):
    report, _ = lower(tmp_path, perceptron(), "int8", x=correlated(1, 64))
    assert "none is held out" in report.notes[0]
    with pytest.raises(InputError, match="more samples"):
        lower(tmp_path, perceptron(), "int8", "kl=1", x=correlated(1, 64))


@pytest.mark.parametrize(
    "flags",
    [
        "--precision int3",
        "--precision int8 --scale 256",
        "--precision int8 --budget kl=0.1",
        "--precision int8 --inputs x.npz --budget 0.1",
        "--scale 256 --inputs x.npz",
    ],
)
def test_wrong_usage_exits_with_2(cli, files, flags):
    assert cli("quantize", files[0], *flags.split()).status == 2


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_quantised_model_is_refused(cli, tmp_path, precision):
    report, _ = lower(tmp_path, perceptron(), precision)
    outcome = cli("quantize", report.output, "--precision", "int8")
    assert outcome.status == 1
    assert "already quantised" in " ".join(outcome.stderr.split())


def test_a_source_that_is_not_onnx_points_to_export(files):
    with pytest.raises(InputError, match="weightsmith export"):
        weightsmith.quantize(files[1], precision="int8")


def test_an_opset_too_old_to_raise_points_to_export(tmp_path):
    with pytest.raises(InputError, match=r"opset 6.*Export it again"):
        lower(tmp_path, perceptron(opset=6), "int8")


def test_weights_that_cannot_be_quantised_are_named_with_the_reason(tmp_path):
    with pytest.raises(InputError, match="'weight', it holds NaN"):
        lower(tmp_path, linear(np.full((40, 40), np.nan)), "int8")
    b = Builder({"x": ["n", 64]})
    hidden = b.node("MatMul", "x", normal(b, 64, 64))
    model = finished(b, b.node("Mul", hidden, normal(b, 16, 1, 64, name="mixer")))
    report, _ = lower(tmp_path, model, "int8")
    assert (report.layers[1].name, report.layers[1].precision) == ("mixer", "float")
    assert "Mul" in report.layers[1].reason


def test_a_result_that_does_not_load_is_not_written(tmp_path):
    model = perceptron()
    model.graph.initializer.append(numpy_helper.from_array(np.int32([1]), "one"))
    model.graph.node.append(helper.make_node("Add", ["logits", "one"], ["mistyped"]))
    model.graph.output[0].name = "mistyped"
    with pytest.raises(OutputError, match="cannot load"):
        lower(tmp_path, model, "int8")
    assert not (tmp_path / "model_int8.onnx").exists()


@pytest.mark.parametrize("name", ["out.safetensors", "out.wsz"])
def test_a_name_that_promises_another_format_is_refused(files, tmp_path, name):
    with pytest.raises(UsageError, match="keeps the source's format, onnx"):
        weightsmith.quantize(files[0], tmp_path / name, precision="int8")
    assert not (tmp_path / name).exists()


def test_a_model_with_an_operator_that_onnxruntime_lacks_is_not_written(tmp_path, cli):
    ports = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 128]) for name in "xy"]
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["h"]),
        helper.make_node("Mine", ["h"], ["y"], domain="acme"),
    ]
    weight = numpy_helper.from_array(np.eye(128, dtype=np.float32), "w")
    graph = helper.make_graph(nodes, "g", ports[:1], ports[1:], [weight])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("acme", 1)]
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=opsets), tmp_path / "custom.onnx")
    outcome = cli("quantize", tmp_path / "custom.onnx", "--precision", "int8")
    assert (outcome.status, "onnxruntime cannot load" in outcome.stderr) == (1, True)
    assert not (tmp_path / "custom_int8.onnx").exists()


def test_an_overflow_on_made_up_inputs_makes_float16_unusable(tmp_path, cli):
    save_matmul(tmp_path / "m.onnx", np.full((64, 64), 2000))
    outcome = cli("quantize", tmp_path / "m.onnx", "--precision", "float16", "-q")
    assert (outcome.status, "NaN or infinity" in outcome.stderr) == (3, True)


def test_int8_whose_held_out_samples_are_ruined_is_unusable(files):
    x = correlated(40, 64)
    x[3::4] *= 100  # far beyond the ranges that the others give
    np.savez(files[1], x=x)
    assert weightsmith.quantize(files[0], precision="int8", inputs=files[1]).passed is False


@pytest.mark.parametrize("options", [{"precision": "int8"}, {"scale": 256}])
def test_no_calibration_is_for_gguf_alone(files, options):
    with pytest.raises(UsageError, match="--no-calibration"):
        weightsmith.quantize(files[0], no_calibration=True, **options)


@pytest.mark.parametrize(("verb", "options"), [("quantize", {"precision": "int8"}), ("prune", {})])
def test_a_budget_is_not_checked_on_the_data_that_made_the_statistics(files, verb, options):
    model, inputs = files
    calibration = weightsmith.calibrate(model, inputs=inputs).output
    with pytest.raises(InputError, match="was calibrated on"):
        getattr(weightsmith, verb)(
            model, inputs=inputs, calibration=calibration, budget="error=0.1", **options
        )
