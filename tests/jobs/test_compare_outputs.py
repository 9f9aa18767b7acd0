import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import weightsmith as ws
from tests.jobs.matmul_graph import save_matmul
from tests.torch.tiny_language_model import WORDS, save_language_model, save_text, save_tokenizer


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """`a` is a model's folder, `b` a noisy copy of it, and `bare.safetensors` the weights of `b` alone."""
    home = tmp_path_factory.mktemp("judging")
    shutil.copytree(save_language_model(home / "a"), home / "b")
    noisy = {k: v + 0.01 * torch.randn_like(v) for k, v in load_file(home / "a/model.safetensors").items()}
    save_file(noisy, home / "b/model.safetensors")
    save_file(noisy, home / "bare.safetensors")
    return home


@pytest.fixture(scope="module")
def expected(home):
    tokens = save_text(home / "text", 128).reshape(2, 64)
    a, b = (transformers.AutoModelForCausalLM.from_pretrained(home / n)(tokens, labels=tokens) for n in "ab")
    distributions = (torch.distributions.Categorical(logits=each.logits.double()) for each in (a, b))
    return {
        "kl": torch.distributions.kl_divergence(*distributions).mean().item(),
        "top1": (a.logits.argmax(-1) == b.logits.argmax(-1)).float().mean().item(),
        "perplexities": (a.loss.exp().item(), b.loss.exp().item()),
    }


@pytest.mark.parametrize(
    ("a", "b"), [("a", "b"), ("a", "bare.safetensors"), ("a/model.safetensors", "bare.safetensors")]
)
def test_text_gives_kl_agreement_and_perplexity(home, expected, a, b):
    run = ws.compare(home / a, home / b, text=home / "text").run
    assert (run.samples, run.tokens, run.outputs[0].top1_agreement) == (2, 128, expected["top1"])
    assert run.outputs[0].kl == pytest.approx(expected["kl"], 1e-3)
    assert (run.perplexity_a, run.perplexity_b) == pytest.approx(expected["perplexities"], 1e-4)


def test_either_side_may_be_an_archive_and_lend_its_config(home, expected, tmp_path):
    ws.pack(home / "b", tmp_path / "b.wsz")
    ws.pack(home / "a/model.safetensors", tmp_path / "a.wsz")
    run = ws.compare(tmp_path / "a.wsz", tmp_path / "b.wsz", text=home / "text").run
    assert run.outputs[0].kl == pytest.approx(expected["kl"], 1e-3)


@pytest.mark.parametrize(("factor", "status"), [(1.01, 0), (0.99, 3)])
def test_a_budget_on_text_sets_the_exit_status(cli, home, expected, factor, status):
    budget = f"kl={factor * expected['kl']}"
    outcome = cli("compare", home / "a", home / "b", "--text", home / "text", "--budget", budget)
    assert (outcome.status, "perplexity" in outcome.stdout) == (status, True)


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--atol", 0.1], 3)])
def test_a_budget_on_inputs_sets_the_exit_status(cli, tmp_path, flags, status):
    a = save_matmul(tmp_path / "a.onnx", np.ones((3, 2)))
    b = save_matmul(tmp_path / "b.onnx", np.full((3, 2), 1.25))
    np.savez(tmp_path / "x.npz", x=np.ones((4, 3), np.float32))
    command = "compare", a, b, "--inputs", tmp_path / "x.npz", *flags, "--budget"
    assert [cli(*command, budget).status for budget in ("error=0.26", "error=0.24")] == [status, 3]


def test_a_model_that_gives_nan_fails_any_budget(home, expected, tmp_path):
    weights = load_file(home / "bare.safetensors")
    weights["model.norm.weight"][0] = torch.nan
    save_file(weights, tmp_path / "nan.safetensors")
    report = ws.compare(home / "a", tmp_path / "nan.safetensors", text=home / "text", budget="kl=100")
    assert (report.passed, report.run.perplexity_b) == (False, None)


def test_an_encoder_is_evaluated_by_its_hidden_states(cli, home, expected, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=len(WORDS), **sizes)
    transformers.BertModel(config, add_pooling_layer=False).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    command = "compare", tmp_path, tmp_path, "--text", home / "text", "--json", "--budget"
    run = cli(*command, "error=1e-9").json["run"]
    assert (run["outputs"][0]["relative_error"], run["perplexity_a"]) == (0, None)
    assert cli(*command, "kl=1").status == 2


def test_a_long_text_is_sampled_even_through_wide_characters(home, tmp_path):
    words = np.random.default_rng(0).choice([*WORDS, *["語語語"] * 48], 150_001)
    (tmp_path / "long").write_text(" ".join(words), "utf-8")
    assert ws.compare(home / "a", home / "a", text=tmp_path / "long").run.tokens == 4096


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("a b --budget kl=1", 2, "Add --text"),
        ("a b --text text --inputs text", 2, "Give one"),
        ("bare.safetensors bare.safetensors --text text", 1, "config.json"),
        ("a b --text absent", 1, "does not exist"),
        ("a b --text a", 1, "is a folder"),
        ("a b --text empty", 1, "too little text"),
        ("a b --text bare.safetensors", 1, "not UTF-8"),
        ("a other.safetensors --text text", 1, "does not fit the config"),
    ],
)
def test_bad_input_is_explained(cli, home, expected, monkeypatch, arguments, status, message):
    monkeypatch.chdir(home)
    (home / "empty").touch()
    save_file({"w": torch.ones(2)}, "other.safetensors")
    outcome = cli("compare", *arguments.split())
    assert (outcome.status, message in " ".join(outcome.stderr.split())) == (status, True)
