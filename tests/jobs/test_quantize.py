import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import weightsmith as ws

FORMATS = {
    ".safetensors": (save_file, load_file),
    ".pt": (torch.save, torch.load),
    ".npz": (
        lambda tensors, path: np.savez_compressed(path, **{name: t.numpy() for name, t in tensors.items()}),
        lambda path: {name: torch.from_numpy(array) for name, array in np.load(path).items()},
    ),
}


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    return {
        "fc.weight": torch.randn(5, 7),
        "fc.bias": torch.randn(5).double(),
        "half": torch.tensor([30, -0.001, 0.3], dtype=torch.float16),
        "steps": torch.tensor([2**60 + 1]),
        "mask": torch.tensor([True, False]),
    }


def saved(tensors, path):
    FORMATS[path.suffix][0](tensors, path)
    return path


def rounded(tensor, scale):
    if not tensor.is_floating_point():
        return tensor
    array = tensor.numpy()
    return torch.from_numpy((np.round(array.astype(np.float64) * scale) / scale).astype(array.dtype))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("scale", [0.5, 256, 1e6])
@pytest.mark.parametrize("suffix", FORMATS)
def test_floats_are_rounded_in_their_own_format_and_the_rest_pass_through(tmp_path, tensors, suffix, scale):
    tensors["odd"] = torch.tensor([float("nan"), float("inf"), -float("inf"), 0.3])
    report = ws.quantize(saved(tensors, tmp_path / f"m{suffix}"), scale=scale)
    assert report.output == str(tmp_path / f"m_quantized{suffix}")
    assert_same(FORMATS[suffix][1](report.output), {name: rounded(t, scale) for name, t in tensors.items()})
    assert set(report.left) == {"steps", "mask"}


def test_the_report_gives_each_error_worst_first(cli, tmp_path):
    source = saved({"fine": torch.tensor([4.25, 0]), "coarse": torch.tensor([0.25, 0])}, tmp_path / "m.pt")
    report = cli("quantize", source, "--scale", 1, "--json").json
    errors = [(row["name"], row["max_error"], row["relative_error"]) for row in report["tensors"]]
    assert errors == [("coarse", 0.25, 1), ("fine", 0.25, pytest.approx(1 / 17))]
    assert report["error"]["rms_error"] == pytest.approx(0.25 / 2**0.5)
    assert report["output_bytes"] == (tmp_path / "m_quantized.pt").stat().st_size
    text = cli("quantize", source, "--scale", 1, "--force").stdout
    assert text.index("coarse  ") < text.index("fine  ")


def test_a_training_checkpoint_keeps_its_ties_its_structure_and_its_optimiser(tmp_path):
    weight, moment = torch.randn(3, 4).T, torch.full((4, 3), 1e-6)
    state = {
        "model": {"a": weight, "b": weight},
        "optimizer": {"state": {0: {"exp_avg_sq": moment}}},
        "epoch": 3,
    }
    source = saved(state, tmp_path / "m.pt")
    result = torch.load(ws.quantize(source, scale=16).output)
    assert_same(result, state | {"model": dict.fromkeys("ab", rounded(weight, 16))})
    assert result["model"]["a"].data_ptr() == result["model"]["b"].data_ptr()
    result = torch.load(ws.quantize(source, scale=16, also="optimizer", exclude="b", force=True).output)
    assert_same(result, state | {"optimizer": {"state": {0: {"exp_avg_sq": moment * 0}}}})


def test_in_onnx_only_weights_are_rounded(tmp_path):
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        g (float[1,2] x) => (float[1,2] z) <float[2,2] w = {0.3, 1.4, 2.6, 3}, float epsilon = {0.001}> {
            y = MatMul(x, w)
            z = Add(y, epsilon)
        }""")
    onnx.save(model, tmp_path / "m.onnx")
    result = onnx.load(ws.quantize(tmp_path / "m.onnx", scale=1).output)
    weight, epsilon = map(onnx.numpy_helper.to_array, result.graph.initializer)
    assert (weight.tolist(), epsilon) == ([[0, 1], [3, 3]], np.float32(0.001))


@pytest.mark.parametrize("suffix", FORMATS)
def test_integers_are_int32_and_the_scale_is_recorded(tmp_path, tensors, suffix):
    report = ws.quantize(saved(tensors, tmp_path / f"m{suffix}"), scale=1e6, integers=True)
    assert report.output == str(tmp_path / f"m_integers{suffix}")
    result = FORMATS[suffix][1](report.output)
    if suffix == ".safetensors":
        metadata = safe_open(report.output, "pt").metadata()
        assert float(metadata["weightsmith.scale"]) == 1e6
        assert json.loads(metadata["weightsmith.dtypes"])["half"] == "float16"
    else:
        assert result.pop("weightsmith.scale") == 1e6
    expected = {n: (t.double() * 1e6).round().int() for n, t in tensors.items() if t.is_floating_point()}
    assert_same(dict(result), tensors | expected)
    with pytest.raises(ws.WeightsmithError, match="at a scale already"):
        ws.quantize(report.output, scale=10, integers=True)


@pytest.mark.parametrize(
    ("value", "options", "status", "message"),
    [
        (30.0, ["--scale", 1e8], 1, "'w' holds 30, which overflows int32 at scale 1e+08"),
        (30.0, ["--scale", 1e8, "--integers"], 1, "The largest scale that fits is 71582788."),
        (float("nan"), ["--scale", 1, "--integers"], 1, "'w' holds NaN or infinity"),
        (float("-inf"), ["--scale", 1, "--integers"], 1, "'w' holds NaN or infinity"),
        (1.0, ["--scale", 0], 2, "positive, finite"),
        (1.0, ["--scale", "inf"], 2, "positive, finite"),
        (1.0, [], 2, "--scale"),
        (1.0, ["--scale", 1, "-o", "out.safetensors"], 2, "keeps the source's format"),
        (1.0, ["--scale", 1, "-o", "m.pt", "--force"], 1, "inputs are never changed"),
        (1.0, ["--scale", 1, "--include", "v"], 1, "matches no name"),
    ],
)
def test_a_refusal_writes_nothing(cli, tmp_path, monkeypatch, value, options, status, message):
    monkeypatch.chdir(tmp_path)
    source = saved({"w": torch.tensor([value])}, tmp_path / "m.pt")
    outcome = cli("quantize", source, *options)
    assert (outcome.status, list(tmp_path.iterdir())) == (status, [source])
    assert message in outcome.stderr
