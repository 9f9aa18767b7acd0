"""calibrate, quantize and compare on the folders that `export --cache` writes."""

import shutil

import numpy as np
import pytest
import torch

import weightsmith as ws
from benchmarks.plain_client import Client
from tests.torch.export.tiny_generators import FRAMES, MELS, save_generator
from tests.torch.tiny_language_model import save_text
from weightsmith.core.errors import InputError, UsageError

PROMPT = {"input_ids": np.arange(3, 9)[None], "attention_mask": np.ones((1, 6), np.int64)}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("generators")
    for name in ("llama", "t5", "whisper"):
        save_generator(name, home / name)
        ws.export(home / name, cache=True)
    save_text(home / "text.txt", 1200)
    features = np.random.default_rng(0).standard_normal((8, MELS, FRAMES), np.float32)
    np.savez(home / "speech.npz", input_features=features)
    return home


def data_for(name, home):
    return {"inputs": home / "speech.npz"} if name == "whisper" else {"text": home / "text.txt"}


def test_a_decoder_has_the_perplexity_on_text_that_it_has_in_torch(home):
    graph, weights = (
        ws.compare(each, each, text=home / "text.txt").run for each in (home / "llama_onnx", home / "llama")
    )
    assert (graph.tokens, graph.per_token) == (weights.tokens, True)
    assert graph.perplexity_a == pytest.approx(weights.perplexity_a, rel=1e-4)
    assert [each.name for each in graph.outputs] == ["logits"]


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_folder_matches_the_export_that_has_no_cache(name, home, tmp_path):
    ws.export(home / name, tmp_path / "plain.onnx")
    report = ws.compare(home / f"{name}_onnx", tmp_path / "plain.onnx", text=home / "text.txt", atol=1e-3)
    assert report.passed
    assert not report.run.per_token


@pytest.mark.parametrize(
    ("name", "precision"),
    [("llama", "int4"), ("llama", "float16"), ("t5", "int8"), ("whisper", "int8"), ("whisper", "float16")],
)
def test_a_quantised_folder_still_generates_with_the_error_that_is_reported(name, precision, home, tmp_path):
    source, data = home / f"{name}_onnx", data_for(name, home)
    report = ws.quantize(source, tmp_path / "out", precision=precision, **data)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {path.name for path in source.iterdir()}
    assert report.output_bytes < report.source_bytes
    assert report.run.per_token
    (difference,), (measured,) = report.run.outputs, ws.compare(source, tmp_path / "out", **data).run.outputs
    assert difference.relative_error == pytest.approx(measured.relative_error, rel=0.5)
    assert 0 < difference.relative_error < 0.5
    prompt = PROMPT if name != "whisper" else dict(np.load(home / "speech.npz"))
    rows = len(next(iter(prompt.values())))
    prompt = prompt if name == "llama" else prompt | {"decoder_input_ids": np.ones((rows, 1), np.int64)}
    assert Client(tmp_path / "out").generate(prompt, 5).shape == (rows, 5)


@pytest.mark.parametrize("name", ["llama", "t5", "whisper"])
def test_statistics_of_a_folder_guide_its_rounding(name, home, tmp_path):
    source, data = home / f"{name}_onnx", data_for(name, home)
    ws.calibrate(source, tmp_path / "model.stats", **data)
    guided = ws.quantize(source, tmp_path / "guided", precision="int4", calibration=tmp_path / "model.stats")
    ws.quantize(source, tmp_path / "plain", precision="int4")
    assert not {each.name for each in guided.layers if each.precision == "int4"} & guided.uncalibrated.keys()
    assert len(guided.uncalibrated) < len(guided.layers) / 2
    guided, plain = (
        ws.compare(source, tmp_path / each, **data).run.outputs[0] for each in ("guided", "plain")
    )
    assert guided.relative_error < plain.relative_error


def test_a_budget_bounds_the_encoder_and_the_decoder_together(home, tmp_path):
    source, data = home / "t5_onnx", data_for("t5", home)
    free = ws.quantize(source, tmp_path / "free", precision="int4", **data)
    limit = free.run.outputs[0].kl / 4
    bound = ws.quantize(source, tmp_path / "bound", precision="int4", budget=f"kl={limit}", **data)
    assert bound.run.outputs[0].kl <= limit
    assert ws.compare(source, tmp_path / "bound", budget=f"kl={1.5 * limit}", **data).passed


def test_compare_sees_damage_to_the_encoder_alone(home, tmp_path):
    damaged = shutil.copytree(home / "t5_onnx", tmp_path / "damaged")
    ws.quantize(home / "t5_onnx" / "encoder_model.onnx", damaged / "encoder_model.onnx", scale=2, force=True)
    report = ws.compare(home / "t5_onnx", damaged, text=home / "text.txt", atol=1e-2)
    assert not report.passed
    assert {each.name.partition(".")[0] for each in report.tensors if each.differing} == {"encoder_model"}


@pytest.mark.parametrize(("kept", "lowered"), [("encoder", "decoder"), ("decoder", "encoder")])
def test_one_graph_of_a_pair_can_be_left_as_it_is(kept, lowered, home, tmp_path):
    source, data = home / "whisper_onnx", data_for("whisper", home)
    report = ws.quantize(source, tmp_path, precision="int8", exclude=f"{kept}_model.*", **data)
    assert {each.name.partition(".")[0] for each in report.layers} == {f"{lowered}_model"}
    assert report.run.outputs[0].relative_error > 0
    (path,) = source.glob(f"{kept}*.onnx")
    assert (tmp_path / path.name).read_bytes() == path.read_bytes()


def test_a_cache_that_the_user_feeds_is_compared_too(home, tmp_path):
    past = {
        f"past_key_values.{n}.{part}": torch.ones(1, 2, 3, 8).numpy()
        for n in (0, 1)
        for part in ("key", "value")
    }
    np.savez(tmp_path / "x.npz", input_ids=[[5]], attention_mask=[[1] * 4], position_ids=[[3]], **past)
    run = ws.compare(home / "llama_onnx", home / "llama_onnx", inputs=tmp_path / "x.npz").run
    assert (len(run.outputs), run.per_token) == (5, False)


def test_a_decoder_that_is_named_as_a_graph_is_written_alone(home, tmp_path):
    ws.quantize(home / "llama_onnx", tmp_path / "one.onnx", precision="int8")
    assert [path.name for path in tmp_path.iterdir()] == ["one.onnx"]
    with pytest.raises(InputError, match=r"--text needs the config\.json and the tokenizer"):
        ws.compare(tmp_path / "one.onnx", tmp_path / "one.onnx", text=home / "text.txt")


def test_what_does_not_fit_is_refused_with_its_cause(home, tmp_path):
    text = home / "text.txt"
    with pytest.raises(InputError, match=r"'input_features'.*which --text cannot give"):
        ws.quantize(home / "whisper_onnx", tmp_path / "out", precision="int8", text=text)
    with pytest.raises(UsageError, match="holds an encoder and a decoder"):
        ws.quantize(home / "t5_onnx", tmp_path / "out.onnx", precision="int8")
    with pytest.raises(InputError, match="Export that too"):
        ws.compare(home / "llama", home / "llama_onnx", text=text)
    with pytest.raises(InputError, match="needs an ONNX model"):
        ws.compare(home / "llama_onnx", home / "llama", text=text)
    assert not list(tmp_path.iterdir())
