import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.numpy import load_file, save_file

import weightsmith as ws
from tests.formats.onnx import building as b
from tests.formats.onnx.building import node
from weightsmith.core.errors import UsageError

ARRAYS = {
    "a.weight": b.weights(8, 8, seed=1),
    "a.bias": b.weights(8, seed=2) / 100,
    "b.weight": b.weights(4, 8, 3, seed=3) * 3,
    "odd.weight": b.weights(4, 6, seed=4),
}
WEIGHTS = {name: array for name, array in ARRAYS.items() if array.ndim > 1}


def by_the_rule(arrays, sparsity):
    magnitudes = np.sort(np.abs(np.concatenate([array.ravel() for array in arrays.values()])))
    threshold = magnitudes[int(magnitudes.size * sparsity)]
    return {name: np.where(np.abs(array) < threshold, 0, array) for name, array in arrays.items()}, threshold


def run(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"x": x})[0]


def conv_then_matmul(path):
    nodes = [node("Conv", ["x", "k"], ["c"]), node("MatMul", ["c", "m"], ["y"])]
    return b.save(b.model(nodes, [b.raw("k", b.weights(8, 4, 1, 1)), b.raw("m", b.weights(4, 10))]), path)


@pytest.fixture
def path(tmp_path):
    save_file(ARRAYS, tmp_path / "m.safetensors")
    return tmp_path / "m.safetensors"


def test_the_global_rule_zeroes_weights_and_leaves_biases(path, cli):
    report = cli("prune", path, "--sparsity", 0.3, "--json").json
    expected, threshold = by_the_rule(WEIGHTS, 0.3)
    np.testing.assert_equal(load_file(path.with_name("m_pruned.safetensors")), ARRAYS | expected)
    assert (report["threshold"], report["weights"], report["weights_removed"]) == (threshold, 184, 55)
    assert report["left"] == {"a.bias": "bias"}
    errors = [row["relative_error"] for row in report["tensors"]]
    assert errors == sorted(errors, reverse=True)


def test_tensor_scope_applies_the_rule_to_each(path):
    result = load_file(ws.prune(path, sparsity=0.5, scope="tensor", exclude="odd", also="bias").output)
    expected = {name: by_the_rule({name: array}, 0.5)[0][name] for name, array in ARRAYS.items()}
    np.testing.assert_equal(result, expected | {"odd.weight": ARRAYS["odd.weight"]})


def test_a_pattern_leaves_and_reports_a_tensor_that_it_does_not_fit(path, cli):
    outcome = cli("prune", path, "--pattern", "1:4")
    result = load_file(path.with_name("m_pruned.safetensors"))
    assert ((result["b.weight"] != 0).reshape(4, 2, 4, 3).sum(axis=2) == 1).all()
    np.testing.assert_array_equal(result["odd.weight"], ARRAYS["odd.weight"])
    assert "input axis not a multiple of 4" in outcome.stdout


def test_a_torch_checkpoint_keeps_its_ties_views_and_optimiser_state(tmp_path):
    import torch

    tied, turned = torch.tensor(ARRAYS["a.weight"]), torch.tensor(b.weights(8, 4, seed=5)).T
    state = {"model": {"a": tied, "b": tied, "c": turned}, "optimizer": {"exp_avg_sq": tied / 99}, "epoch": 3}
    torch.save(state, tmp_path / "m.pt")
    result = torch.load(ws.prune(tmp_path / "m.pt", pattern="2:4").output, weights_only=True)
    for weight in result["model"].values():
        assert ((weight != 0).reshape(-1, 4).sum(dim=1) == 2).all()
    assert result["model"]["a"].data_ptr() == result["model"]["b"].data_ptr()
    assert torch.equal(result["optimizer"]["exp_avg_sq"], tied / 99)
    assert result["epoch"] == 3


@pytest.mark.parametrize("hold", [b.raw, b.typed])
def test_onnx_weights_are_pruned_wherever_they_are_and_nothing_else_changes(hold, tmp_path):
    arrays = b.conv_weights()
    report = ws.prune(b.save(b.everywhere(arrays, hold), tmp_path / "m.onnx"), sparsity=0.4)
    expected = b.everywhere(by_the_rule(arrays, 0.4)[0], hold)
    assert (tmp_path / "m_pruned.onnx").read_bytes() == expected.SerializeToString()
    assert report.weights == 64  # the weight that two nodes share counts once
    assert run(report.output, b.weights(1, 4, 2, 2)).shape == (1, 4, 2, 2)


def test_a_pattern_goes_along_the_axis_that_the_operator_sums_over(tmp_path):
    result = ws.load(ws.prune(conv_then_matmul(tmp_path / "m.onnx"), pattern="2:4", sparsity=0.5).output)
    assert ((result["k"] != 0).sum(axis=1) == 2).all()
    assert ((result["m"] != 0).sum(axis=0) == 2).all()


def test_ops_narrows_the_weights(tmp_path):
    report = ws.prune(conv_then_matmul(tmp_path / "m.onnx"), sparsity=0.5, ops="matmul,Gemm")
    assert [row.name for row in report.tensors] == ["m"]
    assert report.left == {"k": "weight of Conv"}


def test_quantised_weights_are_left_and_the_report_says_so(tmp_path, cli):
    nodes = [
        node("DequantizeLinear", ["q", "s"], ["w"]),
        node("MatMul", ["x", "w"], ["h"]),
        node("MatMul", ["h", "m"], ["y"]),
    ]
    arrays = {"q": np.ones((4, 4), np.int8), "s": np.array(1e-3, np.float32), "m": b.weights(4, 4)}
    path = b.save(b.model(nodes, [b.raw(*item) for item in arrays.items()]), tmp_path / "m.onnx")
    assert "already quantised: 2 tensors" in cli("prune", path, "--sparsity", 0.5).stdout
    np.testing.assert_equal(
        ws.load(tmp_path / "m_pruned.onnx"), arrays | by_the_rule({"m": arrays["m"]}, 0.5)[0]
    )


def test_external_data_is_pruned_without_being_held_in_memory(tmp_path):
    array = np.tile(b.weights(256, 1024), (96, 1))
    proto = b.model([node("MatMul", ["x", "w"], ["y"])], [b.raw("w", array)])
    path = b.save(proto, tmp_path / "m.onnx", location="m.data")
    tracemalloc.start()
    report = ws.prune(path, sparsity=0.25, threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 2
    assert np.count_nonzero(np.fromfile(f"{report.output}.data", np.float32)) == 0.75 * array.size


@pytest.mark.parametrize("flags", [("--sparsity", 0.3), ("--pattern", "2:4")])
def test_nan_weights_are_named_and_nothing_is_written(flags, tmp_path, cli):
    save_file(ARRAYS | {"bad.weight": np.full((4, 4), np.nan, np.float16)}, tmp_path / "m.safetensors")
    outcome = cli("prune", tmp_path / "m.safetensors", *flags)
    assert outcome.status == 1
    assert "'bad.weight' holds NaN" in outcome.stderr
    assert len(list(tmp_path.iterdir())) == 1


def test_a_model_with_nothing_to_prune_says_so(tmp_path, cli):
    outcome = cli("prune", conv_then_matmul(tmp_path / "m.onnx"), "--sparsity", 0.3, "--ops", "Gemm")
    assert outcome.status == 1
    assert "has nothing to prune: no Gemm weight" in outcome.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "how much to prune"),
        ("--percent 30", "give 0.3"),
        ("--sparsity -0.1", "at least 0 and below 1"),
        ("--sparsity nan", "at least 0 and below 1"),
        ("--sparsity 0.3 --percent 0.3", "Give one"),
        ("--sparsity 0.3 --scope layer", "global or tensor"),
        ("--sparsity 0.3 --ops Relu", "'Relu' is no operator with weights"),
        ("--sparsity 0.3 --ops Conv", "is a safetensors file"),
        ("--sparsity 0.3 --pattern 2:4", "a share of 0.5, not 0.3"),
        ("--pattern 4:4", "0 < N < M"),
        ("--pattern 2:4 --channels", "--pattern does not apply"),
        ("--target_dir .", "takes the place of SRC"),
    ],
)
def test_wrong_usage_is_explained(flags, message, path, cli):
    outcome = cli("prune", path, *flags.split())
    assert outcome.status == 2
    assert message in outcome.stderr


def test_a_folder_has_its_conv_weights_pruned_once_and_bad_models_do_not_stop_it(tmp_path, cli):
    original = ws.load(conv_then_matmul(tmp_path / "deep/z.onnx"))
    b.save(b.model([node("Relu", ["x"], ["y"])]), tmp_path / "bare.onnx")
    b.save(b.everywhere(b.conv_weights()), tmp_path / "broken.onnx", location="gone.data")
    (tmp_path / "gone.data").unlink()
    outcome = cli("prune", "--target_dir", tmp_path)
    assert outcome.status == 1
    assert "nothing to prune" in outcome.stdout
    assert "'gone.data', which is missing" in outcome.stdout
    expected = original | by_the_rule({"k": original["k"]}, 0.05)[0]
    np.testing.assert_equal(ws.load(tmp_path / "deep/z_pruned.onnx"), expected)

    (tmp_path / "broken.onnx").unlink()
    files = set(tmp_path.rglob("*"))
    for flags, count in [((), 0), (("--force",), 1)]:
        outcome = cli("prune", "--target_dir", tmp_path, "--json", *flags)
        assert (outcome.status, len(outcome.json["models"])) == (0, count)
    assert set(tmp_path.rglob("*")) == files


def test_two_models_with_one_output_name_are_caught_before_any_work(tmp_path, cli):
    for name in ("a.onnx", "one/m.onnx", "two/m.onnx"):
        conv_then_matmul(tmp_path / "in" / name)
    flags = "--target_dir", tmp_path / "in", "--pruned_saved_dir", tmp_path / "out", "--percent", 0.5
    outcome = cli("prune", *flags)
    assert outcome.status == 1
    assert "would both be written" in outcome.stderr
    assert not (tmp_path / "out").exists()
    (tmp_path / "in/two/m.onnx").unlink()
    assert cli("prune", *flags).status == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a_pruned.onnx", "m_pruned.onnx"]


def test_removing_channels_reports_the_weights_removed(tmp_path, cli):
    nodes = [node("Conv", ["x", "a"], ["h"]), node("Relu", ["h"], ["r"]), node("Conv", ["r", "b"], ["y"])]
    proto = b.model(nodes, [b.raw("a", b.weights(64, 3, 1, 1)), b.raw("b", b.weights(5, 64, 1, 1))])
    proto.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", 1, [1, 3, 2, 2]))
    outcome = cli(
        "prune", b.save(proto, tmp_path / "m.onnx"), "--channels", "--no-calibration", "--sparsity", 0.5
    )
    assert "256 of 512 weights (50.0%)" in outcome.stdout
    assert run(tmp_path / "m_pruned.onnx", b.weights(1, 3, 2, 2)).shape == (1, 5, 2, 2)


def test_removing_channels_needs_a_graph(path):
    with pytest.raises(ws.WeightsmithError, match="weightsmith export"):
        ws.prune(path, sparsity=0.3, channels=True)


@pytest.mark.parametrize("channels", [False, True])
@pytest.mark.parametrize("name", ["out.safetensors", "out.wsz"])
def test_a_name_that_promises_another_format_is_refused(tmp_path, name, channels):
    conv_then_matmul(tmp_path / "m.onnx")
    with pytest.raises(UsageError, match="keeps the source's format, onnx"):
        ws.prune(
            tmp_path / "m.onnx", tmp_path / name, sparsity=0.5, channels=channels, no_calibration=channels
        )
    assert not (tmp_path / name).exists()
