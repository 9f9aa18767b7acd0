"""Weights with no integer kernel still shrink, and awkward graphs still go through."""

from functools import partial

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import weightsmith as ws
from tests.onnx.building import Builder
from tests.onnx.precision.models import (
    branching,
    correlated,
    error,
    finished,
    kernels,
    looping,
    lower,
    normal,
    perceptron,
    recurrent,
    residual_network,
    shared_both_ways,
    upsampling,
)
from weightsmith.core.errors import CheckError, InputError
from weightsmith.onnx.graph import files
from weightsmith.onnx.runtime.sessions import Session

MODELS = {
    "if": (branching, (64,)),
    "loop": (looping, (64,)),
    "lstm": (recurrent, (5, 64)),
    "transposed": (upsampling, (4, 8, 8)),
    "grouped": (partial(upsampling, 2), (4, 8, 8)),
    "shared": (shared_both_ways, (64,)),
}


@pytest.mark.parametrize("has_inputs", [False, True])
@pytest.mark.parametrize(("precision", "most"), [("int8", 0.4), ("int4", 0.4), ("float16", 0.56)])
@pytest.mark.parametrize("kind", MODELS)
def test_every_weight_shrinks_and_is_stored_once(tmp_path, kind, precision, most, has_inputs):
    make, shape = MODELS[kind]
    flags = [{"flag": np.array(each)} for each in (True, False)] if kind == "if" else [{}]
    inputs = {"x": correlated(16, *shape), **flags[0]} if has_inputs else {}
    report, lowered = lower(tmp_path, make(), precision, **inputs)
    lowered.graph.output[0].type.tensor_type.shape.SetInParent()  # the checker wants one
    onnx.checker.check_model(lowered)
    lowered.graph.output[0].type.tensor_type.ClearField("shape")
    assert report.output_bytes < most * report.source_bytes
    for flag in flags:
        assert (
            0
            < error(make(), lowered, x=correlated(4, *shape, seed=1), **flag)
            < (0.003 if precision == "float16" else 0.04)
        )


def test_a_weight_with_no_kernel_is_widened_once_as_the_model_loads(tmp_path):
    report, _ = lower(tmp_path, recurrent(), "int8")
    assert kernels(report.output) == {"LSTM": 1, "Transpose": 2}


def test_a_branch_that_the_samples_miss_is_named(tmp_path):
    report, _ = lower(tmp_path, branching(), "int8", x=correlated(8, 64), flag=np.array(True))
    assert sum("do not reach 1 weight" in note for note in report.notes) == 1


def random_length():
    b = Builder({"x": ["n", 32, 200]})
    first = b.node("Conv", "x", normal(b, 32, 32, 1))
    length = b.node("Cast", b.node("RandomUniform", shape=[1], low=50.0, high=200.0), to=TensorProto.INT64)
    cut = b.node("Slice", first, b.constant([0]), length, b.constant([2]))
    noisy = b.node("Add", cut, b.node("RandomNormalLike", cut))
    return finished(b, b.node("Conv", noisy, normal(b, 32, 32, 1)), "audio")


@pytest.mark.parametrize("precision", ["int8", "float16"])
def test_a_random_model_is_measured_on_the_same_draws_and_stays_random(tmp_path, precision):
    x = np.float32(np.random.default_rng(0).normal(size=(8, 32, 200)))
    report, lowered = lower(tmp_path, random_length(), precision, x=x)
    assert 0 < report.run.outputs[0].relative_error < 0.03
    assert {"RandomUniform", "RandomNormalLike"} <= {node.op_type for node in lowered.graph.node}
    again = ws.compare(tmp_path / "model.onnx", report.output, inputs=tmp_path / "inputs.npz")
    assert again.run.outputs[0].relative_error < 0.03
    assert any("random numbers" in note for note in again.notes)


def test_a_failure_in_our_own_graph_names_nothing_that_we_added():
    b = Builder({"x": ["n", 6]})
    original = Session(b.model(b.node("Relu", "x")))
    b.nodes.append(
        onnx.helper.make_node("Reshape", ["x", b.constant([7, 7], "ours")], ["also_ours"], "our_node")
    )
    with pytest.raises(InputError, match="runs, but onnxruntime fails at a Reshape node") as raised:
        original.variant(b.model("also_ours")).run({"x": np.ones((1, 6))})
    assert "our" not in str(raised.value)


def test_a_wide_layer_with_few_outputs_gets_no_covariance(tmp_path, monkeypatch):
    monkeypatch.setattr("weightsmith.quant.statistics.Moments.add", None)
    report, _ = lower(tmp_path, perceptron((6000, 4)), "int8", x=correlated(400, 6000))
    assert report.run.outputs[0].relative_error < 0.05


def test_an_excluded_weight_past_the_inline_limit_goes_to_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MOST_INLINE_BYTES", 10_000)
    report, lowered = lower(tmp_path, perceptron(), "int8", options={"exclude": "constant0"})
    assert (tmp_path / "model_int8.onnx.data").stat().st_size >= 64 * 64 * 4
    assert error(perceptron(), lowered, x=correlated(4, 64)) < 0.02
    assert report.layers[0].precision == "float"


@pytest.mark.parametrize("precision", ["int8", "float16"])
def test_each_name_that_the_report_prints_can_be_excluded(tmp_path, precision):
    names = [layer.name for layer in lower(tmp_path, residual_network(), precision)[0].layers]
    assert len(names) == 4
    for name in names:
        report, _ = lower(tmp_path, residual_network(), precision, options={"exclude": name})
        assert [(each.name, each.reason) for each in report.layers if each.precision == "float"] == [
            (name, "excluded")
        ]


@pytest.mark.parametrize(
    ("precision", "options"), [("int8", {}), ("int8", {"symmetric": True}), ("float16", {})]
)
def test_a_budget_that_only_the_original_meets_writes_nothing(tmp_path, precision, options):
    with pytest.raises(CheckError, match="nothing was written"):
        lower(tmp_path, perceptron(), precision, "error=1e-6", options, x=correlated(16, 64))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["inputs.npz", "model.onnx"]


def test_few_samples_are_counted_and_not_given_as_a_share(cli, tmp_path):
    lower(tmp_path, perceptron(), "float16", x=correlated(64, 64))
    shown = cli(
        "quantize",
        tmp_path / "model.onnx",
        "--precision",
        "float16",
        "--inputs",
        tmp_path / "inputs.npz",
        "--force",
    )
    assert "16 of 16" in shown.stdout
    assert "only 16 samples" in shown.stdout + shown.stderr
