import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import weightsmith as ws
from tests.onnx.building import Builder, run
from tests.onnx.precision.models import (
    branching,
    correlated,
    finished,
    language_model,
    looping,
    lower,
    normal,
    perceptron,
    residual_network,
)
from weightsmith.core.errors import InputError
from weightsmith.onnx.runtime.sessions import Session

X = correlated(16, 64)


def true_error(original, lowered, **feeds):
    expected, (actual,) = run(original, **feeds)[0], Session(lowered).run(feeds).values()
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def through(*steps, output="hidden"):
    """A layer, some nodes that are each given the builder and the last value, and another layer."""
    b = Builder({"x": ["n", 64]})
    value = b.node("MatMul", "x", normal(b, 64, 64))
    for step in steps:
        value = step(b, value)
    return finished(b, b.node("MatMul", value, normal(b, 64, 64)), output)


def by(operator, number):
    return lambda b, value: b.node(operator, value, b.constant(np.float32(number)))


def rms_norm(b, value):
    power = b.node("ReduceMean", by("Pow", 2)(b, value), axes=[-1])
    return b.node("Div", value, b.node("Sqrt", by("Add", 1e-12)(b, power)))


def masked(b, value):
    mask = b.node(
        "Mul",
        b.node("Cast", b.node("Less", value, b.constant(np.float32(0))), to=TensorProto.FLOAT),
        b.constant(np.finfo(np.float32).min),
    )
    return b.node("Softmax", b.node("Add", value, mask))


def test_evaluation_rounds_after_each_node_as_numpy_does():
    b = Builder({"x": ["n", 64]})
    half = b.node("Cast", "x", to=TensorProto.FLOAT16)
    large = b.node("Mul", b.node("Mul", half, b.constant(np.float16(300))), b.constant(np.float16(300)))
    model = b.model(b.node("Cast", b.node("Div", large, b.constant(np.float16(1000))), to=TensorProto.FLOAT))
    with np.errstate(over="ignore"):
        expected = np.float16(X) * np.float16(300) * np.float16(300) / np.float16(1000)
    assert np.isinf(expected).any()
    np.testing.assert_array_equal(*Session(model).run({"x": X}).values(), expected)


@pytest.mark.parametrize("storage", ["initializer", "node", "identity"])
@pytest.mark.parametrize("opset", [9, 17, 21])
def test_the_interface_stays_and_all_else_is_float16(tmp_path, storage, opset):
    model, x = residual_network(storage=storage, opset=opset), correlated(8, 4, 8, 8)
    report, lowered = lower(tmp_path, model, "float16", x=x)
    onnx.checker.check_model(lowered, full_check=True)
    assert (lowered.graph.input, lowered.graph.output) == (model.graph.input, model.graph.output)
    assert lowered.opset_import[0].version == opset
    assert {each.data_type for each in lowered.graph.initializer} == {TensorProto.FLOAT16}
    assert ([node.op_type for node in lowered.graph.node].count("Cast"), report.float32_nodes) == (2, [])
    assert true_error(model, lowered, x=x) < 0.003


def test_a_table_that_is_also_the_head_is_stored_once(tmp_path):
    report, _ = lower(tmp_path, language_model(), "float16")
    assert report.output_bytes < 0.51 * report.source_bytes


@pytest.mark.parametrize(
    "model",
    [
        through(by("Mul", 1e4), by("Mul", 1e2), by("Div", 1e4)),
        through(by("Mul", 1e-4), by("Mul", 1e-4), by("Mul", 1e4), by("Mul", 1e4)),
        through(
            by("Add", 3000), lambda b, value: b.node("Sub", value, b.node("ReduceMean", value, axes=[-1]))
        ),
        branching(gain=6e4),
        looping(gain=6e4),
    ],
    ids=["overflow", "underflow", "cancellation", "in a branch", "in a loop"],
)
def test_the_samples_show_what_has_to_stay_in_float32(tmp_path, model):
    feeds = {"x": X} | ({"flag": np.array(True)} if len(model.graph.input) > 1 else {})
    with np.errstate(invalid="ignore"):
        assert not true_error(model, lower(tmp_path, model, "float16")[1], **feeds) < 0.1
    report, lowered = lower(tmp_path, model, "float16", **feeds)
    assert true_error(model, lowered, **feeds) < 0.003
    assert not any("output error" in node.reason for node in report.float32_nodes)
    assert report.output_bytes < 0.56 * report.source_bytes


@pytest.mark.parametrize(
    "steps",
    [
        [by("Mul", 500), rms_norm],
        [by("Mul", 0), rms_norm, by("Add", 1)],
        [masked],
        [
            lambda b, value: b.node(
                "Clip", value, b.constant(np.float32(0)), b.constant(np.finfo(np.float32).max)
            )
        ],
    ],
    ids=["squares", "epsilon", "mask", "bound"],
)
def test_norms_and_masks_need_no_samples(tmp_path, steps):
    report, lowered = lower(tmp_path, model := through(*steps), "float16")
    assert true_error(model, lowered, x=X) < 0.01
    assert report.float32_nodes
    assert "MatMul" not in {node.operator for node in report.float32_nodes}


def test_lengths_and_scales_stay_exact(tmp_path):
    b = Builder({"x": ["n", 32, "length"]})
    value = b.node("Conv", "x", normal(b, 32, 32, 1))
    lengths = b.node(
        "Mul", b.node("Cast", b.node("Shape", value), to=TensorProto.FLOAT), b.constant(np.float32([1, 1, 3]))
    )
    resized = b.node("Resize", value, "", "", b.node("Cast", lengths, to=TensorProto.INT64))
    model = finished(b, b.node("Resize", resized, "", b.constant(np.float32([1, 1, 1.0001]))), "audio")
    x = correlated(1, 32, 4099)
    assert true_error(model, lower(tmp_path, model, "float16")[1], x=x) < 0.003


def test_the_runtimes_own_operators_stay_in_float32_and_the_rest_goes_on(tmp_path):
    model = through(lambda b, value: b.node("FastGelu", value, domain="com.microsoft"))
    report, lowered = lower(tmp_path, model, "float16", x=X)
    assert [node.operator for node in report.float32_nodes] == ["com.microsoft::FastGelu"]
    assert true_error(model, lowered, x=X) < 0.003


def test_a_tight_budget_widens_only_part_of_the_graph(tmp_path):
    model = perceptron((64,) * 7, output="hidden")
    plain = lower(tmp_path, model, "float16", x=X)[0]
    limit = 0.6 * plain.run.outputs[0].relative_error
    tight = lower(tmp_path, model, "float16", f"error={limit}", x=X)[0]
    assert tight.run.outputs[0].relative_error <= limit
    assert tight.float32_nodes
    assert plain.output_bytes <= tight.output_bytes < tight.source_bytes


def test_a_model_that_is_float16_already_is_refused(tmp_path):
    report, _ = lower(tmp_path, perceptron(), "float16")
    with pytest.raises(InputError, match="no float32 weights"):
        ws.quantize(report.output, precision="float16")


@pytest.mark.parametrize("seed", range(25))
def test_any_mix_of_operators_and_exclusions_gives_a_valid_graph(tmp_path, seed):
    rng, b = (
        np.random.default_rng(seed),
        Builder({"x": ["n", 64]}, seed=seed, storage=("node", "initializer")[seed % 2]),
    )
    values = [b.node("MatMul", "x", normal(b, 64, 64)), "x"]
    steps = [
        lambda v, w: b.node("Add", v, w),
        lambda v, w: b.node("Where", b.node("Greater", v, v), v, w),
        lambda v, w: b.node("Cast", b.node("Cast", v, to=TensorProto.DOUBLE), to=TensorProto.FLOAT),
        lambda v, w: b.node("Add", v, b.node("ConstantOfShape", b.node("Shape", w))),
        lambda v, w: b.node("Concat", *b.node("Split", v, outputs=2, axis=1)[::-1], axis=1),
        lambda v, w: b.node("SequenceAt", b.node("SequenceConstruct", v, w), b.constant(np.int64(1))),
        lambda v, w: b.node("LayerNormalization", v, b.weight(64)),
        lambda v, w: b.node("TopK", v, b.constant([64]), outputs=2)[0],
        lambda v, w: rms_norm(b, v),
    ]
    for _ in range(8):
        values.append(steps[rng.integers(len(steps))](*rng.choice(values, 2)))
    model = b.model(b.node("Sum", *values), values[-1], values[0])
    options = {"exclude": list(rng.choice([node.output[0] for node in b.nodes[2:] if node.input], 2))}
    report, lowered = lower(tmp_path, model, "float16", None, options, x=X)
    for each in lowered.graph.output:
        each.CopyFrom(helper.make_tensor_value_info(each.name, TensorProto.FLOAT, ["n", 64]))
    onnx.checker.check_model(lowered, full_check=True)
    assert all(each.relative_error < 0.005 for each in report.run.outputs)
