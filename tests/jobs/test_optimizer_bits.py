"""Rounding an optimiser's state, as real optimisers leave it."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import weightsmith as ws
from tests.archive import reference
from tests.archive.models import contents, saved
from weightsmith.core.dtypes import DTYPES
from weightsmith.steps.selection.optimizer_state import keep_mantissa


def network(width=96):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(80, width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 80))


def train(model, optimizer, steps):
    for step in steps:
        tokens = torch.randint(60, (2, 64), generator=torch.Generator().manual_seed(step))  # 20 never occur
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens[0]), (tokens[0] + tokens[1] % 3) % 80).backward()
        optimizer.step()


def checkpoint(folder, make=torch.optim.AdamW, steps=60, width=96):
    optimizer = make((model := network(width)).parameters())
    train(model, optimizer, range(steps))
    folder.mkdir(parents=True)
    ws.save(model.state_dict(), folder / "model.safetensors")
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    torch.save({"cpu": torch.get_rng_state()}, folder / "rng_state.pth")
    return folder


def resumed(folder):
    optimizer = torch.optim.AdamW((model := network()).parameters())
    model.load_state_dict(ws.load(folder / "model.safetensors", framework="torch"))
    optimizer.load_state_dict(torch.load(folder / "optimizer.pt"))
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    train(model, optimizer, range(60, 110))
    return start, nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("amsgrad", [False, True])
def test_moments_keep_their_bounds_and_all_else_is_exact(tmp_path, amsgrad):
    source = checkpoint(tmp_path / "a", lambda weights: torch.optim.AdamW(weights, amsgrad=amsgrad))
    report = ws.pack(source, optimizer_bits=4.5)
    ws.unpack(report.output, tmp_path / "b")
    state = report.optimizer
    assert report.lossy
    assert 4 < state.bits_per_value <= 4.5
    assert set(state.left.values()) == {"counter or single value", "no moment of Adam's"}
    for name in ("model.safetensors", "rng_state.pth"):
        assert contents(source / name) == contents(tmp_path / "b" / name)
    before, after = (torch.load(each / "optimizer.pt") for each in (source, tmp_path / "b"))
    assert before["param_groups"] == after["param_groups"]
    for old, new in zip(before["state"].values(), after["state"].values(), strict=True):
        assert old["step"] == new["step"]
        for second in old.keys() - {"step", "exp_avg"}:
            assert ((new[second] - old[second]).abs() <= state.second_moment_error * old[second]).all()
            assert not torch.equal(new[second], old[second])
        half_step = state.first_moment_step / 2 * new["exp_avg_sq"].sqrt()
        assert ((new["exp_avg"] - old["exp_avg"]).abs() <= 1.001 * half_step).all()


def test_a_resumed_run_stays_near_the_undisturbed_one_and_nearer_with_more_bits(tmp_path):
    start, end = resumed(source := checkpoint(tmp_path / "a"))
    drifts = []
    for bits in (4.5, 7):
        ws.unpack(ws.pack(source, optimizer_bits=bits, force=True).output, tmp_path / str(bits))
        drifts.append((resumed(tmp_path / str(bits))[1] - end).norm() / (end - start).norm())
    assert 0 < 3 * drifts[1] < drifts[0] < 0.04


def test_it_goes_with_bits_and_a_base_and_the_specification_decodes_it(tmp_path):
    first, second = (checkpoint(tmp_path / str(steps), steps=steps, width=24) for steps in (30, 35))
    base = ws.pack(first, bits=9, optimizer_bits=6).output
    report = ws.pack(second, bits=9, optimizer_bits=6, base=base)
    assert report.rounding.bits_per_value <= 9
    assert not any("exp_avg" in name for name in report.rounding.left)
    assert (
        report.optimizer.first_moment_step
        < ws.pack(second, tmp_path / "alone.wsz", optimizer_bits=6).optimizer.first_moment_step
    )
    ws.unpack(report.output, tmp_path / "out")
    files = reference.decode_archive(contents(base))
    assert reference.decode_archive(contents(report.output), files.values()) == contents(tmp_path / "out")


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9),
        torch.optim.RMSprop,
        torch.optim.Adamax,
        torch.optim.Adafactor,
        lambda weights: transformers.optimization.Adafactor(weights, 1e-5, beta1=0.9, relative_step=False),
    ],
)
def test_other_optimisers_stay_exact_and_are_listed(tmp_path, make):
    report = ws.pack(source := checkpoint(tmp_path / "a", make, steps=5), optimizer_bits=4.5)
    assert ws.verify(report.output, against=source).passed
    assert (report.lossy, report.optimizer.rounded) == (False, [])
    assert len(report.optimizer.left) > 5
    assert "had no effect" in " ".join(report.notes)


def test_moments_under_other_names_are_found_and_those_with_nan_stay(tmp_path):
    rng, tensors = np.random.default_rng(0), {}
    for layer in "abc":
        tensors[f"{layer}.m"], tensors[f"{layer}.v"] = rng.normal(size=(2, 64, 64)).astype(np.float32) / 100
        tensors[f"{layer}.v"] = tensors[f"{layer}.v"] ** 2 + 1e-3
    tensors["c.m"][3, 3] = np.nan
    report = ws.pack(saved(tensors, tmp_path / "optimizer.safetensors"), optimizer_bits=5)
    assert sorted(report.optimizer.rounded) == ["a.m", "a.v", "b.m", "b.v"]
    assert "NaN" in report.optimizer.left["c.v"]
    np.testing.assert_array_equal(ws.load(report.output)["c.m"], tensors["c.m"])


@pytest.mark.parametrize(("bits", "status"), [("0", 2), ("nan", 2), ("0.1", 1)])
def test_a_size_that_cannot_be_is_refused(cli, tmp_path, bits, status):
    assert cli("pack", checkpoint(tmp_path / "a", steps=5), "--optimizer-bits", bits).status == status
    assert not (tmp_path / "a.wsz").exists()


@given(
    st.sampled_from(["float16", "bfloat16", "float32", "float64"]), st.integers(0, 12), st.integers(0, 2**32)
)
def test_a_second_moment_never_becomes_zero_or_infinite(name, bits, seed):
    dtype = DTYPES[name]
    infinity = int(np.array(np.inf, dtype).view(f"u{dtype.itemsize}"))
    words = [0, 1, infinity - 1, *np.random.default_rng(seed).integers(infinity, size=200)]
    values = np.array(words, f"u{dtype.itemsize}").view(dtype)
    exact, rounded = values.astype(np.float64), keep_mantissa(values, bits).astype(np.float64)
    assert (np.abs(rounded - exact) <= exact * 2.0 ** -(bits + 1)).all()
