"""Layers that make up for the errors of those before them, as llama.cpp runs the model."""

import gguf
import numpy as np
import pytest

import weightsmith as ws
from tests.llama.models import make_gguf, stored_as
from weightsmith.llama.process import loaded
from weightsmith.llama.refit import refit, refit_texts
from weightsmith.quant.drift import Regression
from weightsmith.quant.schemes.integer import IntegerScheme
from weightsmith.quant.schemes.scheme import Quantized
from weightsmith.sources.source import open_source
from weightsmith.text.corpus import Corpus

CAUSAL = ["olmoe", "jamba", "starcoder2", "glm4", "deepseek2"]


def matrices_in(path):
    tensors = gguf.GGUFReader(path).tensors
    return {each.name: np.float32(each.data) for each in tensors if each.tensor_type.name == "F16"}


def corrections_for(path, rounded):
    """Runs the model with these arrays in place of rounded matrices."""
    corrections = {}

    def answer(name, correction):
        corrections[name] = correction
        matrices = rounded[name].reshape(-1, 1, *rounded[name].shape[-2:])
        return [Quantized(IntegerScheme(0, 1), each, np.ones_like(each[..., :1])) for each in matrices]

    with loaded(open_source(path).model(), "the model", None, 1) as llama:
        llama.answer = answer
        llama.call(refit, np.random.default_rng(0).integers(200, size=(32, 128)), set(rounded))
    return {name: each for name, each in corrections.items() if each}


def shifts_after_halving(path, part):
    matrices = matrices_in(path)
    halved = {name: each / 2 if part in name else each for name, each in matrices.items()}
    return {name: each.shift for name, each in corrections_for(path, halved).items()}, matrices


@pytest.mark.parametrize("architecture", CAUSAL)
def test_the_twin_meets_the_inputs_that_the_rounded_model_will(tmp_path, architecture):
    def change(writer, arrays):
        for each in (each for each in arrays.values() if each.dtype == np.float16):
            each *= np.random.default_rng(1).uniform(0.5, 1.5, each.shape)

    original = make_gguf(tmp_path / "original.gguf", architecture)
    rounded = matrices_in(changed := make_gguf(tmp_path / "changed.gguf", architecture, change=change))
    twin, real = (corrections_for(each, rounded) for each in (original, changed))
    assert len(twin) >= 8
    for name, each in real.items():
        assert np.linalg.norm(twin[name].hessian - each.hessian) < 0.005 * np.linalg.norm(each.hessian), name
        assert np.linalg.norm(each.shift) < 0.01 * np.linalg.norm(rounded[name]), name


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
    shift, weights = (
        each["blk.0.attn_output.weight"] for each in shifts_after_halving(floats, "blk.0.attn_v")
    )
    assert 0.4 < np.vdot(shift, weights) / np.vdot(weights, weights) < 1


def test_a_matrix_that_writes_to_the_residual_makes_up_for_its_drift(tmp_path):
    """A norm hides the halving of the embedding from every product, so only the sum shows it."""
    floats = make_gguf(tmp_path / "model.gguf")
    shifts, _ = shifts_after_halving(floats, "embd")
    values, output = (np.linalg.norm(shifts[f"blk.0.attn_{name}.weight"]) for name in ("v", "output"))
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


def test_every_text_starts_as_the_model_expects_and_short_ones_fit_one_batch(tmp_path, text):
    for context in (512, 48):

        def change(writer, arrays, context=context):
            writer.kv_data[0]["starcoder2.context_length"].value = context
            writer.add_add_bos_token(True)

        model = open_source(make_gguf(tmp_path / f"{context}.gguf", change=change)).model()
        with loaded(model, "the model", None, 1) as llama:
            _, texts = llama.call(refit_texts, Corpus(text, blend=False))
            llama.call(refit, texts, ())
        assert len(texts) > 16
        assert len(set(texts[:, 0])) == 1


def test_a_tensor_that_keeps_its_type_keeps_its_bytes_unless_it_is_corrected(tmp_path, text):
    source = make_gguf(tmp_path / "model.gguf", change=stored_as("Q8_0", "token_embd", "attn_q.weight"))
    result = ws.quantize(source, precision="q8_0", refit=True, text=text, blend=False).output
    before, after = ({x.name: x.data.tobytes() for x in gguf.GGUFReader(y).tensors} for y in (source, result))
    assert [before[name] == after[name] for name in ("token_embd.weight", "blk.1.attn_q.weight")] == [
        True,
        False,
    ]
