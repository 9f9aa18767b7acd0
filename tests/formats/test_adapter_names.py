"""Adapters whose modules have other names, or another layout, than the tensors that their base stores."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers as tf
from peft import get_peft_model_state_dict
from safetensors.torch import load_file, save_file

import weightsmith as ws
from tests.formats.llama_cpp import llama_logits, make_model, randomised
from tests.formats.lora import adapted, assert_close, loaded, logits
from weightsmith.torch import from_pretrained

SIZES = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"num_key_value_heads": 1, "vocab_size": 50, "head_dim": 16, "pad_token_id": None}
SIGLIP = SIZES | {"image_size": 28, "patch_size": 14, "vision_use_head": False}
STACKS = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
FOUR = {"num_experts": 4, "moe_intermediate_size": 8, "num_experts_per_tok": 2}
MIXTURES = {
    "mixtral": ("mixtral", {"num_local_experts": 4}, {"target_modules": "all-linear"}),
    "a square stack": ("mixtral", {"num_local_experts": 4, "intermediate_size": 32}, STACKS),
    "qwen3": ("qwen3_moe", FOUR, {"target_modules": "all-linear", "use_rslora": True}),
    "a shared expert": (
        "qwen2_moe",
        FOUR | {"shared_expert_intermediate_size": 8},
        {"target_modules": "all-linear"},
    ),
    "one layer": (
        "qwen3_moe",
        FOUR,
        {"target_modules": ["q_proj"], "target_parameters": ["0.mlp.experts.down_proj"]},
    ),
    "granite": ("granitemoe", {"num_local_experts": 4}, STACKS | {"alpha_pattern": {"down_proj": 3}}),
    "inputs first": ("gpt_oss", {"num_local_experts": 4, "intermediate_size": 32}, STACKS),
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def saved(auto, config, folder, **options):
    randomised(auto.from_config(config)).save_pretrained(folder, **options)
    return auto.from_pretrained(folder, attn_implementation="eager")


def assert_merges(reference, tmp_path, kind=tf.AutoModelForCausalLM):
    ws.convert(tmp_path / "base", tmp_path / "merged", adapter=tmp_path / "lora")
    assert_close(logits(merged := loaded(tmp_path / "merged", kind)), logits(reference))
    return merged


def rewrite(path, change):
    save_file({change(name): each for name, each in load_file(path).items()}, path, {"format": "pt"})


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("case", MIXTURES)
def test_stacked_experts_merge_however_the_base_stores_them(tmp_path, case, stacked):
    family, sizes, settings = MIXTURES[case]
    config = tf.AutoConfig.for_model(family, **TEXT | sizes)
    base = saved(tf.AutoModelForCausalLM, config, tmp_path / "base", save_original_format=not stacked)
    assert_merges(adapted(base, tmp_path / "lora", **settings), tmp_path)


def test_square_experts_alone_are_refused_as_their_orientation_is_unknown(tmp_path):
    base = make_model(tmp_path / "base", "mixtral", inner=64)
    adapted(base, tmp_path / "lora", target_modules=[], target_parameters=["down_proj"])
    with pytest.raises(ws.WeightsmithError, match="only square matrices"):
        ws.convert(tmp_path / "base", tmp_path / "merged", adapter=tmp_path / "lora")


def with_vision(family):
    if family == "gemma3":
        return tf.Gemma3Config(text_config=TEXT, vision_config=SIGLIP, mm_tokens_per_image=4)
    if family == "llava":
        return tf.LlavaConfig(text_config=TEXT, vision_config=SIZES | {"image_size": 28, "patch_size": 14})
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    return tf.Qwen2_5_VLConfig(text_config=TEXT | {"rope_parameters": rope}, vision_config=vision)


@pytest.mark.parametrize("family", ["gemma3", "llava", "qwen2_5_vl"])
def test_an_adapter_on_both_towers_of_a_vision_language_model_merges(tmp_path, family):
    auto = tf.AutoModelForImageTextToText
    base = saved(auto, with_vision(family), tmp_path / "base")
    tables = ["embed_tokens", "lm_head"]
    reference = adapted(base, tmp_path / "lora", target_modules="all-linear", modules_to_save=tables)
    found = assert_merges(reference, tmp_path, auto).state_dict()
    torch.testing.assert_close(found, reference.merge_and_unload().state_dict())


def test_an_adapter_on_a_vision_transformer_merges(tmp_path):
    config = tf.ViTConfig(image_size=16, patch_size=8, **SIZES)
    base = saved(tf.AutoModelForImageClassification, config, tmp_path / "base")
    reference, image = (
        adapted(base, tmp_path / "lora", target_modules="all-linear"),
        torch.randn(1, 3, 16, 16),
    )
    merged = from_pretrained(tmp_path / "base", adapter=tmp_path / "lora")
    assert_close(merged(image).logits, reference(image).logits)


@pytest.mark.parametrize("wrapped", ["base/model", "lora/adapter_model"])
def test_names_from_torch_compile_are_those_of_the_plain_model(tmp_path, wrapped):
    base = make_model(tmp_path / "base", "llama", tie_word_embeddings=True)
    reference = adapted(base, tmp_path / "lora", target_modules=["q_proj", "lm_head"])
    rewrite(tmp_path / f"{wrapped}.safetensors", "_orig_mod.{}".format)
    assert_merges(reference, tmp_path)
    assert_close(logits(from_pretrained(tmp_path / "base", adapter=tmp_path / "lora")), logits(reference))


def test_a_compiled_models_checkpoint_is_quantised(tmp_path):
    model = make_model(tmp_path / "base", "llama")
    rewrite(tmp_path / "base/model.safetensors", "_orig_mod.{}".format)
    ws.quantize(tmp_path / "base", tmp_path / "a.gguf", precision="q8_0", no_calibration=True)
    tokens, found = llama_logits(tmp_path / "a.gguf")
    expected = model(torch.tensor([tokens])).logits[0].detach()
    assert (torch.tensor(found) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("named", ["lora", "lora/pytorch_model_fsdp_0"])
def test_an_adapter_in_a_distributed_checkpoint_merges(tmp_path, whole, named):
    base = make_model(tmp_path / "base", "llama", tie_word_embeddings=True)
    settings = {"modules_to_save": ["norm"], "trainable_token_indices": [7, 3], "use_dora": True}
    reference = adapted(base, tmp_path / "lora", **settings)
    (tmp_path / "lora/adapter_model.safetensors").unlink()
    state = reference.state_dict() if whole else get_peft_model_state_dict(reference)
    optimizer = {"state": {name: {"exp_avg": torch.ones_like(each)} for name, each in state.items()}}
    step = tmp_path / "lora/pytorch_model_fsdp_0"
    dcp.save({"model": state, "optimizer": optimizer}, checkpoint_id=step, no_dist=True)
    ws.convert(tmp_path / "base", tmp_path / "merged", adapter=tmp_path / named)
    assert_close(logits(loaded(tmp_path / "merged")), logits(reference))


def test_a_whole_peft_model_is_no_model_until_it_is_merged(tmp_path):
    reference = adapted(make_model(tmp_path / "base", "llama"), tmp_path / "lora")
    dcp.save({"model": reference.state_dict()}, checkpoint_id=tmp_path / "step", no_dist=True)
    with pytest.raises(ws.WeightsmithError, match="adapter not merged"):
        ws.convert(tmp_path / "step", tmp_path / "out", key="model")
    ws.convert(tmp_path / "step", tmp_path / "state.safetensors", key="model")
