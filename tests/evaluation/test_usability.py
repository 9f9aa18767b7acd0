"""A result that is unfit to use says so everywhere, and gives exit status 3."""

import numpy as np
import onnx
import pytest

import weightsmith as ws
from tests.onnx.building import Builder
from weightsmith.evaluation.outputs import NOT_FINITE, OutputDifference
from weightsmith.evaluation.usability import unusable

RANDOM = np.random.default_rng(0)
SOUND = {f"{name}.weight": RANDOM.normal(size=(128, 128)).astype(np.float32) for name in "abc"}
FAINT = {"faint.weight": (1e-4 * RANDOM.normal(size=(16, 16))).astype(np.float32)}
COMMANDS = [
    ("pack", "--scale", 256),
    ("quantize", "--scale", 256),
    ("prune", "--sparsity", 0.5),
]


@pytest.fixture
def frail(tmp_path):
    (tmp_path / "in").mkdir()
    ws.save(SOUND, tmp_path / "in/sound.safetensors")
    ws.save(SOUND | FAINT, source := tmp_path / "in/frail.safetensors")
    return source


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("flags", [[], ["-q"], ["--json"]])
def test_a_ruined_tensor_gives_status_3_and_a_line_on_stderr(frail, cli, command, flags):
    outcome = cli(*command, frail, *flags)
    (line,) = outcome.stderr.splitlines()
    assert outcome.status == 3
    assert "is unusable. Ruined: 1 tensor, faint.weight" in line
    assert len(list(frail.parent.iterdir())) == 3
    if flags == ["--json"]:
        assert outcome.json["passed"] is False
    elif not flags:
        assert outcome.stdout.splitlines()[1] == line.removeprefix("Error: ")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_batch_names_the_unusable_item_and_fails_again_when_it_is_skipped(frail, tmp_path, cli, command):
    first, again = (cli(*command, frail.parent, "--out-dir", tmp_path / "out", "--json") for _ in range(2))
    assert (first.status, again.status, again.json["skipped"]) == (3, 3, 2)
    assert "faint.weight" in first.stderr
    for outcome in (first, again):
        assert str(frail) in outcome.stderr
        assert "sound" not in outcome.stderr


def test_a_survey_writes_no_model_and_so_only_notes_a_ruined_tensor(frail, cli):
    outcome = cli("survey", frail, "--scale", 256)
    assert (outcome.status, outcome.stderr) == (0, "")
    assert f"Ruined: 1 tensor, {frail}:faint.weight" in outcome.stdout


def test_pruning_that_erases_every_tensor_alike_is_unusable(frail):
    report = ws.prune(frail.with_stem("sound"), sparsity=0.99)
    assert (report.passed, set(report.hurt)) == (False, set(SOUND))


@pytest.mark.parametrize(
    ("kl", "bits", "is_unusable"),
    [
        (0.55, 8.5, True),
        (0.55, 5.5, True),
        (0.55, 4.5, False),
        (1.1, 2, True),
        (0.9, None, False),
        (0.2, 16, True),
        (0.05, 16, False),
        (np.nan, 2, True),
    ],
)
def test_the_limit_on_kl_falls_as_the_bits_rise(kl, bits, is_unusable):
    output = OutputDifference(name="logits", relative_error=0.01, kl=kl, top1_agreement=0.9)
    assert bool(unusable(outputs=[output], bits=bits)) == is_unusable


@pytest.mark.parametrize(
    ("figures", "bits", "is_unusable"),
    [
        ({"relative_error": 0.3}, 7, False),
        ({"relative_error": 0.3}, 16, True),
        ({"relative_error": 0.6}, 4, True),
        ({"relative_error": 0.1, "centred_error": 1.0}, 4, True),
        ({"relative_error": np.nan}, 4, True),
        ({"problem": NOT_FINITE}, 4, True),
    ],
)
def test_other_outputs_are_held_to_their_relative_error(figures, bits, is_unusable):
    assert bool(unusable(outputs=[OutputDifference(name="y", **figures)], bits=bits)) == is_unusable


@pytest.mark.parametrize(
    "command",
    [*COMMANDS, ("pack", "--bits", 2), ("prune", "--sparsity", 0.95), ("prune", "--pattern", "1:4")],
)
def test_ordinary_results_raise_no_alarm(tmp_path, cli, command):
    ws.save(SOUND, source := tmp_path / "m.safetensors")
    outcome = cli(*command, source)
    assert (outcome.status, outcome.stderr) == (0, "")


def test_weights_that_are_all_half_wrong_are_hurt(tmp_path):
    ws.save({"fc.weight": np.random.default_rng(0).standard_normal((256, 256), "f")}, tmp_path / "m.npz")
    report = ws.pack(tmp_path / "m.npz", bits=1)
    assert (report.passed, list(report.rounding.hurt)) == (False, ["fc.weight"])


def test_a_large_error_that_calibration_chose_raises_no_alarm(tmp_path):
    b = Builder({"x": ["n", 64]})
    faint = b.node("Mul", b.node("MatMul", "x", b.weight(64, 64, name="faint")), b.constant(np.float32(1e-4)))
    onnx.save(b.model(b.node("Add", b.node("MatMul", "x", b.weight(64, 64)), faint)), tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", x=np.random.default_rng(1).normal(size=(256, 64)).astype(np.float32))
    ws.calibrate(tmp_path / "m.onnx", tmp_path / "stats", inputs=tmp_path / "x.npz")
    rounding = ws.pack(tmp_path / "m.onnx", bits=3, calibration=tmp_path / "stats").rounding
    assert rounding.tensors[0].relative_error > 0.9
    assert rounding.hurt == {}


def test_moments_that_also_rounds_to_zero_are_hurt(tmp_path):
    squares = np.random.default_rng(1).normal(size=(128, 128)).astype(np.float32) ** 4
    ws.save(SOUND | {"state.0.exp_avg_sq": squares, "state.0.step": np.float32(1e6)}, tmp_path / "m.pt")
    rounding = ws.pack(tmp_path / "m.pt", bits=4.5, also="state").rounding
    assert list(rounding.hurt) == ["state.0.exp_avg_sq"]
    assert list(rounding.left) == ["state.0.step"]


def test_variances_that_became_zero_are_hurt_though_their_error_is_small(tmp_path):
    variances = np.where(np.arange(64) < 16, 1, 1e-4).astype(np.float32)
    ws.save(SOUND | {"bn.running_var": variances}, tmp_path / "m.safetensors")
    report = ws.quantize(tmp_path / "m.safetensors", scale=256)
    assert max(row.relative_error for row in report.tensors) < 0.01
    assert report.hurt == {"bn.running_var": "75.0% of its values became 0"}


def test_a_faint_bias_and_a_few_dead_channels_raise_no_alarm(tmp_path):
    faint = {
        "key.bias": np.full(64, -1e-4, np.float32),
        "bn.running_var": np.float32([1e-3] * 4 + [0.3] * 60),
    }
    ws.save(SOUND | faint, tmp_path / "m.safetensors")
    assert ws.quantize(tmp_path / "m.safetensors", scale=256).unusable == []
