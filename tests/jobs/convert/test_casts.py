"""A cast leaves exact what it would flush to zero, and says so if it ruins a weight."""

import numpy as np
import pytest
import torch

import weightsmith as ws

WEIGHT = np.random.default_rng(0).standard_normal((64, 64), "f") / 10
FIRST = WEIGHT / 1e4
SECOND = FIRST**2


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "state",
    [
        {"fc.exp_avg": FIRST, "fc.exp_avg_sq": SECOND},
        {"state.0.sum": SECOND},
        {"slow.fc.weight": FIRST, "squared.fc.weight": SECOND},
        {"mu.fc.bias": FIRST[0, :8], "nu.fc.bias": SECOND[0, :8]},
    ],
)
def test_optimiser_state_stays_exact_however_it_is_told(tmp_path, state, dtype):
    ws.save({"fc.weight": WEIGHT} | state, tmp_path / "a.safetensors")
    report = ws.convert(tmp_path / "a.safetensors", tmp_path / "b.safetensors", dtype=dtype)
    assert (report.cast, report.unusable) == (["fc.weight"], [])
    assert "optimiser state" in report.notes[0]
    np.testing.assert_equal({name: ws.load(report.output)[name] for name in state}, state)


def test_state_is_known_by_its_file_and_after_its_key_is_gone(tmp_path):
    ws.save({"0": FIRST}, tmp_path / "optimizer.pt")
    ws.save({"optimizer.0": FIRST}, tmp_path / "last.pt")
    for name, key in ("optimizer.pt", None), ("last.pt", "optimizer"):
        ws.convert(tmp_path / name, tmp_path / "b.npz", dtype="float16", key=key, force=True)
        np.testing.assert_array_equal(np.load(tmp_path / "b.npz")["0"], FIRST)


def test_state_may_be_widened(tmp_path):
    ws.save({"fc.exp_avg": FIRST}, tmp_path / "a.npz")
    assert ws.convert(tmp_path / "a.npz", tmp_path / "b.npz", dtype="float64").cast == ["fc.exp_avg"]


def test_only_variances_that_would_be_flushed_stay_exact(tmp_path):
    tensors = {"a.running_var": np.float32([1e-9, 1, 2]), "b.running_var": np.float32([0, 1, 2]), "c": SECOND}
    ws.save(tensors, tmp_path / "a.npz")
    assert ws.convert(tmp_path / "a.npz", tmp_path / "b.npz", dtype="float16").cast == ["b.running_var"]
    np.testing.assert_equal(dict(np.load(tmp_path / "b.npz")), tensors)


def test_a_format_of_float16_alone_refuses_state(tmp_path):
    ws.save({"fc.weight": WEIGHT, "fc.exp_avg_sq": SECOND}, tmp_path / "a.npz")
    with pytest.raises(ws.WeightsmithError, match=r"'fc\.exp_avg_sq' is optimiser state.*--exclude"):
        ws.convert(tmp_path / "a.npz", tmp_path / "b", format="cpm")


@pytest.mark.parametrize(("dtype", "factor"), [("float16", 1e-8), ("float8_e4m3fn", 1e-3)])
def test_a_cast_that_erases_a_weight_gives_status_3(cli, tmp_path, dtype, factor):
    ws.save({"sound.weight": WEIGHT, "faint.weight": WEIGHT * factor}, tmp_path / "a.safetensors")
    outcome = cli("convert", tmp_path / "a.safetensors", "-o", tmp_path / "b.pt", "--dtype", dtype, "--json")
    assert (outcome.status, outcome.json["passed"], list(outcome.json["hurt"])) == (
        3,
        False,
        ["faint.weight"],
    )
    assert not torch.load(tmp_path / "b.pt")["faint.weight"].float().any()


def test_rounding_moments_spares_a_pair_whose_second_has_underflowed(tmp_path):
    state = {"a.exp_avg": np.float16(FIRST), "a.exp_avg_sq": np.float16(SECOND)}
    state |= {"b.exp_avg": np.float16(WEIGHT / 4), "b.exp_avg_sq": np.float16(WEIGHT**2 + 0.01)}
    ws.save(state, tmp_path / "a.safetensors")
    report = ws.pack(tmp_path / "a.safetensors", optimizer_bits=12)
    assert sorted(report.optimizer.rounded) == ["b.exp_avg", "b.exp_avg_sq"]
    np.testing.assert_array_equal(ws.load(report.output)["a.exp_avg"], state["a.exp_avg"])
