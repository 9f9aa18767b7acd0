"""`convert` to GGUF. The real llama.cpp runs each file, and transformers gives the right answer."""

import json
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import weightsmith as ws
from tests.formats.gguf_files import converted, edit, field, refusal
from tests.formats.llama_cpp import (
    FAMILIES,
    llama_logits,
    make_model,
    randomised,
    transformers_logits,
)
from weightsmith.formats.gguf.conversion import convert_to_gguf
from weightsmith.formats.gguf.writer import header_bytes
from weightsmith.sources.pretrained import open_pretrained
from weightsmith.sources.source import open_source

LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def edit_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def assert_same_logits(path, model, tolerance=None):
    tokens, logits = llama_logits(path)
    expected = transformers_logits(model, tokens)
    assert len(tokens) > 200
    assert expected.std() > 0.5
    has_gelu = model.config.model_type.startswith(("gemma", "gpt2"))  # llama.cpp's is a table of float16
    np.testing.assert_allclose(logits, expected, rtol=0, atol=tolerance or (0.01 if has_gelu else 1e-4))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "tie_word_embeddings": True}),
        ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}}),
        ("llama", {"rope_parameters": YARN | {"attention_factor": 1.5}}),
        ("qwen2", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("qwen3", {"rope_parameters": YARN | {"rope_theta": 1e6}}),
        ("mixtral", {"num_experts_per_tok": 3, "rope_parameters": LINEAR}),
        (
            "gemma2",
            {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "rope_parameters": LINEAR},
        ),
        ("gemma2", {"layers": 46, "width": 32, "inner": 32, "query_pre_attn_scalar": 8}),
        ("gemma3_text", {"layers": 7, "rope_scaling": LINEAR, "rope_local_base_freq": 50.0}),
        ("gemma3_text", {"final_logit_softcapping": 3.0, "tie_word_embeddings": False}),
        ("gemma3_text", {"layers": 3, "sliding_window_pattern": 2}),
        ("gemma2", {"layers": 4, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}),
        ("gpt2", {"n_inner": None, "tie_word_embeddings": False}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_llama_cpp_gives_the_logits_of_transformers(folder, family, settings):
    model = make_model(folder, family, **json.loads(json.dumps(settings)))  # a config changes its dicts
    assert_same_logits(converted(folder), model, 0.03 if settings.get("layers") == 46 else None)


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("llama", {"rope_theta": 500, "rope_scaling": LLAMA3}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
        ("mixtral", {"rope_scaling": None}),
        ("gemma3_text", {"rope_scaling": LINEAR, "rope_theta": 2000, "rope_local_base_freq": 50}),
    ],
)
def test_a_config_of_transformers_4_is_read_with_its_defaults(folder, family, rope):
    make_model(folder, family, layers=6)
    left_to_defaults = ("rope_parameters", "rms_norm_eps", "layer_types", "tie_word_embeddings", "hidden_act")
    edit(folder / "config.json", without=left_to_defaults, **rope)
    assert_same_logits(converted(folder), transformers.AutoModelForCausalLM.from_pretrained(folder))


def test_experts_saved_as_stacks_give_the_same_file(folder):
    model = make_model(folder, "mixtral")
    assert any(".experts.3.w1." in name for name in ws.open(folder))
    separate = converted(folder).read_bytes()
    save_file(model.state_dict(), folder / "model.safetensors")
    assert any(name.endswith("gate_up_proj") for name in ws.open(folder))
    assert converted(folder).read_bytes() == separate


@pytest.mark.parametrize("fused", [False, True])
def test_each_tensor_says_which_rows_of_which_sources_it_holds(folder, fused):
    model = make_model(folder, "mixtral")
    if fused:
        save_file(model.state_dict(), folder / "model.safetensors")
    pretrained = open_pretrained(open_source(folder))
    checkpoint = pretrained.model.checkpoint
    conversion = convert_to_gguf(checkpoint, pretrained.files, pretrained.label, "model")
    for name, each in conversion.tensors.items():
        values = np.squeeze([checkpoint[source].numpy() for source in each.sources])
        expected = values if each.rows is None else values[..., each.rows, :]
        np.testing.assert_array_equal(each.tensor.numpy(), expected)
        assert each.is_matrix == ("norm" not in name and "gate_inp" not in name)
    tensor_bytes = sum(each.tensor.nbytes for each in conversion.tensors.values())
    assert header_bytes(conversion) + tensor_bytes == converted(folder).stat().st_size


def test_only_the_language_part_of_a_model_that_takes_images_is_written(folder):
    text = make_model(folder, "gemma3_text").config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    model = randomised(transformers.Gemma3ForConditionalGeneration(config))
    model.save_pretrained(folder)
    report = ws.convert(folder, folder / "text.gguf")
    assert "Only the language model" in report.notes[0]
    assert any("vision_tower" in name for name in report.left_out)
    assert_same_logits(folder / "text.gguf", model)


def test_a_window_that_llama_cpp_lacks_bounds_the_context(folder):
    model = make_model(folder, "mistral", sliding_window=256)
    report = ws.convert(folder, folder / "m.gguf")
    assert "sliding_window" in report.notes[0]
    assert field(folder / "m.gguf", "llama.context_length") == 256
    assert_same_logits(folder / "m.gguf", model)


@pytest.mark.parametrize(
    ("own", "asked", "expected"),
    [(torch.bfloat16, None, "BF16"), (torch.bfloat16, "float32", "F32"), (torch.float32, "float16", "F16")],
)
def test_matrices_take_the_dtype_and_vectors_stay_float32(folder, own, asked, expected):
    make_model(folder, "gemma2", dtype=own)
    path = converted(folder, dtype=asked)
    types = {(len(tensor.shape), tensor.tensor_type.name) for tensor in gguf.GGUFReader(path).tensors}
    assert types == {(1, "F32"), (2, expected)}
    assert gguf.LlamaFileType(field(path, "general.file_type")).name.endswith(f"_{expected}")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    assert_same_logits(path, model, 0.15 if expected == "BF16" else 0.02)


def test_every_kind_of_source_gives_the_same_file(folder, tmp_path):
    model = make_model(folder, "gpt2")
    expected = converted(folder).read_bytes()
    # The file is named after the folder.
    shards, old, bare = (tmp_path / kind / folder.name for kind in ("shards", "old", "bare"))
    ws.convert(folder, shards, max_shard_size="100kB")
    ws.pack(folder, tmp_path / "packed.wsz")
    # As old checkpoints are: a pickle with its tie and its attention masks, from a wrapped model.
    shutil.copytree(folder, old, ignore=shutil.ignore_patterns("*.safetensors"))
    state = model.state_dict() | {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    torch.save({f"module.{name}": value for name, value in state.items()}, old / "pytorch_model.bin")
    shutil.copytree(folder, bare)
    model.transformer.save_pretrained(bare)
    shutil.copy(old / "pytorch_model.bin", bare)  # transformers passes over a second format
    for source in (shards, tmp_path / "packed.wsz", old, bare):
        assert converted(source).read_bytes() == expected
    ws.convert(folder / "model.safetensors", tmp_path / "named", format="gguf")
    assert (tmp_path / "named").read_bytes() == expected


def test_it_imports_neither_torch_nor_transformers(folder):
    make_model(folder, "llama")
    code = (
        "import sys, weightsmith; weightsmith.convert(*sys.argv[1:]);"
        "sys.exit(bool({'torch', 'transformers', 'tokenizers'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code, folder, folder / "m.gguf"], check=True)
    assert field(folder / "m.gguf", "general.architecture") == "llama"


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("llama", {"model_type": "falcon"}, ['"falcon"', '"qwen3"']),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, ['"longrope"', '"yarn"']),
        ("qwen2", {"rope_parameters": LLAMA3}, ['rope_type is "llama3"']),
        ("qwen2", {"rope_scaling": YARN}, ["moved into rope_parameters"]),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 16}}, ["beta_fast is 16", "32"]),
        ("llama", {"rope_parameters": {"rope_type": "linear"}}, ["factor is missing"]),
        ("llama", {"partial_rotary_factor": 0.5}, ["partial_rotary_factor is 0.5"]),
        ("llama", {"hidden_act": "relu"}, ['hidden_act is "relu"', '"silu"']),
        ("llama", {"quantization_config": {"bits": 4}}, ["--dequantize"]),
        ("llama", {"hidden_size": "64"}, ["hidden_size", "whole number"]),
        ("llama", {"num_key_value_heads": 4}, ["k_proj", "[32, 64]", "[64, 64]"]),
        ("llama", {"num_hidden_layers": 3}, ["no tensor 'model.layers.2."]),
        ("llama", {"num_hidden_layers": 1}, ["9 tensors with no place", "model.layers.1."]),
        ("qwen3", {"is_causal": False}, ["is_causal is false"]),
        ("gpt2", {"tie_word_embeddings": False}, ["no tensor 'lm_head.weight'"]),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, ["scale_attn_by_inverse_layer_idx is true"]),
        ("gemma2", {"query_pre_attn_scalar": 16}, ["query_pre_attn_scalar is 16", "32"]),
        ("gemma2", {"attn_logit_softcapping": None}, ["attn_logit_softcapping is null"]),
        ("gemma2", {"layer_types": ["full_attention", "sliding_attention"]}, ["layer_types", "equal runs"]),
        ("gemma3_text", {"layer_types": ["sliding_attention"] * 6}, ["needs both"]),
    ],
)
def test_a_config_that_llama_cpp_would_not_follow_is_refused(folder, family, settings, words):
    make_model(folder, family)
    edit(folder / "config.json", **settings)
    message = refusal(folder)
    assert [word for word in words if word not in message] == []


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_damaged_or_missing_file_is_named(folder, name):
    make_model(folder, "llama")
    (folder / name).write_text("{")
    assert f"{name} is not valid JSON" in refusal(folder)
    (folder / name).unlink()
    assert f"has no {name}" in refusal(folder)


def test_a_tensor_that_no_rule_covers_is_an_error_until_it_is_excluded(folder):
    make_model(folder, "llama")
    edit_weights(folder, lambda weights: weights | {"v_head.weight": torch.ones(1, 64)})
    assert "v_head.weight" in refusal(folder)
    assert ws.convert(folder, folder / "m.gguf", exclude="v_head.*").left_out == ["v_head.weight"]


def test_a_stored_copy_of_a_tied_head_is_dropped(folder):
    make_model(folder, "qwen3", tie_word_embeddings=True)
    expected = converted(folder).read_bytes()
    edit_weights(folder, lambda old: old | {"lm_head.weight": old["model.embed_tokens.weight"].clone()})
    assert converted(folder).read_bytes() == expected


def test_a_head_that_differs_is_kept_though_the_config_ties_it(folder):
    make_model(folder, "llama")
    edit(folder / "config.json", tie_word_embeddings=True)
    assert_same_logits(converted(folder), transformers.AutoModelForCausalLM.from_pretrained(folder))


def test_a_dtype_that_cannot_hold_the_weights_is_refused(folder):
    make_model(folder, "llama")
    edit_weights(folder, lambda old: old | {"lm_head.weight": old["lm_head.weight"] * 1e6})
    assert "overflows float16" in refusal(folder, dtype="float16")
    assert "use quantize" in refusal(folder, dtype="float8_e4m3fn")
    edit_weights(folder, lambda old: old | {"lm_head.weight": old["lm_head.weight"].to(torch.int8)})
    assert "'lm_head.weight' is int8" in refusal(folder)


def test_a_gguf_file_is_not_written_under_the_name_of_an_archive(cli, folder):
    make_model(folder, "llama")
    outcome = cli("convert", folder, "-o", folder / "m.wsz", "--format", "gguf")
    assert (outcome.status, ".gguf" in outcome.stderr) == (2, True)
