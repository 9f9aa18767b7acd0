from pathlib import Path

import numpy as np
import onnx
import pytest

import weightsmith as ws
from tests.onnx.building import run
from tests.onnx.precision.models import branching, correlated, perceptron, upsampling
from weightsmith.core.errors import NothingToDoError

X = correlated(200, 64)
NOISE = 10 * np.random.default_rng(0).standard_normal((200, 64), np.float32)  # which no few weights explain
MODEL = perceptron((64, 128, 128, 16), output="hidden")


@pytest.fixture
def prune(tmp_path):
    def call(model=MODEL, x=X, **options):
        onnx.save(model, tmp_path / "m.onnx")
        np.savez(tmp_path / "x.npz", x=x)
        return ws.prune(
            tmp_path / "m.onnx", **{"inputs": tmp_path / "x.npz", "force": True, "threads": 1} | options
        )

    return call


def error_of(report, model=MODEL, x=X[3::4]):
    expected, actual = run(model, x=x)[0], run(onnx.load(report.output), x=x)[0]
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("how", [{"sparsity": 0.5}, {"sparsity": 0.5, "channels": True}, {"pattern": "2:4"}])
def test_it_calibrates_by_itself_and_reports_the_error_of_the_file_on_other_samples(prune, how):
    plain = error_of(prune(no_calibration=True, **how))
    report = prune(**how)
    assert report.run.samples == 50
    assert report.run.outputs[0].relative_error == pytest.approx(error_of(report), rel=1e-3)
    assert error_of(report) < plain / 2


@pytest.mark.parametrize("group", [1, 2])
@pytest.mark.parametrize("how", [{"sparsity": 0.5}, {"sparsity": 0.5, "channels": True}, {"pattern": "2:4"}])
def test_a_transposed_convolution_is_refitted(prune, group, how):
    model, x = upsampling(group), correlated(16, 4, 8, 8)
    plain = error_of(
        prune(model, x, no_calibration=True, include=None if "channels" in how else "ConvTranspose*", **how),
        model,
        x,
    )
    report = prune(model, x, include=None if "channels" in how else "ConvTranspose*", **how)
    assert report.uncalibrated == {}
    assert error_of(report, model, x) < plain / 2


@pytest.mark.parametrize("group", [1, 2])
def test_a_transposed_convolution_packs_better_with_statistics(prune, tmp_path, group):
    model, x = upsampling(group), correlated(16, 4, 8, 8)
    prune(model, x, sparsity=0)
    stats = ws.calibrate(tmp_path / "m.onnx", inputs=tmp_path / "x.npz").output
    plain, fitted = (
        error_of(
            ws.unpack(
                ws.pack(tmp_path / "m.onnx", bits=6, calibration=known, force=True).output,
                tmp_path / "out.onnx",
                force=True,
            ),
            model,
            x,
        )
        for known in (None, stats)
    )
    assert fitted < plain / 1.5


@pytest.mark.parametrize("channels", [False, True])
def test_a_budget_finds_the_most_that_can_go(prune, channels):
    report = prune(budget="error=0.1", channels=channels)
    assert error_of(report) <= 0.1
    assert error_of(prune(sparsity=round(report.sparsity + 0.01, 2), channels=channels)) > 0.1
    assert prune(budget="error=0.1", channels=channels, sparsity=0.125).sparsity == 0.125


def test_a_budget_may_be_the_users_own_function(prune, tmp_path):
    def same_signs(original, pruned):
        assert original["hidden"].shape == (50, 16)
        return np.mean(np.sign(original["hidden"]) == np.sign(pruned["hidden"])) >= 0.97

    report = prune(budget=same_signs)
    outputs = [{"hidden": run(model, x=X[3::4])[0]} for model in (MODEL, onnx.load(report.output))]
    assert (same_signs(*outputs), report.budget, report.sparsity > 0.3) == (True, "same_signs", True)
    files = {"inputs": tmp_path / "x.npz"}
    assert (
        ws.quantize(tmp_path / "m.onnx", precision="int4", budget=same_signs, **files).budget == "same_signs"
    )
    assert ws.compare(tmp_path / "m.onnx", report.output, budget=lambda a, b: False, **files).passed is False
    with pytest.raises(ws.UsageError, match="True or False"):
        prune(budget=lambda original, pruned: 0.5)
    with pytest.raises(ws.UsageError, match="Only prune, quantize and compare"):
        ws.pack(tmp_path / "m.onnx", budget=same_signs, **files)


@pytest.mark.parametrize("flags", [[], ["--channels"], ["--pattern", "2:4"]])
def test_a_budget_that_only_the_original_meets_writes_nothing(prune, cli, tmp_path, flags):
    prune(sparsity=0.1)
    result = cli(
        "prune",
        tmp_path / "m.onnx",
        "-o",
        tmp_path / "out.onnx",
        "--inputs",
        tmp_path / "x.npz",
        "--budget",
        "error=1e-9",
        *flags,
    )
    assert (result.status, (tmp_path / "out.onnx").exists()) == (3, False)


@pytest.mark.parametrize("channels", [False, True])
@pytest.mark.parametrize(("sparsity", "passed"), [(0.05, None), (0.995, False)])
def test_a_result_whose_outputs_are_ruined_does_not_pass(prune, channels, sparsity, passed):
    report = prune(x=NOISE, sparsity=sparsity, channels=channels)
    assert (report.passed, error_of(report, x=NOISE[3::4]) > 0.5) == (passed, passed is False)
    assert any("'hidden' is no longer like" in reason for reason in report.unusable) == (passed is False)


def test_a_budget_that_is_met_says_what_is_acceptable(prune):
    report = prune(x=NOISE, sparsity=0.995, budget="error=10")
    assert error_of(report, x=NOISE[3::4]) > 0.5
    assert (report.passed, report.unusable) == (True, [])


def test_a_budget_on_kl_does_not_excuse_an_output_that_it_leaves_unbounded(prune):
    model = perceptron((64, 128, 128, 16), output="hidden")
    model.graph.node.append(onnx.helper.make_node("Identity", ["hidden"], ["logits"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("logits", 1, ["n", 16]))
    report = prune(model, sparsity=0.995, budget="kl=1000")
    assert (report.passed, [reason.split()[1] for reason in report.unusable]) == (False, ["'hidden'"])


def test_channels_go_only_with_data_or_the_word_to_do_without(prune, tmp_path):
    with pytest.raises(ws.UsageError, match=r"--inputs or --calibration, or --no-calibration"):
        prune(inputs=None, channels=True, sparsity=0.3)
    assert not (tmp_path / "m_pruned.onnx").exists()
    unmeasured = prune(inputs=None, channels=True, sparsity=0.3, no_calibration=True)
    written = Path(unmeasured.output).read_bytes()
    measured = prune(channels=True, sparsity=0.3, no_calibration=True)
    assert (measured.calibration, measured.run.samples) == (None, 50)
    assert Path(measured.output).read_bytes() == written


@pytest.mark.parametrize("options", [{"calibration": "m.stats"}, {"inputs": None}])
def test_no_calibration_is_refused_where_it_contradicts_or_means_nothing(prune, options):
    with pytest.raises(ws.UsageError, match="--no-calibration"):
        prune(sparsity=0.3, no_calibration=True, **options)


def test_a_ruined_model_in_a_target_dir_gives_status_3(prune, cli, tmp_path):
    prune(sparsity=0.1)
    flags = "--ops", "MatMul,Gemm", "--percent", 0.995, "--force", "-q"
    outcome = cli("prune", "--target_dir", tmp_path, *flags)
    assert outcome.status == 3
    assert "m_pruned.onnx: Ruined" in outcome.stderr


def test_a_folder_and_external_data_come_out_whole(tmp_path):
    (folder := tmp_path / "model").mkdir()
    onnx.save(perceptron(), folder / "m.onnx", save_as_external_data=True, location="weights")
    (folder / "config.json").write_text("{}")
    np.savez(tmp_path / "x.npz", x=X)
    report = ws.prune(folder, tmp_path / "out", sparsity=0.5, inputs=tmp_path / "x.npz")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["config.json", "m.onnx", "weights"]
    alone = ws.prune(folder / "m.onnx", tmp_path / "one.onnx", sparsity=0.5, inputs=tmp_path / "x.npz")
    assert ws.compare(report.output, alone.output).identical


def test_layers_in_a_branch_are_given_as_the_reason_that_no_channel_goes(prune):
    with pytest.raises(NothingToDoError, match="lie inside the If"):
        prune(branching(), inputs=None, no_calibration=True, channels=True, sparsity=0.5)
