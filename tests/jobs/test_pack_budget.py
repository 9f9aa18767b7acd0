import numpy as np
import onnx
import pytest
import torch

import weightsmith as ws
from tests.onnx.building import Builder, linear, run
from tests.torch.tiny_language_model import save_language_model, save_text

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.normal(size=(128, 96)) / 8
MIXING = RANDOM.normal(size=(128, 128)) * 0.9 ** np.arange(128)[:, None]
SEEN, UNSEEN = np.float32(RANDOM.normal(size=(2, 1000, 128)) @ MIXING)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(linear(WEIGHT), "m.onnx")
    np.savez("seen.npz", x=SEEN)
    np.savez("unseen.npz", x=UNSEEN[:200])
    return tmp_path


def outputs_of(archive):
    ws.unpack(archive, "unpacked.onnx", force=True)
    return torch.tensor(run(onnx.load("unpacked.onnx"), x=UNSEEN[:200])[0]), torch.tensor(
        UNSEEN[:200] @ WEIGHT
    )


def kl_of(archive):
    actual, expected = (torch.distributions.Categorical(logits=each) for each in outputs_of(archive))
    return torch.distributions.kl_divergence(expected, actual).mean().item()


def test_the_archive_only_just_meets_the_budget_and_statistics_shrink_it(cli, home):
    ws.calibrate("m.onnx", "stats", inputs="seen.npz")
    command = "pack", "m.onnx", "--budget", "kl=0.002", "--inputs", "unseen.npz", "-o"
    plain = cli(*command, "plain.wsz", "--json").json
    outcome = cli(*command, "calibrated.wsz", "--calibration", "stats")
    assert (plain["passed"], outcome.status, "kl=0.002" in outcome.stdout) == (True, 0, True)
    assert plain["search"]["run"]["outputs"][0]["kl"] == pytest.approx(kl_of("plain.wsz"), 1e-3)
    assert all(0.0016 < kl_of(name) <= 0.002 for name in ("plain.wsz", "calibrated.wsz"))
    assert (
        (home / "calibrated.wsz").stat().st_size
        < (home / "plain.wsz").stat().st_size
        == plain["output_bytes"]
    )


def test_outputs_that_are_no_distribution_take_a_budget_on_error(cli, home):
    onnx.save(linear(WEIGHT, output="embedding"), "m.onnx")
    command = "pack", "m.onnx", "-o", "m.wsz", "--inputs", "unseen.npz", "--budget"
    assert (cli(*command, "kl=0.01").status, (home / "m.wsz").exists()) == (2, False)
    assert cli(*command, "error=0.01").status == 0
    actual, expected = outputs_of("m.wsz")
    assert 0.009 < (actual - expected).norm() / expected.norm() <= 0.01


def test_a_budget_that_nothing_meets_exits_with_3_and_gives_the_nearest(cli, home):
    outcome = cli(
        "pack", "m.onnx", "-o", "m.wsz", "--budget", "error=1e-20", "--inputs", "unseen.npz", "--json"
    )
    search = outcome.json["search"]
    assert (outcome.status, outcome.json["passed"]) == (3, False)
    assert 1 < search["spent"] == min(each["spent"] for each in search["tried"])
    assert kl_of("m.wsz") < 1e-8


def test_a_base_is_found_from_where_the_archive_ends_up(home):
    onnx.save(linear(WEIGHT * 1.01), "base.onnx")
    ws.pack("m.onnx", "m.wsz", base="base.onnx", budget="kl=0.002", inputs="unseen.npz")
    assert kl_of("m.wsz") <= 0.002


@pytest.mark.parametrize("part", ["", "model.safetensors"])
def test_a_language_model_meets_a_budget_on_text(tmp_path, part):
    model = save_language_model(tmp_path / "model", torch.bfloat16)
    save_text(text := tmp_path / "text", 256)
    report = ws.pack(model / part, tmp_path / "m.wsz", budget="kl=0.01", text=text)
    check = ws.compare(model, tmp_path / "m.wsz", budget="kl=0.01", text=text)
    assert (report.passed, check.passed, check.run.outputs) == (True, True, report.search.run.outputs)


@pytest.mark.parametrize(
    "flags",
    [
        "--budget kl=1",
        "--budget loss=1 --inputs unseen.npz",
        "--budget kl=1 --inputs unseen.npz --bits 4",
        "--budget kl=1 --inputs unseen.npz --scale 4",
        "--inputs unseen.npz",
        "--bits 4 --inputs unseen.npz",
    ],
)
def test_options_that_do_not_go_together_are_wrong_usage(cli, home, flags):
    assert cli("pack", "m.onnx", *flags.split()).status == 2


def test_a_model_without_weights_is_refused(cli, home):
    builder = Builder({"x": ["n", 128]})
    onnx.save(builder.model(builder.node("Relu", "x")), "m.onnx")
    outcome = cli("pack", "m.onnx", "--budget", "kl=1", "--inputs", "unseen.npz")
    assert (outcome.status, "no weight" in outcome.stderr) == (1, True)


@pytest.mark.parametrize(("bits", "status"), [(1, 3), (4, 0)])
def test_statistics_show_when_calibrated_rounding_is_ruinous(cli, home, bits, status):
    onnx.save(linear(weight := np.random.default_rng(1).normal(size=(128, 256))), "m.onnx")
    np.savez("white.npz", x=(x := np.random.default_rng(2).standard_normal((2000, 128), "f")))
    ws.calibrate("m.onnx", "stats", inputs="white.npz")
    outcome = cli("pack", "m.onnx", "--bits", bits, "--calibration", "stats", "-o", "a.wsz", "--json")
    (rounded,) = ws.load("a.wsz").values()
    error = np.linalg.norm(x @ (rounded - weight)) / np.linalg.norm(x @ weight)
    assert (outcome.status, bool(outcome.json["rounding"]["hurt"]), error > 0.5) == (
        status,
        *[status == 3] * 2,
    )
