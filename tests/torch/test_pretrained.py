import json
import tempfile
from pathlib import Path

import pytest
import torch
import transformers

import weightsmith as ws
from tests.torch.tiny_language_model import save_language_model
from weightsmith.core.errors import InputError
from weightsmith.torch import from_pretrained

TOKENS = torch.arange(24).reshape(2, 12)


def assert_same(model, folder, **options):
    original = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    assert (type(model), model.dtype, model.training) == (type(original), original.dtype, False)
    assert torch.equal(model(TOKENS).logits, original(TOKENS).logits)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_language_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(("dtype", "shard"), [(torch.float32, "1GB"), (torch.bfloat16, "20KB")])
def test_an_archive_gives_the_logits_of_the_folder_exactly(tmp_path, dtype, shard):
    folder = save_language_model(tmp_path / "model", dtype, max_shard_size=shard)
    ws.pack(folder, tmp_path / "model.wsz")
    model = from_pretrained(tmp_path / "model.wsz")
    assert_same(model, folder)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.generation_config.max_new_tokens == 7


def test_no_weights_are_written_and_nothing_is_left(folder, tmp_path, monkeypatch):
    ws.pack(folder, tmp_path / "model.wsz")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    seen = []

    class Watching(transformers.LlamaForCausalLM):
        def post_init(self):
            seen.extend(path.suffix for path in scratch.rglob("*.*"))
            super().post_init()

    from_pretrained(tmp_path / "model.wsz", model_class=Watching)
    assert (set(seen), list(scratch.iterdir())) == ({".json"}, [])


def test_options_reach_the_config_and_the_loader(folder):
    model = from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="eager", use_cache=False)
    assert_same(model, folder, dtype=torch.bfloat16, attn_implementation="eager")
    assert (model.config.use_cache, model.config._attn_implementation) == (False, "eager")
    assert type(from_pretrained(folder, model_class=transformers.AutoModel)) is transformers.LlamaModel
    with pytest.raises(InputError, match="AutoModelForImageClassification"):
        from_pretrained(folder, model_class=transformers.AutoModelForImageClassification)


def test_kernels_from_the_hub_are_used_only_if_asked_for(folder):
    assert not from_pretrained(folder).use_kernels


def test_a_bare_file_takes_the_config_beside_it_or_the_one_given(folder, tmp_path):
    assert_same(from_pretrained(folder / "model.safetensors"), folder)
    ws.pack(folder / "model.safetensors", tmp_path / "bare.wsz")
    with pytest.raises(InputError, match=r"no config\.json"):
        from_pretrained(tmp_path / "bare.wsz")
    assert_same(from_pretrained(tmp_path / "bare.wsz", config=folder), folder)


def test_an_optimiser_in_the_folder_is_passed_over(tmp_path):
    folder = save_language_model(tmp_path)
    torch.save({"state": {0: {"exp_avg": torch.ones(3)}}}, folder / "optimizer.pt")
    assert_same(from_pretrained(folder), folder)


@pytest.mark.parametrize("model_type", ["llama", "brought"])
def test_code_in_the_archive_runs_only_when_trusted(tmp_path, monkeypatch, model_type):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, mark = save_language_model(tmp_path / "model"), tmp_path / "ran"
    Path(folder, f"own_{model_type}.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\n"
        f"class Config(transformers.LlamaConfig):\n    model_type = {model_type!r}\n"
        "class Own(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text()) | {
        "model_type": model_type,
        "architectures": ["Own"],
        "auto_map": {
            "AutoConfig": f"own_{model_type}.Config",
            "AutoModelForCausalLM": f"own_{model_type}.Own",
        },
    }
    (folder / "config.json").write_text(json.dumps(config))
    ws.pack(folder, archive := tmp_path / "model.wsz")
    if model_type == "llama":
        from_pretrained(archive)
    else:
        with pytest.raises(InputError, match="trust_remote_code"):
            from_pretrained(archive)
    assert not mark.exists()
    if model_type == "brought":
        assert type(from_pretrained(archive, trust_remote_code=True)).__name__ == "Own"


def test_a_config_object_and_a_subfolder_work_as_in_transformers(tmp_path):
    folder = save_language_model(tmp_path / "run/step-2")
    torch.save({"state": torch.ones(1)}, folder / "optimizer.pt")
    ws.convert(folder / "model.safetensors", folder / "pytorch_model.bin")
    archive = ws.pack(tmp_path / "run").output
    assert_same(from_pretrained(archive, subfolder="step-2"), folder)
    config = transformers.AutoConfig.from_pretrained(folder, rms_norm_eps=0.5, attn_implementation="eager")
    model = from_pretrained(archive, member="step-2", config=config)
    assert_same(model, folder, config=config)
    assert (model.config._attn_implementation, model.config.name_or_path) == ("eager", archive)
    assert model.generation_config.max_new_tokens == 7


def test_weights_of_which_none_fits_do_not_give_a_random_model(folder, tmp_path):
    ws.save({"other.weight": torch.ones(2, 2)}, tmp_path / "other.wsz")
    with pytest.raises(InputError, match="would be random"):
        from_pretrained(tmp_path / "other.wsz", config=folder)
    with pytest.raises(ws.UsageError, match="is a class"):
        from_pretrained(folder, model_class="AutoModel")


@pytest.mark.parametrize("model_class", [None, transformers.AutoModelForCausalLM, transformers.AutoModel])
def test_a_missing_weight_is_never_drawn_at_random(folder, tmp_path, model_class):
    ws.convert(folder, tmp_path / "less", exclude="layers.0.mlp.up_proj")
    with pytest.raises(InputError, match=r"random: (model\.)?layers\.0\.mlp\.up_proj\.weight"):
        from_pretrained(tmp_path / "less", model_class=model_class)
    _, info = from_pretrained(tmp_path / "less", model_class=model_class, output_loading_info=True)
    assert len(info["missing_keys"]) == 1


def test_only_a_head_that_the_config_does_not_name_may_be_new(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    original = transformers.BertForTokenClassification(transformers.BertConfig(vocab_size=32, **sizes)).eval()
    original.save_pretrained(tmp_path / "whole")
    ws.convert(tmp_path / "whole", tmp_path / "headless", exclude="classifier")
    for own in (None, transformers.AutoModelForTokenClassification):
        with pytest.raises(InputError, match=r"classifier\.weight"):
            from_pretrained(tmp_path / "headless", model_class=own)
    for other in (transformers.AutoModel, transformers.AutoModelForSequenceClassification):
        model = from_pretrained(tmp_path / "headless", model_class=other)
        assert torch.equal(model.base_model(TOKENS)[0], original.bert(TOKENS)[0])
