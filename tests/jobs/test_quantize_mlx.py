"""MLX folders, run by the real mlx-lm."""

import shutil

import mlx.core as mx
import numpy as np
import pytest
import transformers
from mlx_lm import convert
from mlx_lm.utils import load_model

import weightsmith as ws
from tests.formats.gguf_files import edit
from tests.formats.llama_cpp import FULL, SLIDING, randomised, transformers_logits
from tests.jobs.folders import (
    GEMMA_EXPERTS,
    LARGE,
    TOKENS,
    calibrate,
    config_in,
    error,
    logits_in,
    make,
    meant_logits,
)
from weightsmith.formats.mlx.names import FAMILIES

ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
YARN = {"rope_parameters": {"rope_type": "yarn", "factor": 8.0, "rope_theta": 300.0}}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64, "rope_theta": 300.0}
GEMMA_ROPES = {
    SLIDING: {"rope_theta": 50.0},
    FULL: {"rope_type": "linear", "factor": 4.0, "rope_theta": 300.0},
}
CASES = {
    **{name: (name, ROPE) for name in FAMILIES if not name.startswith(("gemma", "qwen3_5", "ministral"))},
    "ministral3": ("ministral3", {"head_dim": 32}),
    "qwen3_5": ("qwen3_5_text", {"linear_key_head_dim": 32, "linear_value_head_dim": 32}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"linear_key_head_dim": 32, "linear_value_head_dim": 32}),
    "gemma3": ("gemma3_text", {"rope_parameters": GEMMA_ROPES, "layer_types": [SLIDING, FULL] * 3}),
    "gemma4": ("gemma4_text", {}),
    "gemma4 experts": ("gemma4_text", GEMMA_EXPERTS | {"attention_k_eq_v": True}),
    "tied": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "rope_parameters": LLAMA3}),
    "yarn": ("qwen3", YARN),
}

mx.disable_compile()  # which would run a C++ compiler


def mlx_logits(folder):
    return np.array(load_model(folder)[0](mx.array([TOKENS]))[0].astype(mx.float32))


def quantized(folder, name="mlx", **options):
    options = options if "calibration" in options else options | {"no_calibration": True}
    return ws.quantize(folder, folder.with_name(name), format="mlx", **options), folder.with_name(name)


def test_every_family_has_a_case():
    assert FAMILIES.keys() <= CASES.keys()


@pytest.mark.parametrize("case", CASES)
def test_mlx_lm_gives_the_logits_that_were_meant(tmp_path, case):
    family, settings = CASES[case]
    model = make(tmp_path / "model", family, **settings)
    _, folder = quantized(tmp_path / "model", precision="int8")
    found = mlx_logits(folder)
    assert error(found, meant_logits(folder)) < 1e-3
    assert error(found, transformers_logits(model, TOKENS)) < 0.25
    shutil.copy(tmp_path / "model" / "config.json", tmp_path / "mlx-floats")  # so that ours is checked too
    assert error(found, logits_in(tmp_path / "mlx-floats")) < 1e-3


def test_large_matrices_are_written_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("weightsmith.quant.quantizer._MOST_AT_ONCE", 3_000_000)
    model = make(tmp_path / "model", "llama", **LARGE)
    _, folder = quantized(tmp_path / "model", precision="int6")
    found = mlx_logits(folder)
    assert error(found, transformers_logits(model, TOKENS)) < 0.15
    assert error(found, meant_logits(folder)) < 1e-3


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlx") / "model"
    return folder, calibrate(folder)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_each_width_decodes_in_mlx_to_within_half_a_step(tmp_path, bits):
    model = make(tmp_path / "model", "llama", layers=1)
    _, folder = quantized(tmp_path / "model", precision=f"int{bits}", group_size=32)
    stored, name = mx.load(str(folder / "model.safetensors")), "model.layers.0.mlp.up_proj"
    parts = (stored[f"{name}.{leaf}"] for leaf in ("weight", "scales", "biases"))
    found, original = np.array(mx.dequantize(*parts, 32, bits)), model.state_dict()[f"{name}.weight"].numpy()
    nearest = np.array(mx.dequantize(*mx.quantize(mx.array(original), 32, bits), 32, bits))
    assert error(found, original) < error(nearest, original)


def test_bits_mix_the_widths_and_the_report_measures_the_folder(calibrated):
    source, data = calibrated
    report, folder = quantized(source, "mixed", bits=4.9, **data)
    assert 4.7 < report.bits_per_weight <= 4.9
    assert len({each.precision for each in report.layers}) > 1
    compared = ws.compare(source, folder, text=data["text"])
    assert report.run.outputs[0].kl == pytest.approx(compared.run.outputs[0].kl, rel=0.05)
    model = load_model(folder)[0]
    model.set_dtype(mx.float32)
    assert error(np.array(model(mx.array([TOKENS]))[0]), meant_logits(folder)) < 1e-3


@pytest.mark.parametrize("case", ["qwen3_5_moe", "mixtral", "granitemoehybrid"])
def test_what_mlx_lm_converts_is_read_back(tmp_path, case):
    family, settings = CASES[case]
    make(tmp_path / "model", family, **settings)
    _, ours = quantized(tmp_path / "model", precision="int8")
    ws.convert(ours, floats := tmp_path / "floats", dequantize=True)  # with a config that mlx-lm reads
    if case == "qwen3_5_moe":
        ws.convert(tmp_path / "model", floats := tmp_path / "stacked")
        transformers.AutoModelForCausalLM.from_pretrained(floats).save_pretrained(
            floats, save_original_format=False
        )
        edit(floats / "config.json", model_type="qwen3_5_moe")
    convert(str(floats), theirs := tmp_path / "theirs", quantize=True, q_bits=6, q_group_size=32)
    assert error(meant_logits(theirs), mlx_logits(theirs)) < 1e-3


def test_a_model_that_sees_is_written_as_its_language_model(tmp_path):
    text = make(tmp_path / "model", "qwen3_5_text", **CASES["qwen3_5"][1]).config.to_dict()
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    model = randomised(transformers.Qwen3_5ForConditionalGeneration(config))
    model.save_pretrained(tmp_path / "model")
    report, folder = quantized(tmp_path / "model", precision="int8")
    assert "Only the language model was written" in " ".join(report.notes)
    assert "vision_config" not in config_in(folder)
    assert error(mlx_logits(folder), transformers_logits(model, TOKENS)) < 0.1


def test_an_excluded_stack_stays_in_floats(tmp_path):
    model = make(tmp_path / "model", "mixtral")
    report, folder = quantized(
        tmp_path / "model", precision="int8", exclude=["*.0.w1.weight", "lm_head.weight"]
    )
    floats = {(x.name.rpartition(".")[2], x.reason) for x in report.layers if x.precision == "float32"}
    assert floats == {("w1", "left out"), ("lm_head", "left out"), ("gate", None)}
    assert error(mlx_logits(folder), transformers_logits(model, TOKENS)) < 0.1


@pytest.mark.parametrize(
    ("family", "settings", "options", "said"),
    [
        ("gpt2", {}, {}, "is a gpt2 model. MLX is written for llama,"),
        ("qwen3_moe", YARN, {}, 'rope_type is "yarn". To write MLX, it must be "default"'),
        (
            "llama",
            {"inner": 96},
            {"group_size": 64},
            "has 96 inputs, which groups of 64 .* --group-size is 32",
        ),
        ("llama", {}, {"bits": 2}, "--bits 2 cannot be reached. The smallest result has --bits 3"),
    ],
)
def test_what_mlx_cannot_hold_is_refused_before_calibrating(tmp_path, family, settings, options, said):
    make(tmp_path / "model", family, **settings)
    with pytest.raises(ws.WeightsmithError, match=said):
        ws.quantize(tmp_path / "model", format="mlx", **options)
    assert [each.name for each in tmp_path.iterdir()] == ["model"]
