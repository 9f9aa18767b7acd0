import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import weightsmith as ws
from tests.jobs.matmul_graph import save_matmul
from tests.onnx.building import Builder, run
from tests.quant.layers import correlated, layer_for
from tests.torch.tiny_language_model import WORDS, save_language_model, save_text, save_tokenizer
from weightsmith.formats.statistics import write_statistics
from weightsmith.quant.statistics import Layout, Moments
from weightsmith.shrink import calibrated_grid
from weightsmith.storage.outputs import Output
from weightsmith.torch import calibrate


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    """A folder with an ONNX model, its inputs and its statistics. The table `rows` gets none."""
    folder, b = tmp_path_factory.mktemp("graph"), Builder({"x": ["n", 128]})
    hidden = b.node("Relu", b.node("MatMul", "x", b.weight(128, 256, name="first")))
    row = b.node("Gather", b.weight(8, 64, name="rows"), b.constant(np.int64([3])))
    product = b.node("Gemm", hidden, b.weight(64, 256, name="second"), transB=1)
    onnx.save(b.model(b.node("Add", product, row)), folder / "m.onnx")
    x = np.float32(correlated(np.random.default_rng(0), 1100, 128))
    np.savez(folder / "x.npz", x=x[:1000])
    np.save(folder / "held_out.npy", x[1000:])
    ws.calibrate(folder / "m.onnx", inputs=folder / "x.npz")
    return folder


@pytest.mark.parametrize("bits", [3, 4.5])
def test_calibration_cuts_the_loss_at_the_same_size(graph, tmp_path, bits):
    x = np.load(graph / "held_out.npy")
    losses = []
    for calibration in (None, graph / "m.stats"):
        ws.pack(graph / "m.onnx", tmp_path / "m.wsz", bits=bits, calibration=calibration, force=True)
        assert 0.99 * bits <= 8 * (tmp_path / "m.wsz").stat().st_size / (128 * 256 + 64 * 264) <= bits
        ws.unpack(tmp_path / "m.wsz", tmp_path / "m.onnx", force=True)
        before, after = (run(onnx.load(folder / "m.onnx"), x=x)[0] for folder in (graph, tmp_path))
        losses.append(np.mean((before - after) ** 2))
    assert losses[1] < losses[0] / 3


@pytest.mark.parametrize("engine", ["torch", "onnx"])
def test_a_few_massive_activations_do_not_decide_how_a_layer_is_rounded(tmp_path, engine):
    rng, layer = np.random.default_rng(0), nn.Linear(128, 64, bias=False)
    usual = np.float32(correlated(rng, 4096, 128))
    source, losses = save_matmul(tmp_path / "m.onnx", weight := layer.weight.detach().numpy().T), []
    for length in (0, 1e4):
        x = usual.reshape(16, 256, 128).copy()
        x[:, 0, :2] += np.float32(length * usual.std() * (1 + 0.05 * rng.normal(size=(16, 2))))
        if engine == "torch":
            calibrate(layer, torch.from_numpy(x), tmp_path / "m.stats", force=True)
        else:
            np.savez(tmp_path / "x.npz", x=x.reshape(-1, 128))
            ws.calibrate(source, inputs=tmp_path / "x.npz", force=True)
        ws.pack(source, tmp_path / "m.wsz", bits=4, calibration=tmp_path / "m.stats", force=True)
        (rounded,) = ws.load(tmp_path / "m.wsz").values()
        losses.append(np.square(usual @ (rounded - weight)).mean())
    assert losses[1] < 1.5 * losses[0]


@pytest.mark.parametrize(("one_in", "channels"), [(8, 2), (256, 128)])
def test_long_vectors_that_are_common_or_spread_out_are_a_signal_and_count_in_full(one_in, channels):
    x = np.random.default_rng(0).standard_normal((1, 2048, 128), np.float32)
    x[:, ::one_in, :channels] *= 1000
    (moments := Moments(1, 128, caps=True)).add(x)
    np.testing.assert_allclose(moments.averages()[0][0].diagonal(), np.square(x[0]).mean(0), rtol=1e-4)


def test_a_batch_packs_each_model_with_the_statistics_that_a_batch_gathered(graph, tmp_path):
    (store := tmp_path / "store").mkdir()
    shutil.copy(graph / "m.onnx", store)
    ws.prune(store / "m.onnx", store / "deep/half.onnx", sparsity=0.5)
    ws.run_batch("calibrate", store, stats := tmp_path / "stats", inputs=graph / "x.npz")
    report = ws.run_batch("pack", store, tmp_path / "out", bits=4, calibration=stats)
    used = [item.report.calibration for item in report.items]
    assert used == [str(stats / "deep/half.stats"), str(stats / "m.stats")]
    (stats / "m.stats").touch()
    report = ws.run_batch("pack", store, tmp_path / "out", bits=4, calibration=stats, force=True)
    assert [item.skipped for item in report.items] == [True, False]


def test_a_layer_without_statistics_is_rounded_without_data_and_listed(cli, graph, tmp_path):
    found = cli("calibrate", graph / "m.onnx", "--inputs", graph / "x.npz", "-o", tmp_path / "s")
    assert "2 of 3 weights" in found.stdout
    assert "rows" in found.stdout
    packing = (
        "pack",
        graph / "m.onnx",
        "--bits",
        4,
        "--calibration",
        tmp_path / "s",
        "-o",
        tmp_path / "m.wsz",
    )
    assert "Done without statistics" in cli(*packing).stdout
    report = cli(*packing, "--json", "--force").json
    assert report["uncalibrated"] == {"rows": "no statistics"}
    assert {row["name"] for row in report["rounding"]["tensors"]} == {"first", "second", "rows"}


def test_an_onnx_model_is_calibrated_and_packed_without_torch(graph, tmp_path):
    script = f"""
import sys, weightsmith as ws
ws.calibrate({str(graph / "m.onnx")!r}, "s", inputs={str(graph / "x.npz")!r})
ws.pack({str(graph / "m.onnx")!r}, "m.wsz", bits=4, calibration="s")
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_one_sample_gives_a_warning_and_a_sound_result(graph, tmp_path):
    np.savez(tmp_path / "x.npz", x=np.load(graph / "held_out.npy")[:1])
    notes = " ".join(ws.calibrate(graph / "m.onnx", tmp_path / "s", inputs=tmp_path / "x.npz").notes)
    assert "Too little data" in notes
    assert "Dead inputs" in notes
    report = ws.pack(graph / "m.onnx", tmp_path / "m.wsz", bits=5, calibration=tmp_path / "s")
    assert report.rounding.error.relative_error < 0.15


def test_statistics_from_other_weights_are_refused_and_nothing_is_written(cli, graph, tmp_path):
    ws.quantize(graph / "m.onnx", tmp_path / "other.onnx", scale=100, include="second")
    outcome = cli("pack", tmp_path / "other.onnx", "--bits", 4, "--calibration", graph / "m.stats")
    assert outcome.status == 1
    assert "'second' differs" in outcome.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["other.onnx"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("calibrate m.onnx -o s", 2, "needs --inputs"),
        ("calibrate m.onnx -o s --inputs x.npz --blend", 2, "needs --text"),
        ("calibrate m.onnx -o s --inputs x.npz --device cuda", 2, "run on the CPU"),
        ("calibrate m.onnx -o s --inputs x.npz --text x.npz", 2, "either --inputs"),
        ("calibrate m.onnx -o s --inputs x.npz --tokens 9", 2, "--tokens"),
        ("calibrate m.onnx -o s --text x.npz", 1, "or use --inputs"),
        ("calibrate x.npz -o s --inputs x.npz", 1, "use --text"),
        ("calibrate x.npz -o s --text x.npz", 1, "config.json and tokenizer"),
        ("calibrate m.onnx --inputs x.npz", 1, "already exists"),
        ("calibrate m.onnx --inputs x.npz -o x.npz --force", 1, "is an input"),
        ("pack m.onnx --calibration m.stats", 2, "needs --bits"),
        ("pack m.onnx --bits 4 --calibration x.npz", 1, "not a statistics file"),
        ("pack m.onnx --bits 4 --calibration m.stats -o m.stats --force", 1, "is an input"),
    ],
)
def test_wrong_use_is_explained(cli, graph, monkeypatch, arguments, status, message):
    monkeypatch.chdir(graph)
    outcome = cli(*arguments.split())
    assert outcome.status == status
    assert message in outcome.stderr


def save_gpt2(folder):
    """As on the Hub, its file lacks the prefix that loading adds."""
    config = transformers.GPT2Config(vocab_size=len(WORDS), n_positions=64, n_embd=32, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    state = load_file(folder / "model.safetensors")
    save_file({n.removeprefix("transformer."): t for n, t in state.items()}, folder / "model.safetensors")
    save_tokenizer(folder)


def save_t5(folder):
    config = transformers.T5Config(vocab_size=len(WORDS), d_model=32, d_ff=32, d_kv=4, num_layers=1)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    save_tokenizer(folder)


@pytest.mark.parametrize("save", [lambda f: save_language_model(f, torch.bfloat16), save_gpt2, save_t5])
def test_a_text_reaches_every_weight_under_its_name_in_the_file(tmp_path, save):
    save(tmp_path / "model")
    save_text(tmp_path / "text", 2000)
    report = ws.calibrate(tmp_path / "model", text=tmp_path / "text", tokens=1024, blend=False)
    weights = tmp_path / "model/model.safetensors"
    assert (report.tokens, report.unreached) == (1024, [])
    assert {layer.name for layer in report.layers} == {
        n for n, t in load_file(weights).items() if t.ndim == 2
    }
    packed = ws.pack(weights, tmp_path / "m.wsz", bits=8, calibration=tmp_path / "model.stats")
    assert len(packed.rounding.tensors) > 5
    assert not packed.uncalibrated


def test_a_models_statistics_serve_its_export(tmp_path):
    save_language_model(tmp_path / "model")
    save_text(tmp_path / "text.txt", 2000)
    ws.calibrate(tmp_path / "model", tmp_path / "stats", text=tmp_path / "text.txt", blend=False)
    ws.export(tmp_path / "model", tmp_path / "a.onnx")
    options = {"sparsity": 0.5, "calibration": tmp_path / "stats", "include": "*_proj.weight"}
    ws.prune(tmp_path / "model", tmp_path / "pruned", **options)
    assert not ws.prune(tmp_path / "a.onnx", tmp_path / "b.onnx", **options).uncalibrated
    expected = load_file(tmp_path / "pruned/model.safetensors")
    stored = [each for each in onnx.load(tmp_path / "b.onnx").graph.initializer if "_proj." in each.name]
    assert len(stored) >= 7
    for each in stored:
        np.testing.assert_allclose(onnx.numpy_helper.to_array(each).T, expected[each.name], atol=1e-5)


def test_weights_that_a_torch_file_stores_in_another_order_keep_their_statistics(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(16, 64, 3), nn.Flatten(), nn.Linear(64, 200))
    x = torch.tensor(correlated(np.random.default_rng(0), 2000, 144)).float().reshape(-1, 16, 3, 3)
    calibrate(model, [x], tmp_path / "s")
    plain, expected = model.state_dict(), model(x).detach()
    shuffled = plain | {
        "0.weight": plain["0.weight"].contiguous(memory_format=torch.channels_last),
        "2.weight": plain["2.weight"].T.contiguous().T,
    }
    losses = []
    for index, state in enumerate(
        [{name: t.clone() for name, t in each.items()} for each in (plain, shuffled)]
    ):
        torch.save(state, tmp_path / f"{index}.pt")
        report = ws.pack(tmp_path / f"{index}.pt", bits=5, calibration=tmp_path / "s")
        assert len(report.rounding.tensors) - len(report.uncalibrated) == 2
        model.load_state_dict(ws.load(report.output, framework="torch"))
        losses.append(float((model(x).detach() - expected).square().mean()))
    assert losses[1] == pytest.approx(losses[0], rel=0.3)


class Branches(nn.ModuleList):
    def forward(self, x):
        return sum(branch(x) for branch in self)


def test_zeros_stay_zero_and_a_weight_with_nan_is_rounded_without_data(tmp_path):
    torch.manual_seed(0)
    model = Branches([nn.Linear(100, 100), nn.Linear(100, 100)])
    model[0].weight.data[torch.rand(100, 100) < 0.5] = 0
    model[1].weight.data[0, 0] = torch.nan
    calibrate(model, [torch.randn(500, 100)], tmp_path / "s")
    save_file(model.state_dict(), tmp_path / "m.safetensors")
    report = ws.pack(tmp_path / "m.safetensors", bits=5, calibration=tmp_path / "s")
    arrays = ws.load(report.output)
    assert list(report.uncalibrated) == ["1.weight"]
    assert not arrays["0.weight"][model[0].weight.detach().numpy() == 0].any()
    assert [int(np.isnan(arrays[f"{index}.weight"]).sum()) for index in (0, 1)] == [0, 1]


@pytest.mark.parametrize("bits", [2.5, 4.5])
def test_a_calibrated_model_is_rounded_about_once_and_lands_on_its_size(tmp_path, monkeypatch, bits):
    rng = np.random.default_rng(0)
    shapes = [(64 * rng.integers(1, 6), 128) for _ in range(64)]
    arrays = {f"{n}.weight": np.float32(rng.standard_t(3 + n % 9, shape)) for n, shape in enumerate(shapes)}
    ws.save(arrays, source := tmp_path / "m.safetensors")
    layers = {name: layer_for(Layout(array.shape), rng) for name, array in arrays.items()}
    write_statistics(layers, ws.open(source), Output(tmp_path / "m.stats"))
    rounded, round_weight = [], calibrated_grid.round_weight
    monkeypatch.setattr(
        "weightsmith.jobs.pack.calibration.round_weight",
        lambda w, *rest: rounded.append(w.size) or round_weight(w, *rest),
    )
    report = ws.pack(source, bits=bits, calibration=tmp_path / "m.stats", threads=1)
    assert 0.99 * bits <= report.rounding.bits_per_value <= bits
    assert sum(rounded) < 1.3 * report.rounding.values
    again = ws.pack(source, tmp_path / "again.wsz", bits=bits, calibration=tmp_path / "m.stats", threads=3)
    assert Path(again.output).read_bytes() == Path(report.output).read_bytes()
