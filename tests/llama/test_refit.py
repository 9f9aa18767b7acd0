"""Layers that make up for the errors of those before them, as llama.cpp runs the model."""

import gguf
import numpy as np
import pytest

import weightsmith as ws
from tests.llama.models import make_gguf
from weightsmith.llama.process import loaded
from weightsmith.llama.refit import refit
from weightsmith.quant.drift import Regression
from weightsmith.quant.schemes.integer import IntegerScheme
from weightsmith.quant.schemes.scheme import Quantized
from weightsmith.sources.source import open_source


def shifts_after(path, damage):
    """Runs the model with the matrices that `damage` returns in place of rounded ones."""
    tensors = [each for each in gguf.GGUFReader(path).tensors if each.tensor_type.name == "F16"]
    arrays, shifts = {each.name: np.float32(each.data) for each in tensors}, {}

    def answer(name, correction):
        shifts[name] = correction and correction.shift
        matrices = damage(name, arrays[name]).reshape(-1, 1, *arrays[name].shape[-2:])
        return [Quantized(IntegerScheme(0, 1), each, np.ones_like(each[..., :1])) for each in matrices]

    with loaded(open_source(path).model(), "the model", None, 1) as llama:
        llama.answer = answer
        llama.call(refit, np.random.default_rng(0).integers(200, size=(32, 128)), set(arrays))
    return {name: (each, arrays[name]) for name, each in shifts.items() if each is not None}, set(shifts)


@pytest.mark.parametrize("architecture", ["olmoe", "jamba", "starcoder2", "glm4", "deepseek2"])
def test_with_exact_matrices_the_twins_stay_alike_and_nothing_shifts(tmp_path, architecture):
    shifts, met = shifts_after(make_gguf(tmp_path / "model.gguf", architecture), lambda _, weights: weights)
    assert len(shifts) >= 8
    assert all(np.linalg.norm(shift) < 0.01 * np.linalg.norm(weights) for shift, weights in shifts.values())
    assert {"token_embd.weight", *[name for name in met if "blk.0.ffn_down" in name][:1]} < met


def as_granite(writer, arrays):
    """Each product is scaled before it joins the residual."""
    writer.add_float32("granite.residual_scale", 0.25)
    writer.add_float32("granite.logit_scale", 1)
    for name in [name for name in arrays if "bias" in name]:
        del arrays[name]
    arrays |= {f"blk.{n}.ffn_gate.weight": arrays[f"blk.{1 - n}.ffn_up.weight"] for n in (0, 1)}


@pytest.mark.parametrize("options", [{}, {"named": "granite", "change": as_granite}])
def test_a_matrix_undoes_what_the_one_before_it_lost(tmp_path, options):
    floats = make_gguf(tmp_path / "model.gguf", **options)
    shifts, _ = shifts_after(floats, lambda name, each: each / 2 if "blk.0.attn_v" in name else each)
    shift, weights = shifts["blk.0.attn_output.weight"]
    assert 0.4 < np.vdot(shift, weights) / np.vdot(weights, weights) < 1


def test_a_matrix_that_writes_to_the_residual_makes_up_for_its_drift(tmp_path):
    """A norm hides the halving of the embedding from every product, so only the sum shows it."""
    floats = make_gguf(tmp_path / "model.gguf")
    shifts, _ = shifts_after(floats, lambda name, each: each / 2 if "embd" in name else each)
    values, output = (np.linalg.norm(shifts[f"blk.0.attn_{name}.weight"][0]) for name in ("v", "output"))
    assert output > 20 * values


@pytest.mark.parametrize("seed", range(3))
def test_a_regression_finds_the_part_of_the_drift_that_the_inputs_predict(seed):
    rng = np.random.default_rng(seed)
    inputs = rng.standard_normal((20000, 100), np.float32) @ np.float32(np.eye(100) + 0.1)
    inputs *= np.float32(rng.uniform(1, 3, 100))
    shift = rng.standard_normal((5, 100), np.float32)
    drift = inputs @ shift.T + rng.standard_normal((20000, 5), np.float32)
    drift[0] = 1e9
    assert np.linalg.norm(Regression(inputs).correction(drift).shift - shift) < 0.5 * np.linalg.norm(shift)
    assert Regression(inputs).correction(np.full_like(drift, np.nan)) is None


def test_what_cannot_be_refitted_is_refused(tmp_path, text):
    floats = make_gguf(tmp_path / "model.gguf", "bert")
    with pytest.raises(ws.UsageError, match="needs statistics"):
        ws.quantize(floats, refit=True, no_calibration=True)
    with pytest.raises(ws.WeightsmithError, match="causal"):
        ws.quantize(floats, refit=True, text=text)
