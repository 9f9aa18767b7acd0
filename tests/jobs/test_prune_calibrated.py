import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

import weightsmith as ws
from tests.onnx.building import Builder, run
from tests.torch.tiny_language_model import save_language_model, save_text
from weightsmith.core.errors import InputError, OutputError


def images(count, seed):
    """Channels that say much the same, as in real data."""
    mixing = np.random.default_rng(0).normal(size=(3, 8))
    sources = np.random.default_rng(seed).normal(size=(count, 3, 4, 4))
    return np.float32(np.einsum("nshw,sc->nchw", sources, mixing) + 1)


def network():
    """A residual, a grouped, a depthwise and a flattening layer, and both layouts of a matrix."""
    b = Builder({"x": ["n", 8, 4, 4]})
    stream = b.node("Relu", b.conv("x", 8, 32, name="stem"))
    branch = b.node("Relu", b.conv(stream, 32, 32, kernel=3, name="wide"))
    branch = b.conv(b.conv(branch, 32, 32, group=32, kernel=3), 32, 32, group=2, name="grouped")
    flat = b.node("Flatten", b.node("Relu", b.conv(b.node("Add", stream, branch), 32, 16)))
    hidden = b.node("Relu", b.node("Gemm", flat, b.weight(32, 256), b.weight(32), transB=1))
    product = b.node("MatMul", hidden, b.weight(32, 12, name="head"))
    return b.model(b.node("Add", product, b.weight(12, name="head_bias")))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("calibrated")
    onnx.save(network(), home / "model.onnx")
    np.savez(home / "x.npz", x=images(600, 1))
    ws.calibrate(home / "model.onnx", home / "stats", inputs=home / "x.npz")
    return home


def drift(path):
    expected, actual = (run(model, x=images(200, 2))[0] for model in (network(), onnx.load(path)))
    return np.square(actual - expected).mean()


def tensors(path):
    return {each.name: numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer}


@pytest.mark.parametrize(
    "options",
    [
        {"sparsity": 0.6},
        {"sparsity": 0.6, "scope": "tensor"},
        {"pattern": "2:4"},
        {"sparsity": 0.3, "channels": True},
    ],
    ids=str,
)
def test_statistics_cut_the_drift_on_other_inputs(home, tmp_path, options):
    ws.prune(home / "model.onnx", tmp_path / "plain.onnx", no_calibration="channels" in options, **options)
    report = ws.prune(home / "model.onnx", tmp_path / "fitted.onnx", calibration=home / "stats", **options)
    assert drift(tmp_path / "fitted.onnx") < drift(tmp_path / "plain.onnx") / 4
    assert report.corrected_biases
    assert not report.uncalibrated


@pytest.mark.parametrize("options", [{"sparsity": 0.5, "channels": True}, {"sparsity": 0.8}], ids=str)
def test_a_batch_norm_after_a_layer_without_bias_keeps_the_outputs_mean(home, tmp_path, options):
    b = Builder({"x": ["n", 8, 4, 4]})
    product = b.node("Conv", b.node("Relu", b.conv("x", 8, 32)), b.weight(16, 32, 1, 1, name="last"))
    norm = b.weight(16, low=0.5), b.weight(16), b.weight(16, name="mean"), b.weight(16, low=0.5)
    onnx.save(model := b.model(b.node("BatchNormalization", product, *norm)), tmp_path / "a.onnx")
    ws.calibrate(tmp_path / "a.onnx", tmp_path / "stats", inputs=home / "x.npz")
    options = options if "channels" in options else options | {"include": ["last", "mean"]}
    report = ws.prune(tmp_path / "a.onnx", tmp_path / "b.onnx", calibration=tmp_path / "stats", **options)
    assert report.corrected_biases == ["mean"]
    before, after = (run(each, x=images(600, 1))[0] for each in (model, onnx.load(tmp_path / "b.onnx")))
    np.testing.assert_allclose(after.mean(axis=(0, 2, 3)), before.mean(axis=(0, 2, 3)), atol=1e-4)


def test_the_report_counts_the_zeros_in_the_file(cli, home, tmp_path):
    command = "prune", home / "model.onnx", "--sparsity", 0.5, "--calibration", home / "stats"
    report = cli(*command, "-o", tmp_path / "a.onnx", "--json").json
    zeros = {name: np.count_nonzero(values == 0) for name, values in tensors(tmp_path / "a.onnx").items()}
    assert sum(zeros.values()) == report["weights_removed"] == report["weights"] // 2
    assert all(zeros[row["name"]] == row["zeroed"] for row in report["tensors"])
    assert "shared by sensitivity" in cli(*command, "-o", tmp_path / "b.onnx").stdout


def test_a_pattern_runs_along_each_input_axis(home, tmp_path):
    ws.prune(home / "model.onnx", tmp_path / "a.onnx", pattern="2:4", calibration=home / "stats")
    pruned = tensors(tmp_path / "a.onnx")
    for name, axis in (("wide", 1), ("grouped", 1), ("head", 0)):
        assert (np.count_nonzero(np.moveaxis(pruned[name], axis, -1).reshape(-1, 4), axis=1) == 2).all()


@pytest.mark.parametrize(
    "options", [{"sparsity": 0.5, "exclude": ["head_bias", "stem"]}, {"sparsity": 0}], ids=str
)
def test_what_is_not_pruned_stays_exact(home, tmp_path, options):
    ws.prune(home / "model.onnx", tmp_path / "a.onnx", calibration=home / "stats", **options)
    before, after = tensors(home / "model.onnx"), tensors(tmp_path / "a.onnx")
    assert all(np.array_equal(before[name], after[name]) for name in options.get("exclude", before))


@pytest.mark.parametrize("channels", [False, True])
def test_statistics_of_other_weights_are_refused(home, tmp_path, channels):
    other = ws.prune(home / "model.onnx", tmp_path / "other.onnx", sparsity=0.1, include="wide").output
    with pytest.raises(InputError, match="'wide' differs"):
        ws.prune(other, sparsity=0.3, channels=channels, calibration=home / "stats")


def test_the_statistics_are_never_replaced(home):
    with pytest.raises(OutputError):
        ws.prune(home / "model.onnx", home / "stats", sparsity=0.5, calibration=home / "stats", force=True)


@pytest.mark.parametrize(("channels", "kept"), [(False, 256), (True, 512)])
def test_a_layer_without_statistics_is_zeroed_by_magnitude_but_keeps_its_channels(tmp_path, channels, kept):
    b = Builder({"x": ["n", 8, 4, 4]})
    unseen = b.node("Log", b.node("Neg", b.node("Exp", b.conv("x", 8, 32))))  # NaN, whatever the input
    onnx.save(b.model(b.node("ConvTranspose", unseen, b.weight(32, 4, 2, 2, name="up"))), tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", x=images(1, 1))
    stats = ws.calibrate(tmp_path / "m.onnx", inputs=tmp_path / "x.npz").output
    report = ws.prune(tmp_path / "m.onnx", sparsity=0.5, channels=channels, calibration=stats)
    assert (list(report.uncalibrated), np.count_nonzero(tensors(report.output)["up"])) == (["up"], kept)


def test_a_language_model_keeps_its_dtype_and_drifts_less(tmp_path):
    model = save_language_model(tmp_path / "model", torch.bfloat16)
    save_text(tmp_path / "seen", 2048), save_text(tmp_path / "unseen", 512, seed=1)
    stats = ws.calibrate(model, text=tmp_path / "seen").output
    reports = [
        ws.compare(
            model,
            ws.prune(model, tmp_path / name, sparsity=0.5, calibration=known).output,
            text=tmp_path / "unseen",
        )
        for name, known in (("plain", None), ("fitted", stats))
    ]
    plain, fitted = (report.run.outputs[0].kl for report in reports)
    assert (fitted < plain, {each.dtype_b for each in reports[1].tensors}) == (True, {"bfloat16"})
