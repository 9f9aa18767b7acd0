import copy

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper

import weightsmith as ws
from tests.onnx.building import Builder, run
from tests.onnx.channels.masking import remove_and_check, tensors
from weightsmith.core.errors import InputError, UsageError
from weightsmith.onnx.channels.groups import fast_width
from weightsmith.onnx.channels.removal import remove_channels


def chain(*widths, ir_version=8, **options):
    b = Builder({"x": ["n", widths[0], "height", "width"]}, **options)
    x = "x"
    for index in range(len(widths) - 1):
        x = b.node("Tanh", b.conv(x, widths[index], widths[index + 1], name=f"layers.{index}.weight"))
    return b.model(x, ir_version=ir_version)


def change(model, name, function):
    tensor = tensors(model)[name]
    tensor.CopyFrom(numpy_helper.from_array(np.float32(function(numpy_helper.to_array(tensor))), name))


def widths_after(removal):
    return [group.width_after for group in removal.groups]


def test_the_report_names_the_layers_and_counts_the_weights():
    removal = remove_and_check(chain(3, 32, 64, 5))
    assert [group.layers for group in removal.groups] == [["Conv0", "Conv2"], ["Conv2", "Conv4"], ["Conv4"]]
    assert widths_after(removal) == [16, 32, 5]
    assert removal.weights_before == 3 * 32 + 32 * 64 + 64 * 5
    assert removal.weights_after == 3 * 16 + 16 * 32 + 32 * 5


@pytest.mark.parametrize(("name", "axes"), [("filters", 3), ("gain", 0), ("reader", 2)])
def test_the_channels_that_go_are_those_that_are_barely_made_or_barely_read(name, axes):
    b = Builder({"x": ["n", 3, 2, 2]})
    zeros, ones = b.constant(np.zeros(16, np.float32)), b.constant(np.ones(16, np.float32))
    x = b.node("Conv", "x", b.weight(16, 3, 1, 1, name="filters"))
    x = b.node("BatchNormalization", x, b.weight(16, name="gain"), zeros, zeros, ones)
    model = b.model(b.conv(x, 16, 5, name="reader"))
    faint = np.where(np.arange(16) % 2, 1e-6, 1).reshape(16, *[1] * axes)
    change(model, name, lambda values: values * faint)
    x = np.ones((1, 3, 2, 2), np.float32)
    [before] = run(model, x=x)
    assert widths_after(remove_channels(model, 0.5)) == [8, 5]
    np.testing.assert_allclose(run(model, x=x)[0], before, atol=1e-4)


def test_a_share_of_zero_changes_no_byte():
    model = chain(3, 20, 5)
    before = model.SerializeToString()
    assert "rounds to no channels" in remove_channels(model, 0).groups[0].reason
    assert model.SerializeToString() == before


@given(st.integers(1, 5000), st.floats(0, 1, exclude_max=True))
def test_a_width_is_near_the_share_at_a_multiple_that_runs_fast(width, share):
    kept = fast_width(width, share)
    assert 1 <= kept <= width
    assert abs(kept - width * (1 - share)) <= 16
    assert kept == width or kept % (8 if width >= 24 else 4 if width >= 8 else 1) == 0


@pytest.mark.parametrize("width", [64, 128, 256, 512, 2048])
def test_wide_layers_keep_whole_blocks_of_sixteen(width):
    assert fast_width(width, 0.3) == 16 * round(width * 0.7 / 16)


@pytest.mark.parametrize(
    ("options", "widths", "reason"),
    [
        ({"excluded": ["layers.0.weight"]}, [16, 8, 5], "'layers.0.weight' is excluded"),
        ({"unchosen": ["layers.0.weight"]}, [16, 8, 5], "'layers.0.weight' is not included"),
        ({"excluded": ["layers.1.weight"]}, [16, 16, 5], "'layers.1.weight' is excluded"),
    ],
)
def test_weights_that_are_not_chosen_keep_their_values(options, widths, reason):
    removal = remove_and_check(chain(3, 16, 16, 5), **options)
    assert (widths_after(removal), removal.groups[0].reason) == (widths, reason)


def test_a_pattern_that_matches_nothing_offers_near_names(tmp_path):
    onnx.save(chain(3, 16, 5), tmp_path / "m.onnx")
    with pytest.raises(InputError, match=r"Did you mean 'layers\."):
        ws.prune(tmp_path / "m.onnx", channels=True, no_calibration=True, sparsity=0.5, exclude="layer.0")


@pytest.mark.parametrize("share", [-0.1, 1, 30, float("nan")])
def test_a_share_out_of_range_is_a_usage_error(share):
    with pytest.raises(UsageError, match="below 1"):
        ws.prune("m.onnx", channels=True, sparsity=share)


def test_a_nan_weight_is_named_and_nothing_changes():
    model = chain(3, 16, 5)
    change(model, "layers.1.weight", lambda weight: weight * np.nan)
    before = model.SerializeToString()
    with pytest.raises(InputError, match=r"'layers\.1\.weight' holds NaN"):
        remove_channels(model, 0.5)
    assert model.SerializeToString() == before


def test_an_old_model_that_lists_its_weights_as_inputs_stays_valid():
    assert widths_after(remove_and_check(chain(3, 16, 5, opset=8, ir_version=3))) == [8, 5]


def test_two_towers_go_on_sharing_their_weights():
    b = Builder({"x": ["n", 4], "y": ["n", 4]}, storage="identity")
    first, second = b.weight(4, 16), b.weight(16, 3)
    model = b.model(*(b.node("MatMul", b.node("MatMul", name, first), second) for name in "xy"))
    removal = remove_and_check(model)
    assert (removal.weights_before, removal.weights_after) == (7 * 16, 7 * 8)
    assert len(model.graph.initializer) == 2


def test_a_weight_with_another_use_stays_whole():
    b = Builder({"x": ["n", 4]})
    table = b.weight(4, 16, name="table")
    product = b.node("MatMul", b.node("MatMul", "x", table), b.weight(16, 3))
    removal = remove_and_check(b.model(product, b.node("Gather", table, b.constant([1]))))
    assert removal.groups[0].reason == "its weight 'table' has another use"


def test_a_residual_stream_that_starts_at_the_input_stays_whole():
    b = Builder({"x": ["n", 8, 2, 2]})
    model = b.model(b.conv(b.node("Add", "x", b.conv(b.conv("x", 8, 16), 16, 8)), 8, 3))
    removal = remove_and_check(model)
    assert widths_after(removal) == [8, 8, 3]
    assert "coupled to 'x'" in removal.groups[1].reason


def test_a_custom_operator_is_not_taken_for_its_standard_namesake():
    b = Builder({"x": ["n", 3, 2, 2]})
    model = b.model(b.conv(b.node("Relu", b.conv("x", 3, 16), domain="custom"), 16, 5))
    original = copy.deepcopy(model)
    assert "custom::Relu" in remove_channels(model, 0.5).groups[0].reason
    assert model == original


def test_channels_that_a_quantised_layer_reads_stay():
    b = Builder({"x": ["n", 3, 2, 2]})
    weight = b.node("DequantizeLinear", b.constant(np.ones((5, 16, 1, 1), np.int8)), b.weight())
    [group] = remove_and_check(b.model(b.node("Conv", b.conv("x", 3, 16), weight))).groups
    assert "computed or quantised" in group.reason


def test_a_reshaped_bias_is_known_by_its_name_and_leaves_nothing_unused_behind():
    b = Builder({"x": ["n", 3, 2, 2]})
    bias = b.node("Unsqueeze", b.weight(2048, name="bias"), b.constant([1, 2]))
    model = b.model(b.conv(b.node("Add", b.node("Conv", "x", b.weight(2048, 3, 1, 1)), bias), 2048, 1))
    assert remove_channels(model, 0.5, excluded=["bias"]).groups[0].reason == "'bias' is excluded"
    remove_and_check(model)
    assert sum(np.prod(tensor.dims) for tensor in model.graph.initializer) == 1024 * (3 + 1 + 1) + 1


def test_nodes_out_of_order_are_refused():
    model = chain(3, 16, 5)
    model.graph.node.reverse()
    with pytest.raises(InputError, match="before it is made"):
        remove_channels(model, 0.5)
