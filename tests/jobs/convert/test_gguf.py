"""`convert` to GGUF. The real llama.cpp runs each file, and transformers gives the right answer."""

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
    FULL,
    SLIDING,
    ask_server,
    bindings_logits,
    llama_logits,
    make_model,
    randomised,
    transformers_logits,
    with_predictor,
)
from weightsmith.formats.gguf.conversion import convert_to_gguf
from weightsmith.formats.gguf.writer import header_bytes
from weightsmith.sources.pretrained import open_pretrained
from weightsmith.sources.source import open_source

LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1.5, 2, 3], "long_factor": [1, 3, 7, 20]}
LONGROPE |= {"partial_rotary_factor": 0.5}
SHARING = {"layers": 6, "layer_types": [SLIDING, FULL] * 3, "num_kv_shared_layers": 2}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}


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
    # llama.cpp's GELU is a table of float16, and its delta net bounds a norm where transformers adds to it.
    known = {"gemma4": 0.03, "gemma": 0.01, "gpt2": 0.01, "qwen3_5": 1e-3, "": 1e-4}
    tolerance = tolerance or next(known[x] for x in known if model.config.model_type.startswith(x))
    np.testing.assert_allclose(logits, expected, rtol=0, atol=tolerance)
    np.testing.assert_allclose(bindings_logits(path, tokens), expected, rtol=0, atol=tolerance)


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
        ("gemma4_text", SHARING | {"use_double_wide_mlp": True, "final_logit_softcapping": 3.0}),
        ("gemma4_text", GEMMA_EXPERTS | {"hidden_size_per_layer_input": 0, "tie_word_embeddings": False}),
        ("qwen3_5_text", {"full_attention_interval": 2, "linear_num_value_heads": 2}),
        ("qwen3_5_text", {"rope_parameters": YARN | {"mrope_section": [3, 3, 2]}}),
        ("granite", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3}),
        ("granitemoehybrid", {"num_local_experts": 4}),
        ("granitemoehybrid", {"position_embedding_type": "nope"}),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 128}),
        (
            "phi3",
            {
                "rope_parameters": LONGROPE,
                "original_max_position_embeddings": 1024,
                "max_position_embeddings": 8192,
            },
        ),
        ("gpt2", {"n_inner": None, "tie_word_embeddings": False}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_llama_cpp_gives_the_logits_of_transformers(folder, family, settings):
    model = make_model(folder, family, **settings)
    assert_same_logits(converted(folder), model, 0.03 if settings.get("layers") == 46 else None)


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("llama", {"rope_theta": 500, "rope_scaling": LLAMA3}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
        ("mixtral", {"rope_scaling": None}),
        ("phi3", {"rope_scaling": LONGROPE, "original_max_position_embeddings": 128}),
        ("gemma3_text", {"rope_scaling": LINEAR, "rope_theta": 2000, "rope_local_base_freq": 50}),
    ],
)
def test_a_config_of_transformers_4_is_read_with_its_defaults(folder, family, rope):
    make_model(folder, family, layers=6)
    left_to_defaults = ("rope_parameters", "rms_norm_eps", "layer_types", "tie_word_embeddings", "hidden_act")
    edit(folder / "config.json", without=left_to_defaults, **rope)
    assert_same_logits(converted(folder), transformers.AutoModelForCausalLM.from_pretrained(folder))


def test_a_gemma_4_config_that_gives_all_full_layers_at_once_gives_the_same_file(folder):
    make_model(folder, "gemma4_unified_text")
    expected = converted(folder).read_bytes()
    edit(
        folder / "config.json", without=["per_layer_config"], global_head_dim=32, num_global_key_value_heads=1
    )
    assert converted(folder).read_bytes() == expected


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "granitemoe"])
def test_experts_saved_as_stacks_give_the_same_file(folder, family):
    model = make_model(folder, family)
    assert not any(name.endswith("gate_up_proj") for name in ws.open(folder))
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


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        *((name, f"{name}_text") for name in ("gemma3", "gemma4", "qwen3_5", "qwen3_5_moe")),
        *(("mistral3", name) for name in ("mistral", "ministral3")),
    ],
)
def test_only_the_language_part_of_a_model_that_takes_images_is_written(folder, outer, inner):
    text = make_model(folder, inner, pad_token_id=0).config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"depth": 1, "num_heads": 1, "num_key_value_heads": 1, "head_dim": 8, "out_hidden_size": 64}
    config = transformers.AutoConfig.for_model(outer, text_config=text, vision_config=vision)
    model = randomised(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder)
    report = ws.convert(folder, folder / "text.gguf")
    assert "Only the language model" in report.notes[0]
    assert any("vis" in name for name in report.left_out)
    assert_same_logits(folder / "text.gguf", model)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_a_block_that_predicts_a_further_token_is_written_after_the_others(folder, family):
    model = make_model(folder, family)
    weights = with_predictor(folder)
    assert_same_logits(path := converted(folder), model)
    tensors = {each.name: each.data for each in gguf.GGUFReader(path).tensors}
    np.testing.assert_array_equal(tensors["blk.4.nextn.eh_proj.weight"], weights["mtp.fc.weight"])
    np.testing.assert_array_equal(
        tensors["blk.4.nextn.enorm.weight"], weights["mtp.pre_fc_norm_embedding.weight"] + 1
    )
    np.testing.assert_array_equal(
        tensors["blk.4.attn_q.weight"], weights["mtp.layers.0.self_attn.q_proj.weight"]
    )
    request = {"prompt": "The", "n_predict": 8, "temperature": 0, "grammar": "root ::= [a-z]{20}"}
    assert ask_server(path, "/completion", request, ("--spec-type", "draft-mtp"))["timings"]["draft_n"] > 0


def test_keys_that_gemma_4_stores_and_never_uses_are_left_out(folder):
    make_model(folder, "gemma4_text", **SHARING)
    expected, name = converted(folder).read_bytes(), "model.layers.{}.self_attn.k_proj.weight"
    edit_weights(folder, lambda old: old | {name.format(4): old[name.format(0)].clone()})
    assert converted(folder).read_bytes() == expected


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
        (
            "llama",
            {"model_type": "falcon"},
            ['"falcon"', "qwen3,", "convert_hf_to_gguf.py", "quantize floats"],
        ),
        ("mistral", {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, ['"mistral4"']),
        ("qwen3_moe", {"norm_topk_prob": False}, ["norm_topk_prob is false"]),
        ("qwen3_moe", {"mlp_only_layers": [1]}, ["mlp_only_layers is [1]"]),
        ("qwen3_moe", {"num_experts_per_tok": 5}, ["num_experts_per_tok is 5"]),
        ("qwen3_5_text", {"layer_types": [FULL] + ["linear_attention"] * 3}, ["layer_types", "equal runs"]),
        ("qwen3_5_text", {"linear_value_head_dim": 8}, ["linear_value_head_dim is 8", "16"]),
        ("qwen3_5_text", {"rope_parameters": {"mrope_section": [2, 3, 3]}}, ["mrope_section is [2, 3, 3]"]),
        ("gemma4_text", {"num_kv_shared_layers": 1}, ["num_kv_shared_layers is 1"]),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, ['use_bidirectional_attention is "all"']),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 8}}}, ["per_layer_config"]),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}, ["Mamba", "convert_hf_to_gguf.py"]),
        ("granitemoehybrid", {"num_local_experts": 4, "position_embedding_type": "nope"}, ['"nope"']),
        ("phi3", {"rope_parameters": LONGROPE | {"long_factor": [1]}}, ["long_factor is [1]", "4 numbers"]),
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
