"""Merging PEFT's adapters. The reference is what peft itself computes, and its own merge."""

import copy
import shutil
from random import Random

import numpy as np
import onnxruntime
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import weightsmith as ws
from tests.formats.gguf_files import edit
from tests.formats.llama_cpp import llama_logits, make_model, make_tokenizer
from tests.formats.lora import TOKENS, adapted, assert_close, loaded, logits
from weightsmith.torch import from_pretrained

TIED = {"tie_word_embeddings": True}
EVERY = {"target_modules": "all-linear"}
CASES = {
    "plain": ("llama", {}, {}),
    "rslora": ("llama", {}, EVERY | {"use_rslora": True}),
    "dora": ("llama", {}, EVERY | {"use_dora": True}),
    "patterns": (
        "llama",
        {},
        EVERY
        | {
            "rank_pattern": {"0.self_attn.q_proj": 2, "q_proj": 6},
            "alpha_pattern": {r"^model\.layers\.1.*": 3, "proj": 99},
        },
    ),
    "transposed": ("gpt2", {}, EVERY),
    "transposed dora": ("gpt2", {}, EVERY | {"use_dora": True}),
    "transposed, then a head": (
        "gpt2",
        {"tie_word_embeddings": False},
        {"target_modules": ["c_proj", "lm_head"]},
    ),
    "embedding": ("llama", {}, {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
    "embedding dora": ("llama", {}, {"target_modules": ["embed_tokens"], "use_dora": True}),
    "modules to save": ("llama", {}, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "biases": ("qwen2", {}, {"bias": "all", "lora_bias": True}),
    "some layers": ("llama", {}, {"layers_to_transform": [0], "target_modules": ["q_proj"]}),
    "rows": ("llama", {}, {"trainable_token_indices": [7, 3, 20]}),
    "tied, rows": ("llama", TIED, {"trainable_token_indices": {"embed_tokens": [7, 3]}}),
    "tied, kept so": ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied, embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "tied, head": ("gpt2", {}, {"target_modules": ["lm_head", "c_attn"]}),
    "tied, saved head": ("gemma2", TIED, {"modules_to_save": ["lm_head"]}),
}
UNTIED = ("tied, embedding", "tied, head", "tied, saved head")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def pair(tmp_path):
    """A base, its adapter, and peft's model of both."""
    return (
        tmp_path / "base",
        tmp_path / "lora",
        adapted(make_model(tmp_path / "base", "llama"), tmp_path / "lora"),
    )


@pytest.mark.parametrize("case", CASES)
def test_a_merged_model_gives_the_logits_of_peft(tmp_path, case):
    family, config, settings = CASES[case]
    base = make_model(tmp_path / "base", family, **config)
    reference = adapted(base, tmp_path / "lora", **settings)
    report = ws.convert(tmp_path / "base", tmp_path / "merged", adapter=tmp_path / "lora")
    found = logits(loaded(tmp_path / "merged"))
    assert (found - logits(base)).abs().max() > 0.01
    assert_close(found, logits(reference))
    assert ("no longer tied" in " ".join(report.notes)) == (case in UNTIED)
    if case not in UNTIED:  # where peft's merge changes both uses, and so differs from the adapter itself
        assert_close(found, logits(reference.merge_and_unload()))
    assert report.merge.survived == pytest.approx(1)


def test_convolutions_and_a_new_head_are_merged(tmp_path):
    config = tf.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], num_labels=3)
    (base := tf.ResNetForImageClassification(config).eval()).save_pretrained(tmp_path / "base")
    settings = {"target_modules": ["convolution"], "use_dora": True, "modules_to_save": ["classifier"]}
    reference, image = adapted(base, tmp_path / "lora", **settings), torch.randn(1, 3, 32, 32)
    assert_close(
        from_pretrained(tmp_path / "base", adapter=tmp_path / "lora")(image).logits, reference(image).logits
    )


@pytest.mark.parametrize("tied", [False, True])
def test_a_grown_vocabulary_brings_its_size_and_its_tokenizer(tmp_path, tied):
    base = make_model(tmp_path / "base", "llama", tie_word_embeddings=tied)
    (tokenizer := make_tokenizer("llama-bpe")).add_tokens([f"<new{n}>" for n in range(9)])
    base.resize_token_embeddings(len(tokenizer))
    reference = adapted(base, tmp_path / "lora")
    reference.save_pretrained(tmp_path / "lora", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "lora")
    ws.convert(tmp_path / "base", tmp_path / "merged", adapter=tmp_path / "lora")
    assert_close(logits(loaded(tmp_path / "merged")), logits(reference))
    assert len(tf.AutoTokenizer.from_pretrained(tmp_path / "merged")) == len(tokenizer)


def test_a_base_without_its_prefix_serves(tmp_path):
    reference = adapted(make_model(tmp_path / "base", "gpt2"), tmp_path / "lora")
    path = tmp_path / "base/model.safetensors"
    save_file({name.removeprefix("transformer."): each for name, each in load_file(path).items()}, path)
    assert_close(logits(from_pretrained(tmp_path / "base", adapter=tmp_path / "lora")), logits(reference))


def test_the_sum_is_rounded_once_and_the_report_says_what_that_lost(tmp_path):
    base = make_model(tmp_path / "base", "llama", dtype=torch.bfloat16)
    reference = adapted(base.float(), tmp_path / "lora", spread=4e-4)
    before, exact = base.state_dict(), reference.merge_and_unload().state_dict()
    report = ws.convert(tmp_path / "base", tmp_path / "merged", adapter=tmp_path / "lora", dtype="bfloat16")
    found, names = (
        load_file(tmp_path / "merged/model.safetensors"),
        [each.name for each in report.merge.tensors],
    )
    before, exact, found = (
        torch.cat([each[name].flatten() for name in names]) for each in (before, exact, found)
    )
    assert (found != exact.bfloat16()).float().mean() < 1e-4
    survived = 1 - (found - exact).square().sum() / (exact - before).square().sum()
    assert report.merge.survived == pytest.approx(survived.item(), abs=1e-3)
    assert report.merge.unchanged == pytest.approx((found == before).float().mean().item())
    assert 0.1 < report.merge.survived < 0.9
    assert "--dtype float32" in report.notes[0]
    wide = ws.convert(tmp_path / "base", tmp_path / "wide", adapter=tmp_path / "lora")
    assert wide.merge.survived > 0.9999
    assert ws.compare(tmp_path / "base", tmp_path / "wide", adapter=tmp_path / "lora").identical
    assert not ws.compare(tmp_path / "base", tmp_path / "merged", adapter=tmp_path / "lora").identical


@pytest.mark.parametrize(
    ("spread", "settings", "dtype"),
    [
        (0.1, {"modules_to_save": ["norm"]}, torch.bfloat16),
        (4e-4, {}, torch.float32),
        (4e-4, {"lora_alpha": 7000, "modules_to_save": ["norm"]}, torch.float32),
    ],
)
def test_the_result_is_float32_only_if_rounding_would_lose_the_update(tmp_path, spread, settings, dtype):
    base = make_model(tmp_path / "base", "llama", dtype=torch.bfloat16)
    adapted(base.float(), tmp_path / "lora", spread, **settings)
    ws.convert(tmp_path / "base", tmp_path / "merged", adapter=tmp_path / "lora")
    assert {each.dtype for each in load_file(tmp_path / "merged/model.safetensors").values()} == {dtype}
    assert loaded(tmp_path / "merged").dtype == dtype
    assert from_pretrained(tmp_path / "base", adapter=tmp_path / "lora").dtype == dtype


def random_settings(random):
    """Settings that touch the two tables in any way that peft allows."""
    settings = {"target_modules": ["q_proj"], "modules_to_save": ["input_layernorm"]}
    rows = {}
    for table in ("embed_tokens", "lm_head"):
        kind = random.choice([None, "target_modules", "modules_to_save", "rows"])
        if kind == "rows":
            rows[table] = random.choice([[7, 3], [5, 20, 7]])
        elif kind:
            settings[kind].append(table)
    flags = {key: random.random() < 0.3 for key in ("use_dora", "use_rslora", "ensure_weight_tying")}
    if rows.keys() == {"embed_tokens"} and random.random() < 0.5:
        rows = rows["embed_tokens"]
    patterns = random.choice([{}, {"alpha_pattern": {"lm_head": 3}}, {"rank_pattern": {"q_proj": 2}}])
    return settings | flags | patterns | {"trainable_token_indices": rows or None}


@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("gemma2", True), ("llama", False)])
def test_random_adapters_merge_as_peft_runs_them(tmp_path, family, tied):
    base, random = make_model(tmp_path / "base", family, layers=1, tie_word_embeddings=tied), Random(family)
    count, merged = 40 if tied else 10, 0
    for number in range(count):
        settings, lora = random_settings(random), tmp_path / f"lora{number}"
        try:
            reference = adapted(base, lora, **copy.deepcopy(settings))
            expected = logits(reference)
        except (ValueError, TypeError, AttributeError):  # peft cannot run every mixture of its settings
            continue
        if random.random() < 0.3:
            reference.save_pretrained(lora, save_embedding_layers=True)
        ws.convert(tmp_path / "base", tmp_path / f"merged{number}", adapter=lora)
        found = logits(loaded(tmp_path / f"merged{number}"))
        assert (found - expected).abs().max() < 2e-5 * expected.abs().max(), settings
        merged += 1
    assert merged > 0.7 * count


@pytest.mark.parametrize("targets", [["embed_tokens"], ["embed_tokens", "lm_head"]])
def test_tables_that_peft_trains_as_one_stay_tied(tmp_path, targets):
    base = make_model(tmp_path / "base", "llama", **TIED)
    reference = adapted(base, tmp_path / "lora", target_modules=targets, ensure_weight_tying=True)
    ws.convert(tmp_path / "base", tmp_path / "merged", adapter=tmp_path / "lora")
    assert "lm_head.weight" not in load_file(tmp_path / "merged/model.safetensors")
    assert_close(logits(loaded(tmp_path / "merged")), logits(reference))


def test_a_head_that_differs_only_in_its_last_row_is_not_taken_for_tied(tmp_path):
    base = make_model(tmp_path / "base", "llama", width=256, layers=1, tie_word_embeddings=False)
    with torch.no_grad():
        base.lm_head.weight[:-1] = base.model.embed_tokens.weight[:-1]
    base.save_pretrained(tmp_path / "base")
    edit(tmp_path / "base/config.json", **TIED)
    reference = adapted(base, tmp_path / "lora", trainable_token_indices=[7])
    assert_close(logits(from_pretrained(tmp_path / "base", adapter=tmp_path / "lora")), logits(reference))


@pytest.mark.parametrize("tied", [True, False])
def test_trained_rows_may_lie_past_the_end_of_a_tied_table(tmp_path, tied):
    base = make_model(tmp_path / "base", "llama", tie_word_embeddings=tied)
    base.resize_token_embeddings((size := base.config.vocab_size) + 2, mean_resizing=False)
    reference = adapted(base, tmp_path / "lora", trainable_token_indices=[size + 1, 3, size])
    reference.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    if tied:
        assert_close(logits(from_pretrained(tmp_path / "base", adapter=tmp_path / "lora")), logits(reference))
    else:
        with pytest.raises(ws.WeightsmithError, match=r"no rows for the new ones in 'lm_head\.weight'"):
            from_pretrained(tmp_path / "base", adapter=tmp_path / "lora")


def test_a_head_that_llama_cpp_cannot_untie_is_refused_for_that_cause(tmp_path):
    adapted(make_model(tmp_path / "base", "gemma2"), tmp_path / "lora", target_modules=["lm_head"])
    with pytest.raises(ws.WeightsmithError, match="head differs from the embedding, through training or an"):
        ws.convert(tmp_path / "base", tmp_path / "a.gguf", adapter=tmp_path / "lora")


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_an_adapter_with_a_classifier_gives_a_model_of_that_class(tmp_path, family):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = tf.AutoConfig.for_model(family, vocab_size=50, pad_token_id=0, **sizes)
    auto = tf.AutoModelForPreTraining if family == "bert" else tf.AutoModelForCausalLM
    auto.from_config(config).save_pretrained(tmp_path / "base")
    base = tf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    reference = adapted(base, tmp_path / "lora", task_type="SEQ_CLS")
    ws.convert(tmp_path / "base", tmp_path / "merged", adapter=tmp_path / "lora")
    assert_close(logits(loaded(tmp_path / "merged", type(base))), logits(reference))
    assert_close(logits(from_pretrained(tmp_path / "merged")), logits(reference))


def test_an_adapter_in_the_models_folder_is_applied_once(pair, tmp_path):
    base, lora, reference = pair
    both = shutil.copytree(lora, shutil.copytree(base, tmp_path / "both"), dirs_exist_ok=True)
    ws.pack(both)
    for source in (both, tmp_path / "both.wsz"):
        assert_close(logits(from_pretrained(source)), logits(reference))
    assert "was applied" in " ".join(ws.convert(both, tmp_path / "merged").notes)
    assert not list((tmp_path / "merged").glob("adapter*"))
    assert_close(logits(loaded(tmp_path / "merged")), logits(reference))
    assert ws.compare(both, tmp_path / "merged").identical
    with pytest.warns(UserWarning, match="was not applied"):
        assert_close(logits(from_pretrained(both, member="model.safetensors")), logits(loaded(base)))


def test_export_and_quantize_take_an_adapter(pair, tmp_path):
    base, lora, reference = pair
    ws.export(base, tmp_path / "a.onnx", adapter=lora)
    feeds = {"input_ids": TOKENS.numpy(), "attention_mask": np.ones_like(TOKENS)}
    assert_close(
        torch.tensor(onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, feeds)[0]), logits(reference)
    )
    ws.quantize(base, tmp_path / "fixed", adapter=lora, scale=2**24)
    assert_close(logits(loaded(tmp_path / "fixed")), logits(reference))


def test_llama_cpp_runs_a_base_with_its_adapter(pair, tmp_path):
    base, lora, reference = pair
    ws.convert(base, tmp_path / "a.gguf", adapter=lora)
    tokens, found = llama_logits(tmp_path / "a.gguf")
    np.testing.assert_allclose(found, reference(torch.tensor([tokens])).logits[0].detach(), atol=1e-3)


def test_inspect_shows_the_rank_the_alpha_and_the_base(pair, cli):
    edit(pair[1] / "adapter_config.json", base_model_name_or_path="owner/model")
    shown = cli("inspect", pair[1]).stdout
    assert "LoRA, rank 4, alpha 7" in shown
    assert "owner/model" in shown


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"peft_type": "LOHA"}, "LOHA"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"arrow_config": {"top_k": 3}}, "arrow_config"),
        ({"use_next_years_variant": True}, "use_next_years_variant"),
        ({"use_dora": True}, "q_proj"),
        ({"r": 8}, "rank 8"),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"rank_pattern": {"(": 4}}, "rank_pattern"),
    ],
)
def test_what_is_not_plain_lora_is_refused_by_name(pair, tmp_path, fields, named):
    edit(pair[1] / "adapter_config.json", **fields)
    with pytest.raises(ws.WeightsmithError, match=named):
        ws.convert(pair[0], tmp_path / "merged", adapter=pair[1])
    assert not (tmp_path / "merged").exists()


@pytest.mark.parametrize(
    ("family", "sizes", "named"),
    [
        ("llama", {"width": 32}, r"layers\.0\.self_attn\.q_proj\.weight' of \[64, 64\]"),
        ("llama", {"layers": 1}, r"layers\.1\.self_attn\.q_proj\.weight', which the base lacks"),
        ("llama", {"layers": 3}, r"nothing for 'model\.layers\.2\."),
        ("gpt2", {}, "which the base lacks"),
    ],
)
def test_an_adapter_for_another_base_names_the_tensor(pair, tmp_path, family, sizes, named):
    make_model(tmp_path / "other", family, **sizes)
    with pytest.raises(ws.WeightsmithError, match=named):
        ws.convert(tmp_path / "other", tmp_path / "merged", adapter=pair[1])


def test_an_adapter_is_neither_a_model_nor_an_output(pair):
    base, lora, _ = pair
    with pytest.raises(ws.WeightsmithError, match="is an adapter"):
        from_pretrained(lora)
    with pytest.raises(ws.WeightsmithError, match="no PEFT adapter"):
        from_pretrained(base, adapter=base)
    with pytest.raises(ws.WeightsmithError, match="input"):
        ws.convert(base, lora / "adapter_model.safetensors", adapter=lora, force=True)
