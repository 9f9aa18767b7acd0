"""Calibrating and judging a transformers model one block at a time."""

import errno
import json
import os
import shutil
import weakref
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import weightsmith as ws
from tests.torch.tiny_language_model import WORDS, save_language_model, save_text, save_tokenizer
from weightsmith.formats.statistics import open_statistics
from weightsmith.sources.source import open_source
from weightsmith.storage.workspace import Workspace, workspace_for
from weightsmith.torch import lazy
from weightsmith.torch.calibration.passes import gather_statistics

calibrate = partial(ws.calibrate, blend=False)

SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
}
FAMILIES = {
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES, tie_word_embeddings=False)),
    "gpt2": lambda: tf.GPT2LMHeadModel(
        tf.GPT2Config(vocab_size=len(WORDS), n_positions=64, n_embd=32, n_layer=2, n_head=2)
    ),
    "gemma2": lambda: tf.Gemma2ForCausalLM(
        tf.Gemma2Config(**SIZES, head_dim=8, sliding_window=16, final_logit_softcapping=2.0)
    ),
    "gemma3": lambda: tf.Gemma3ForCausalLM(tf.Gemma3TextConfig(**SIZES, head_dim=8, sliding_window=16)),
    "gemma4": lambda: tf.Gemma4ForCausalLM(
        tf.Gemma4TextConfig(
            **SIZES | {"num_hidden_layers": 4, "head_dim": 8, "global_head_dim": 16, "sliding_window": 16},
            layer_types=["sliding_attention", "full_attention"] * 2,
            num_kv_shared_layers=2,
            hidden_size_per_layer_input=0,
        )
    ),
    "mixtral": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(**SIZES, num_local_experts=4)),
    "t5": lambda: tf.T5ForConditionalGeneration(
        tf.T5Config(vocab_size=len(WORDS), d_model=32, d_ff=32, d_kv=4, num_layers=2, n_positions=64)
    ),
    "albert": lambda: tf.AlbertForMaskedLM(tf.AlbertConfig(**SIZES, embedding_size=16)),
}


def saved(folder, family, **options):
    torch.manual_seed(0)
    FAMILIES[family]().save_pretrained(folder, **options)
    save_tokenizer(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"model_max_length": 64}))
    return folder


def loaded(folder, family):
    return type(FAMILIES[family]()).from_pretrained(folder, experts_implementation="eager")


def batch_of(window, family):
    if family != "t5":
        return {"input_ids": window}
    return {
        "input_ids": window[:, :32],
        "decoder_input_ids": torch.nn.functional.pad(window[:, 32:-1], (1, 0)),
    }


def statistics_of(folder):
    return open_statistics(folder.with_suffix(".stats"), open_source(folder).model())


def assert_alike(found, expected):
    for part in ("hessian", "mean", "sensitivity", "coupling"):
        if (wanted := getattr(expected, part)) is None:
            assert getattr(found, part) is None
        else:
            np.testing.assert_allclose(getattr(found, part), wanted, atol=1e-3 * np.abs(wanted).max() + 1e-9)


@pytest.fixture
def text(tmp_path):
    save_text(tmp_path / "text", 256)
    return tmp_path / "text"


@pytest.mark.parametrize("family", FAMILIES)
def test_blocks_give_the_statistics_of_the_whole_model(tmp_path, family):
    folder, windows = (
        saved(tmp_path / "model", family, save_original_format=False),
        save_text(tmp_path / "text", 256),
    )
    report = calibrate(folder, text=tmp_path / "text")
    whole = gather_statistics(
        loaded(folder, family), [batch_of(each, family) for each in windows.reshape(4, 1, 64)]
    )
    found = statistics_of(folder)
    assert report.unreached == []
    assert not any("whole" in note for note in report.notes)
    assert sorted(found) == sorted(whole)
    for name in whole:
        assert_alike(found[name], whole[name])


def test_experts_that_a_file_keeps_apart_get_their_own_statistics(tmp_path, text):
    apart, stacked = (
        saved(tmp_path / "apart", "mixtral"),
        saved(tmp_path / "stacked", "mixtral", save_original_format=False),
    )
    assert calibrate(apart, text=text).unreached == calibrate(stacked, text=text).unreached == []
    both = statistics_of(stacked)["model.layers.1.mlp.experts.gate_up_proj"]
    up = statistics_of(apart)["model.layers.1.block_sparse_moe.experts.2.w3.weight"]
    np.testing.assert_allclose(up.hessian[0], both.hessian[2], atol=1e-4)
    np.testing.assert_allclose(up.sensitivity[0], both.sensitivity[2, 48:], rtol=1e-4)
    for folder in (apart, stacked):
        losses = []
        for calibration in (None, folder.with_suffix(".stats")):
            report = ws.pack(folder, bits=5, calibration=calibration, force=True)
            losses.append(ws.compare(folder, report.output, text=text).run.outputs[0].kl)
        assert report.uncalibrated == {}
        assert losses[1] < losses[0]


@pytest.mark.parametrize("family", ["t5", "gemma2", "mixtral"])
def test_compare_gives_the_figures_of_the_whole_models(tmp_path, family):
    a, windows = saved(tmp_path / "a", family), save_text(tmp_path / "text", 128).reshape(2, 64)
    b = shutil.copytree(a, tmp_path / "b")
    save_file(
        {n: t + 0.01 * torch.randn_like(t) for n, t in load_file(a / "model.safetensors").items()},
        b / "model.safetensors",
    )
    labels = windows[:, 32:].contiguous() if family == "t5" else windows
    first, second = (loaded(each, family)(**batch_of(windows, family), labels=labels) for each in (a, b))
    kl = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=o.logits.double()) for o in (first, second))
    )
    run = ws.compare(a, b, text=tmp_path / "text").run
    assert run.outputs[0].kl == pytest.approx(kl.mean().item(), rel=1e-3)
    assert run.perplexity_a == pytest.approx(first.loss.exp().item(), rel=1e-4)


def test_a_budget_is_met_on_an_encoder_decoder(tmp_path, text):
    folder = saved(tmp_path / "model", "t5")
    report = ws.pack(folder, budget="kl=0.02", text=text)
    assert report.passed
    assert 0.005 < ws.compare(folder, report.output, text=text).run.outputs[0].kl <= 0.02


@pytest.mark.parametrize("verb", ["calibrate", "compare"])
def test_only_one_block_is_in_memory_at_a_time(tmp_path, text, monkeypatch, verb):
    folder, alive, most = saved(tmp_path / "model", "llama"), weakref.WeakValueDictionary(), []
    convert = lazy.to_torch

    def watched(name, array):
        alive[name] = tensor = convert(name, array)
        most.append(
            {each.split(".")[2] for each, values in alive.items() if ".layers." in each and values.numel()}
        )
        return tensor

    monkeypatch.setattr(lazy, "to_torch", watched)
    calibrate(folder, text=text) if verb == "calibrate" else ws.compare(folder, folder, text=text)
    assert set().union(*most) == {"0", "1", "2"}
    assert max(map(len, most)) == 1


def test_a_model_whose_blocks_cannot_be_found_runs_whole_and_says_so(tmp_path, text, monkeypatch):
    folder = saved(tmp_path / "model", "llama")
    calibrate(folder, text=text)
    expected = dict(statistics_of(folder))
    (tmp_path / "model.stats").unlink()
    monkeypatch.setattr("weightsmith.torch.language.find_blocks", lambda module: [])
    assert any("ran whole" in note for note in calibrate(folder, text=text).notes)
    for name, layer in statistics_of(folder).items():
        assert_alike(layer, expected.pop(name))
    assert not expected


def test_a_model_whose_blocks_give_more_than_tensors_runs_whole_and_says_so(tmp_path, text, monkeypatch):
    folder, layer = saved(tmp_path / "model", "albert"), tf.models.albert.modeling_albert.AlbertLayerGroup
    calibrate(folder, text=text)
    expected, forward = dict(statistics_of(folder)), layer.forward

    def boxed(self, states, *args, **kwargs):
        return SimpleNamespace(states=forward(self, getattr(states, "states", states), *args, **kwargs))

    transformer = tf.models.albert.modeling_albert.AlbertTransformer
    outer = transformer.forward
    monkeypatch.setattr(layer, "forward", boxed)
    monkeypatch.setattr(
        transformer, "forward", lambda *args, **kwargs: (outer(*args, **kwargs).last_hidden_state.states,)
    )
    assert "gives more than tensors" in " ".join(calibrate(folder, text=text, force=True).notes)
    for name, found in statistics_of(folder).items():
        assert_alike(found, expected.pop(name))
    assert not expected


def test_a_model_that_rescales_its_weights_as_it_runs_gives_its_own_outputs(tmp_path):
    config = tf.RwkvConfig(
        vocab_size=len(WORDS), context_length=64, hidden_size=32, num_hidden_layers=4, rescale_every=1
    )
    tf.RwkvForCausalLM(config).save_pretrained(tmp_path / "model")
    save_tokenizer(tmp_path / "model")
    window = save_text(tmp_path / "text", 48).reshape(1, -1)
    loss = tf.RwkvForCausalLM.from_pretrained(tmp_path / "model")(window, labels=window).loss
    run = ws.compare(tmp_path / "model", tmp_path / "model", text=tmp_path / "text").run
    assert run.perplexity_a == pytest.approx(loss.exp().item(), rel=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
@pytest.mark.parametrize("share", [0.2, 0.45, 0.6, 0.8, 0.99])
def test_a_run_that_is_cut_short_resumes_to_the_same_file(tmp_path, text, monkeypatch, family, share):
    folder, written, write = saved(tmp_path / "model", family), [], Workspace.write
    limit = None

    def counted(workspace, name, chunks):
        if len(written) == limit:
            raise KeyboardInterrupt
        written.append(name)
        write(workspace, name, chunks)

    monkeypatch.setattr(Workspace, "write", counted)
    calibrate(folder, tmp_path / "whole.stats", text=text)
    total, limit = len(written), int(share * len(written))
    written.clear()
    with pytest.raises(KeyboardInterrupt):
        calibrate(folder, text=text)
    assert not (tmp_path / "model.stats").exists()
    done, limit = len(written), None
    report = calibrate(folder, text=text)
    assert (tmp_path / "model.stats").read_bytes() == (tmp_path / "whole.stats").read_bytes()
    assert len(written) - done < total
    assert any("earlier run" in note for note in report.notes)
    assert sorted(os.listdir(tmp_path)) == ["model", "model.stats", "text", "whole.stats"]


def test_a_full_disk_leaves_no_file_and_the_next_run_resumes(cli, tmp_path, text, monkeypatch):
    folder, replace = saved(tmp_path / "model", "llama"), Workspace.write

    def full(chunks):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        yield

    with monkeypatch.context() as patch:
        patch.setattr(
            Workspace,
            "write",
            lambda w, name, chunks: replace(w, name, full(chunks) if name == "block-1.part" else chunks),
        )
        outcome = cli("calibrate", folder, "--text", text, "--no-blend")
    assert (outcome.status, "space" in outcome.stderr, (tmp_path / "model.stats").exists()) == (
        1,
        True,
        False,
    )
    assert "earlier run" in cli("calibrate", folder, "--text", text, "--no-blend").stdout


def test_what_an_earlier_run_left_never_serves_other_text(tmp_path, text, monkeypatch):
    folder = saved(tmp_path / "model", "llama")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(
            "weightsmith.jobs.calibrate.join_parts",
            lambda *_: (_ for _ in ()).throw(KeyboardInterrupt),
        )
        calibrate(folder, text=text)
    save_text(text, 256, seed=1)
    calibrate(folder, text=text)
    calibrate(folder, tmp_path / "fresh.stats", text=text)
    assert (tmp_path / "model.stats").read_bytes() == (tmp_path / "fresh.stats").read_bytes()


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def swap_two_words(folder):
    text = (folder / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(text.replace('"w7"', '"w"').replace('"w8"', '"w7"'))


CHANGES = {
    "nothing": lambda folder: None,
    "tokenizer": swap_two_words,
    "template": lambda folder: (folder / "chat_template.jinja").write_text("w9 {{ messages[0].content }} w3"),
    "generation": lambda folder: edit(folder / "generation_config.json", eos_token_id=[4, 5, 6]),
    "config": lambda folder: edit(folder / "config.json", rms_norm_eps=0.1),
    "tokens": lambda folder: None,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_run_resumes_only_if_nothing_that_made_its_samples_has_changed(tmp_path, monkeypatch, change):
    folder = saved(tmp_path / "model", "llama")
    with monkeypatch.context() as patch:
        patch.setattr("weightsmith.torch.calibration.pretrained._sweep", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            ws.calibrate(folder, tokens=256)
    CHANGES[change](folder)
    options = {"tokens": 512 if change == "tokens" else 256}
    report = ws.calibrate(folder, **options)
    ws.calibrate(folder, tmp_path / "fresh.stats", **options)
    assert any("earlier run" in note for note in report.notes) == (change == "nothing")
    assert (tmp_path / "model.stats").read_bytes() == (tmp_path / "fresh.stats").read_bytes()


def test_two_runs_do_not_share_one_output(tmp_path, text):
    folder = saved(tmp_path / "model", "llama")
    with (
        workspace_for(tmp_path / "model.stats", "other work"),
        pytest.raises(ws.WeightsmithError, match="Another run"),
    ):
        calibrate(folder, text=text)


@pytest.mark.parametrize(
    ("target", "stand_in", "message"),
    [
        ("psutil.virtual_memory", lambda: SimpleNamespace(available=1000), r"needs about .* of memory"),
        ("shutil.disk_usage", lambda path: SimpleNamespace(free=1000), r"needs about .* of disk"),
    ],
)
def test_work_that_cannot_fit_is_refused_at_once(tmp_path, text, monkeypatch, target, stand_in, message):
    folder = saved(tmp_path / "model", "llama")
    monkeypatch.setattr(target, stand_in)
    with pytest.raises(ws.WeightsmithError, match=message):
        calibrate(folder, text=text)
    assert sorted(os.listdir(tmp_path)) == ["model", "text"]


def test_a_weight_with_nan_is_named(tmp_path, text):
    folder = save_language_model(tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(ws.WeightsmithError, match=r"'model\.layers\.1\.mlp\.up_proj\.weight' holds NaN"):
        calibrate(folder, text=text)


def test_an_embedding_that_a_file_holds_twice_has_statistics_under_both_names(tmp_path, text):
    folder = save_language_model(tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    save_file(
        weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()},
        folder / "model.safetensors",
    )
    assert calibrate(folder, text=text).unreached == []


def test_wide_layers_get_more_text(tmp_path):
    config = tf.LlamaConfig(
        **SIZES | {"intermediate_size": 4400, "num_hidden_layers": 1, "max_position_embeddings": 512}
    )
    tf.LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    save_tokenizer(tmp_path / "model")
    save_text(tmp_path / "text", 12_000)
    assert calibrate(tmp_path / "model", text=tmp_path / "text").tokens >= 2 * 4400


@pytest.mark.parametrize(("device", "status"), [("tpu", 2), ("cuda:99", 1)])
def test_a_device_that_is_not_there_is_refused(cli, tmp_path, text, device, status):
    assert (
        cli("calibrate", saved(tmp_path / "model", "llama"), "--text", text, "--device", device).status
        == status
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_gpu_gives_the_statistics_of_the_cpu(tmp_path, text, family):
    folder = saved(tmp_path / "model", family)
    calibrate(folder, text=text)
    expected = dict(statistics_of(folder))
    calibrate(folder, text=text, device="cuda", force=True)
    for name, layer in statistics_of(folder).items():
        assert_alike(layer, expected[name])
