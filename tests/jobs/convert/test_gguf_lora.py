"""An adapter as a GGUF file. llama.cpp applies it to the float base, and PEFT gives the right answer."""

import numpy as np
import peft
import pytest
import torch

import weightsmith as ws
from tests.formats.llama_cpp import FAMILIES, llama_logits, make_model, transformers_logits

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
PATTERNS = {"use_rslora": True, "alpha_pattern": {"q_proj": 20}, "rank_pattern": {"layers.1.mlp.up_proj": 2}}


def tuned(folder, family, model=None, **settings):
    model = model or make_model(folder / "base", family)
    model.name_or_path = model.config.name_or_path = str(folder / "base")
    settings = {
        "r": 4,
        "lora_alpha": 6,
        "init_lora_weights": False,
        "target_modules": "all-linear",
    } | settings
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    model.save_pretrained(folder / "lora")
    return model


def assert_applied(folder, model, tolerance):
    ws.convert(folder / "base", folder / "base.gguf")
    ws.convert(folder / "lora", folder / "lora.gguf")
    tokens, logits = llama_logits(folder / "base.gguf", options=("--lora", folder / "lora.gguf"))
    np.testing.assert_allclose(logits, transformers_logits(model, tokens), rtol=0, atol=tolerance)
    with model.disable_adapter():
        assert np.abs(logits - transformers_logits(model, tokens)).max() > 0.5


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_adapter_gives_pefts_logits(tmp_path, family):
    base = make_model(tmp_path / "base", family)
    layers = {n.rpartition(".")[2] for n, x in base.named_modules() if isinstance(x, torch.nn.Linear)}
    targets = sorted(layers - {"lm_head", "per_layer_model_projection", "shared_expert_gate"})
    is_mixture = any(".experts" in name for name, _ in base.named_parameters())
    targets = ATTENTION if is_mixture else targets or ["c_attn", "c_proj", "c_fc"]
    model = tuned(tmp_path, family, base, target_modules=targets, fan_in_fan_out=family == "gpt2")
    assert_applied(tmp_path, model, 0.05 if family.startswith(("gemma", "gpt2")) else 3e-3)


@pytest.mark.parametrize("settings", [PATTERNS, {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}])
def test_rslora_patterns_and_the_vocabulary(tmp_path, settings):
    assert_applied(tmp_path, tuned(tmp_path, "llama", **settings), 1e-3)


@pytest.mark.parametrize(
    ("family", "settings", "said"),
    [
        ("llama", {"use_dora": True}, "is DoRA, which GGUF cannot hold"),
        ("gemma2", {"target_modules": ["embed_tokens"]}, "applies no adapter"),
        ("mixtral", {"target_modules": [], "target_parameters": ["experts.down_proj"]}, "applies no adapter"),
    ],
)
def test_an_adapter_that_gguf_cannot_hold_says_to_merge_it(tmp_path, family, settings, said):
    tuned(tmp_path, family, **settings)
    with pytest.raises(ws.WeightsmithError, match=f"{said}.* Merge it instead"):
        ws.convert(tmp_path / "lora", tmp_path / "lora.gguf")
    assert not (tmp_path / "lora.gguf").exists()


def test_a_module_that_was_trained_whole_and_another_base_are_refused(tmp_path):
    model = tuned(tmp_path, "llama", modules_to_save=["lm_head"])
    make_model(tmp_path / "other", "llama", width=128)
    model.base_model.lm_head.modules_to_save["default"].weight.data += 1
    model.save_pretrained(tmp_path / "changed")
    with pytest.raises(ws.WeightsmithError, match=r"replaces 'lm_head\.weight' whole"):
        ws.convert(tmp_path / "changed", tmp_path / "lora.gguf")
    tuned(tmp_path, "llama")
    with pytest.raises(ws.WeightsmithError, match="Check that the base is"):
        ws.convert(tmp_path / "lora", tmp_path / "lora.gguf", base=tmp_path / "other")
