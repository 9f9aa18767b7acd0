"""Quantised GGUF files, run by the real llama.cpp."""

import subprocess
import sys
from itertools import pairwise

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import weightsmith as ws
from tests.formats.llama_cpp import (
    FAMILIES,
    TEXT,
    llama_logits,
    make_model,
    run,
    transformers_logits,
)
from tests.formats.test_adapters import adapted
from tests.llama.models import make_gguf
from weightsmith.formats.gguf.presets import PRESETS
from weightsmith.formats.gguf.types import TYPES
from weightsmith.formats.statistics import open_statistics
from weightsmith.sources.source import open_source


def kl(expected, found):
    p, q = (torch.tensor(each).double().log_softmax(-1) for each in (expected, found))
    return (p.exp() * (p - q)).sum(-1).mean().item()


def llama_kl(path, model, text=TEXT * 3):
    tokens, logits = llama_logits(path, text)
    return kl(transformers_logits(model, tokens), logits)


def types_in(path):
    return {each.name: each.tensor_type.name for each in gguf.GGUFReader(path).tensors}


def tensor_bytes(path):
    return sum(each.n_bytes for each in gguf.GGUFReader(path).tensors)


def imatrix_of(floats, text, name="imatrix.gguf", *flags):
    path = floats.with_name(name)
    run("llama-imatrix", "-m", floats, "-f", text, "-o", path, "-c", 128, "--chunks", 8, "-t", 1, *flags)
    return path


def llama_quantized(floats, text, preset):
    """The smallest presets need an importance matrix."""
    matrix = ("--imatrix", imatrix_of(floats, text)) if preset in ("IQ2_M", "Q2_K_S", "IQ3_XS") else ()
    run("llama-quantize", *matrix, floats, path := floats.with_name("theirs.gguf"), preset, 1)
    return path


def shuffled(seed, words=500):
    return " ".join(np.random.default_rng(seed).choice(TEXT.split(" "), words))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "text.txt").write_text(shuffled(seed=0))
    return path


@pytest.fixture(scope="module")
def wide(tmp_path_factory, text):
    """A model whose rows fit every type, and the options that calibrate it without running it again."""
    folder = tmp_path_factory.mktemp("wide") / "model"
    model = make_model(folder, "llama", width=256, inner=256)
    return folder, model, {"calibration": ws.calibrate(folder, text=text, blend=False).output, "text": text}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_runs_and_loses_what_the_report_says(tmp_path, text, family):
    model = make_model(tmp_path / "model", family)
    # One window, so that the report and llama.cpp see the same tokens.
    (other := tmp_path / "other.txt").write_text(unseen := shuffled(seed=1, words=80))
    options = {"calibration": ws.calibrate(tmp_path / "model", text=text, blend=False).output, "text": other}
    fine = ws.quantize(tmp_path / "model", tmp_path / "fine.gguf", precision="q8_0", **options)
    assert fine.uncalibrated == {}
    limit = 0.03 if family == "mixtral" or family.endswith(("moe", "moe_text")) else 0.003  # routing may flip
    assert llama_kl(tmp_path / "fine.gguf", model) < limit
    coarse = ws.quantize(tmp_path / "model", tmp_path / "coarse.gguf", precision="q4_0", **options)
    tokens, logits = llama_logits(tmp_path / "coarse.gguf", unseen)
    found = kl(*(each[len(tokens) // 2 :] for each in (transformers_logits(model, tokens), logits)))
    assert found == pytest.approx(coarse.run.outputs[0].kl, rel=0.1)


def test_a_model_whose_layers_differ_in_their_heads_writes_its_own_text(tmp_path):
    make_model(tmp_path / "model", "gemma4_unified_text")
    assert "own samples" in ws.calibrate(tmp_path / "model", tokens=256).data


def test_statistics_follow_a_matrix_whose_inputs_are_reordered(tmp_path, text):
    make_model(tmp_path / "model", "qwen3_5_text")
    floats, name = ws.convert(tmp_path / "model", tmp_path / "floats.gguf").output, "blk.0.ssm_out.weight"
    own, other = (
        ws.calibrate(x, f"{x}.stats", text=text, blend=False).output for x in (tmp_path / "model", floats)
    )
    hessian = open_statistics(other, open_source(floats).model())[name].hessian[0]  # in llama.cpp's order

    def loss(output, **options):
        ws.quantize(tmp_path / "model", tmp_path / output, precision="q4_0", **options)
        error = ws.load(tmp_path / output)[name] - ws.load(floats)[name]
        return np.trace(error @ hessian @ error.T)

    assert loss("fitted.gguf", calibration=own, text=text) < 0.9 * loss("blind.gguf", no_calibration=True)


def test_a_huge_table_is_rounded_in_bands_that_make_one_matrix(wide, tmp_path, monkeypatch):
    folder, model, options = wide
    ws.quantize(folder, tmp_path / "whole.gguf", bits=5, **options)
    monkeypatch.setattr("weightsmith.quant.quantizer._MOST_AT_ONCE", 70_000)
    ws.quantize(folder, tmp_path / "bands.gguf", bits=5, **options)
    assert llama_kl(tmp_path / "bands.gguf", model) == pytest.approx(
        llama_kl(tmp_path / "whole.gguf", model), rel=0.25
    )


def test_every_type_is_used_throughout_and_more_bits_lose_less(wide, tmp_path):
    folder, model, options = wide
    losses = {}
    for name in TYPES:
        report = ws.quantize(folder, path := tmp_path / f"{name}.gguf", precision=name.lower(), **options)
        assert set(types_in(path).values()) == {name, "F32"}
        assert {each.precision for each in report.layers} == {name}
        losses[name] = llama_kl(path, model)
    by_width = [losses[name] for name in ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")]
    assert all(wider < narrower / 2 for narrower, wider in pairwise(by_width))
    assert max(losses[name] for name in ("IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1")) < losses["Q3_K"] / 2
    codebooks = [losses[name] for name in ("IQ2_XXS", "IQ2_S", "IQ3_XXS", "IQ3_S")]
    assert codebooks == sorted(codebooks, reverse=True)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_has_the_size_of_llama_quantizes_file_and_loses_less(wide, tmp_path, preset):
    folder, model, options = wide
    ws.convert(folder, tmp_path / "floats.gguf")
    theirs = llama_quantized(tmp_path / "floats.gguf", options["text"], preset)
    ws.quantize(folder, ours := tmp_path / "ours.gguf", precision=preset.lower(), **options)
    assert 0.99 * tensor_bytes(theirs) < tensor_bytes(ours) <= tensor_bytes(theirs)
    assert llama_kl(ours, model) < llama_kl(theirs, model)


@pytest.mark.parametrize("bits", [2.4, 3.1, 4.75, 7])
def test_bits_count_all_tensor_bytes_over_all_weights(wide, tmp_path, bits):
    report = ws.quantize(wide[0], tmp_path / "a.gguf", bits=bits, **wide[2])
    found = 8 * tensor_bytes(tmp_path / "a.gguf") / wide[1].num_parameters()
    assert bits - 0.05 < found <= bits
    assert report.bits_per_weight == pytest.approx(found)
    assert {each.name: each.precision for each in report.layers}.items() <= types_in(
        tmp_path / "a.gguf"
    ).items()


@pytest.fixture(scope="module")
def wide_floats(wide):
    """The same model as a GGUF file, with statistics from its own samples."""
    floats = ws.convert(wide[0], wide[0].with_name("own.gguf")).output
    return floats, {"calibration": ws.calibrate(floats, tokens=8192).output, "force": True}


def test_under_four_bits_refitting_is_the_default_and_loses_less(wide_floats):
    floats, options = wide_floats
    refitted, plain = (
        ws.quantize(floats, precision="iq2_m", refit=each, **options) for each in (None, False)
    )
    assert (refitted.refitted, plain.refitted) == ("the model's own samples", None)
    assert refitted.run.outputs[0].kl < 0.9 * plain.run.outputs[0].kl


def test_statistics_from_a_text_are_not_pulled_towards_the_models_own_samples(wide, tmp_path):
    report = ws.quantize(wide[0], tmp_path / "a.gguf", bits=3, **wide[2])
    assert report.refitted is None
    assert any("--text in place of --calibration" in each for each in report.notes)


def test_without_llama_cpp_nothing_is_refitted_and_a_note_says_so(wide_floats, tmp_path, monkeypatch):
    floats, options = wide_floats
    ws.quantize(floats, tmp_path / "a.gguf", bits=3, refit=False, **options)
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    report = ws.quantize(floats, tmp_path / "b.gguf", bits=3, **options)
    assert any("not refitted" in each and "[llama]" in each for each in report.notes)
    assert (tmp_path / "b.gguf").read_bytes() == (tmp_path / "a.gguf").read_bytes()
    with pytest.raises(ws.WeightsmithError, match=r"\[llama\]"):
        ws.quantize(floats, tmp_path / "c.gguf", refit=True, **options)


def test_a_budget_is_met_narrowly_or_nothing_is_written(wide, tmp_path):
    with pytest.raises(ws.WeightsmithError, match="was calibrated on"):
        ws.quantize(wide[0], tmp_path / "a.gguf", budget="kl=0.01", **wide[2])
    (other := tmp_path / "other.txt").write_text(shuffled(seed=1))
    options = wide[2] | {"text": other}
    report = ws.quantize(wide[0], tmp_path / "a.gguf", budget="kl=0.01", **options)
    assert 0.006 < report.run.outputs[0].kl <= 0.01
    with pytest.raises(ws.CheckError, match="Nothing was written"):
        ws.quantize(wide[0], tmp_path / "b.gguf", budget="kl=1e-9", **options)
    assert not (tmp_path / "b.gguf").exists()


@pytest.mark.parametrize("name", ["Q4_K", "IQ3_S"])
def test_rows_that_do_not_fit_get_the_nearest_type_and_the_report_says_so(tmp_path, cli, name):
    make_model(tmp_path / "model", "llama", width=64, inner=256)
    shown = cli(
        "quantize", tmp_path / "model", "-o", tmp_path / "a.gguf", "--precision", name, "--no-calibration"
    ).stdout
    types = types_in(tmp_path / "a.gguf")
    assert (types["blk.0.ffn_down.weight"], types["blk.0.ffn_up.weight"]) == (name, "IQ4_NL")
    assert "no multiple of 256" in shown
    layers = ws.quantize(tmp_path / "model", precision="iq3_m", no_calibration=True).layers
    assert {each.reason for each in layers} == {None, "its rows of 64 are no multiple of 256"}


def test_with_no_data_it_writes_its_own_and_with_an_adapter_that_is_merged_first(tmp_path):
    base = make_model(tmp_path / "base", "llama", max_position_embeddings=128)
    reference = adapted(base, tmp_path / "lora", spread=0.3)
    report = ws.quantize(tmp_path / "base", adapter=tmp_path / "lora", precision="q8_0")
    assert report.adapter == str(tmp_path / "lora")
    assert report.calibration == report.run.data == "the model's own samples"
    assert (
        llama_kl(tmp_path / "base_Q8_0.gguf", reference)
        < 0.003
        < llama_kl(tmp_path / "base_Q8_0.gguf", base) / 10
    )
    assert sorted(each.name for each in tmp_path.iterdir() if each.suffix in ("", ".partial")) == [
        "base",
        "lora",
    ]


def test_without_llama_cpp_torch_measures_the_same_weights(wide, tmp_path, monkeypatch):
    first = ws.quantize(wide[0], tmp_path / "a.gguf", precision="q3_k", **wide[2])
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    second = ws.quantize(wide[0], tmp_path / "b.gguf", precision="q3_k", **wide[2])
    assert (first.engine, second.engine) == ("llama.cpp", "torch")
    assert first.run.outputs[0].kl == pytest.approx(second.run.outputs[0].kl, rel=0.2)


def test_what_is_installed_does_not_change_what_is_written(wide, tmp_path, cli):
    folder, model, options = wide
    program = "import sys; sys.modules.update(torch=None, llama_cpp=None); "
    program += "from weightsmith.cli.app import main; main()"

    def without_torch(*flags):
        command = [sys.executable, "-c", program, "quantize", folder, "-o", tmp_path / "a.gguf", "--force"]
        return subprocess.run([*command, *flags], capture_output=True, text=True)

    refused = without_torch()
    assert (refused.returncode, list(tmp_path.iterdir())) == (1, [])
    assert all(word in refused.stderr for word in ("[torch]", "--no-calibration"))
    losses = []
    for flags in (["--no-calibration"], ["--calibration", options["calibration"]]):
        assert without_torch(*flags).returncode == 0
        cli("quantize", folder, "-o", tmp_path / "b.gguf", "--force", "--text", options["text"], *flags)
        assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()
        losses.append(llama_kl(tmp_path / "a.gguf", model))
    assert losses[1] < losses[0] < 0.1


def test_no_calibration_runs_the_model_only_to_measure(wide, tmp_path):
    plain = ws.quantize(wide[0], tmp_path / "a.gguf", no_calibration=True)
    assert (plain.run, plain.calibration, plain.passed) == (None, None, None)
    measured = ws.quantize(wide[0], tmp_path / "b.gguf", no_calibration=True, text=wide[2]["text"])
    assert measured.calibration is None
    assert measured.run.data.startswith(str(wide[2]["text"]))


def test_text_is_blended_unless_that_is_declined(tmp_path, text, cli):
    make_model(tmp_path / "model", "llama", max_position_embeddings=128)
    command = "quantize", tmp_path / "model", "-o", tmp_path / "a.gguf", "--text", text, "--force", "--json"
    assert "own samples" in cli(*command).json["calibration"]
    assert "own samples" not in cli(*command, "--no-blend").json["calibration"]


def test_a_loss_that_is_too_large_for_its_bits_is_unusable_unless_a_budget_allows_it(tmp_path, text, cli):
    """In every block, a weight that its input never reaches sets the scale, and the rest become coarse."""
    make_model(folder := tmp_path / "model", "llama")
    tensors = load_file(path := folder / "model.safetensors")
    tensors["model.layers.0.input_layernorm.weight"][::32] = 0
    tensors["model.layers.0.self_attn.v_proj.weight"][:, ::32] = 30
    save_file(tensors, path)
    command = "quantize", folder, "-o", tmp_path / "a.gguf", "--no-calibration", "--text", text, "--force"
    outcome = cli(*command, "--precision", "q8_0", "--json")
    assert 0.1 < outcome.json["run"]["outputs"][0]["kl"] < 1
    assert (outcome.status, "KL divergence" in outcome.stderr) == (3, True)
    assert cli(*command, "--budget", "kl=2", "--json").json["passed"] is True


@pytest.mark.parametrize(
    ("name", "factor", "said"),
    [("model.layers.0.mlp.up_proj.weight", 1e-9, "up_proj"), ("model.norm.weight", np.nan, "output_norm")],
)
def test_with_no_run_the_weights_show_what_is_unusable(tmp_path, name, factor, said):
    make_model(tmp_path / "model", "llama")
    tensors = load_file(path := tmp_path / "model/model.safetensors")
    save_file(tensors | {name: tensors[name] * factor}, path)
    report = ws.quantize(tmp_path / "model", tmp_path / "a.gguf", precision="q8_0", no_calibration=True)
    assert (report.passed, [said in each for each in report.hurt]) == (False, [True])


def test_a_size_that_ruins_the_model_is_unusable_though_no_run_was_asked_for(tmp_path, cli, monkeypatch):
    def change(writer, arrays):
        arrays["output_norm.weight"] *= 30  # so that the predictions are sharp, as a real model's are

    floats = make_gguf(tmp_path / "model.gguf", change=change)
    command = "quantize", floats, "--no-calibration", "--force", "--json", "--precision"
    assert cli(*command, "q8_0").json["run"] is None
    measured = cli(*command, "iq2_xxs")
    assert (measured.status, "KL divergence" in measured.stderr) == (3, True)
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    blind = cli(*command, "iq2_xxs")
    assert (blind.status, list(blind.json["hurt"])) == (3, ["blk.0.ffn_down.weight", "blk.1.ffn_down.weight"])


def test_a_batch_names_each_file_after_its_model(wide, tmp_path):
    ws.run_batch("quantize", wide[0], tmp_path, precision="q4_k_m", **wide[2])
    assert [each.name for each in tmp_path.glob("*.gguf")] == ["model.gguf"]


@pytest.mark.parametrize(
    ("options", "status", "said"),
    [
        (["--bits", "2"], 1, "The smallest result has --bits 2.1"),
        (["--bits", "nan"], 2, "positive number"),
        (["--precision", "q4_k_x"], 2, "q4_k_m"),
        (["--precision", "q4_0", "--bits", "4"], 2, "Give one of"),
        (["--blend"], 2, "--text"),
        (["--no-calibration", "--calibration", "m.stats"], 2, "contradicts"),
        (["--no-calibration", "--text", "a.txt", "--blend"], 2, "in place of"),
        (["--no-calibration", "--device", "cpu"], 2, "--device"),
        (["--inputs", "x.npz"], 2, "--text"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_long_work(
    wide, tmp_path, cli, monkeypatch, options, status, said
):
    monkeypatch.setattr("weightsmith.jobs.quantize.gguf_files.evaluation_in", lambda *_: pytest.fail("ran"))
    outcome = cli("quantize", wide[0], "-o", tmp_path / "a.gguf", *options)
    assert (outcome.status, said in outcome.stderr) == (status, True), outcome.stderr
    assert not list(tmp_path.iterdir())


def test_a_weight_that_no_scale_reaches_is_named_and_can_be_left_in_floats(tmp_path, text):
    make_model(tmp_path / "model", "llama")
    tensors = load_file(path := tmp_path / "model/model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"][0, 0] = 1e6
    save_file(tensors, path)
    with pytest.raises(ws.WeightsmithError, match=r"layers\.0\.mlp\.up_proj"):
        ws.quantize(tmp_path / "model", tmp_path / "a.gguf", no_calibration=True)
    ws.quantize(
        tmp_path / "model", tmp_path / "a.gguf", text=text, exclude="layers.0.mlp.up_proj", blend=False
    )
    assert types_in(tmp_path / "a.gguf")["blk.0.ffn_up.weight"] == "F32"
