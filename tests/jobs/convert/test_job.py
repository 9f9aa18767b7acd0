import json
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import prune

import weightsmith as ws


@pytest.fixture
def converted(tmp_path):
    """Saves an object with torch, converts it, and loads the result with safetensors."""

    def convert(saved, **options):
        torch.save(saved, tmp_path / "in.pt")
        ws.convert(tmp_path / "in.pt", tmp_path / "out.safetensors", force=True, **options)
        return load_file(tmp_path / "out.safetensors")

    return convert


def ones(*names):
    return {name: torch.ones(2) for name in names}


def test_a_key_gives_a_state_dict_that_the_plain_model_loads(converted):
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    wrapped = {f"module._orig_mod.{name}": tensor for name, tensor in model.state_dict().items()}
    result = converted({"model": wrapped, "model_ema": ones("w"), "step": 3}, key="model")
    torch.testing.assert_close(result, dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        (["module.a", "head.b"], {}, {"module.a", "head.b"}),
        (["module.module.a"], {}, {"a"}),
        (["layers.0._orig_mod.w", "b"], {}, {"layers.0.w", "b"}),
        (["module.a"], {"keep_wrappers": True}, {"module.a"}),
        (["net.a", "network.b"], {"strip": "net"}, {"a", "network.b"}),
        (["l.1.w", "l.1.b", "l.10.w"], {"include": "l.1", "exclude": "b"}, {"l.1.w"}),
    ],
)
def test_names_lose_wrappers_and_only_wrappers(converted, names, options, expected):
    assert converted(ones(*names), **options).keys() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": "state"}, r"in\.pt.*'state'.*Its keys are: net, w"),
        ({"strip": "net."}, "'net.w' and 'w' would both be named 'w'"),
        ({"strip": "nett"}, "Did you mean 'net'"),
        ({"exclude": "w"}, "no tensor is left"),
    ],
)
def test_a_choice_that_cannot_be_met_is_explained(converted, options, message):
    with pytest.raises(ws.WeightsmithError, match=message):
        converted(ones("net.w", "w"), **options)


def test_masks_fold_as_torch_does_and_only_on_request(converted):
    layer = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)
    state = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    assert converted(state).keys() == {"bias", "weight_orig", "weight_mask"}
    expected = dict(prune.remove(layer, "weight").state_dict())
    torch.testing.assert_close(converted(state, fold_masks=True), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float64])
def test_floats_are_cast_as_torch_does_and_integers_are_left(converted, dtype):
    weight = torch.randn(5000, generator=torch.Generator().manual_seed(0))
    result = converted({"w": weight, "step": torch.tensor(2**40)}, dtype=dtype)
    assert torch.equal(result["w"].view(torch.uint8), weight.to(dtype).view(torch.uint8))
    assert result["step"].item() == 2**40


def test_a_cast_rounds_once(converted):
    just_past_a_tie = torch.tensor([1 + 2**-8 + 2**-40], dtype=torch.float64)
    assert converted({"w": just_past_a_tie}, dtype="bf16")["w"].item() == 1 + 2**-7


def test_infinity_nan_and_the_largest_value_survive_a_cast(converted):
    result = converted({"w": torch.tensor([-torch.inf, torch.nan, 65519.0])}, dtype="float16")
    np.testing.assert_array_equal(result["w"], [-np.inf, np.nan, 65504])


@pytest.mark.parametrize(
    ("value", "dtype"), [(65520.0, "float16"), (500.0, "float8_e4m3fn"), (np.inf, "float8_e4m3fn")]
)
@pytest.mark.parametrize("output", ["out.safetensors", "folder"])
def test_an_overflow_names_the_tensor_and_writes_nothing(cli, tmp_path, value, dtype, output):
    source = tmp_path / "in.safetensors"
    save_file({"fine": torch.ones(2), "huge": torch.tensor([1, value])}, source)
    outcome = cli("convert", source, "-o", tmp_path / output, "--dtype", dtype)
    assert outcome.status == 1
    assert "in.safetensors: Tensor 'huge'" in outcome.stderr
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    "options",
    [["--dtype", "int8"], ["--format", "gguf"], ["--format", "cpm", "--dtype", "bf16"], ["--rename", "cpm"]],
)
def test_options_that_make_no_sense_are_usage_errors(cli, tmp_path, options):
    save_file(ones("w"), tmp_path / "in.safetensors")
    assert cli("convert", tmp_path / "in.safetensors", "-o", tmp_path / "out.pt", *options).status == 2


def test_a_tie_is_copied_where_it_must_be_and_kept_where_it_can_be(tmp_path):
    torch.save(dict.fromkeys(["embed", "head"], torch.randn(4)), tmp_path / "in.pt")
    report = ws.convert(tmp_path / "in.pt", tmp_path / "out.safetensors")
    assert torch.equal(*load_file(tmp_path / "out.safetensors").values())
    assert "'head' repeats 'embed'" in report.notes[0]
    ws.convert(tmp_path / "in.pt", tmp_path / "out.pt", dtype="float16")
    embed, head = torch.load(tmp_path / "out.pt", weights_only=True).values()
    assert (embed.data_ptr(), embed.dtype) == (head.data_ptr(), torch.float16)


def test_an_input_is_never_replaced(cli, tmp_path):
    save_file(ones("a", "b"), tmp_path / "model.safetensors")
    before = (tmp_path / "model.safetensors").read_bytes()
    for output in (["-o", tmp_path / "model.safetensors"], ["-o", tmp_path, "--max-shard-size", "8"]):
        outcome = cli("convert", tmp_path / "model.safetensors", *output, "--force")
        assert (outcome.status, "is an input" in outcome.stderr) == (1, True)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_a_converted_folder_loads_in_transformers(cli, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=2, n_head=2))
    model.save_pretrained(tmp_path / "in")
    torch.save(model.state_dict(), tmp_path / "in/pytorch_model.bin")
    options = "--member", "pytorch_model.bin", "--dtype", "bf16", "--max-shard-size", "2kB", "--json"
    report = cli("convert", tmp_path / "in", "-o", tmp_path / "gpt-0.1", *options).json
    assert report["files"][-1] == "model.safetensors.index.json"
    assert "model.safetensors" not in report["files"]
    assert json.loads((tmp_path / "gpt-0.1/config.json").read_text())["dtype"] == "bfloat16"
    loaded = GPT2LMHeadModel.from_pretrained(tmp_path / "gpt-0.1")
    torch.testing.assert_close(loaded.state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight


def test_memory_does_not_grow_with_a_tensor(tmp_path):
    torch.save({"w": torch.zeros(1 << 25)}, tmp_path / "in.pt")
    tracemalloc.start()
    try:
        ws.convert(tmp_path / "in.pt", tmp_path / "out.safetensors", dtype="bfloat16")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "in.pt").stat().st_size / 3


def test_masks_are_folded_for_a_folder_that_transformers_loads(tmp_path):
    ws.save({"fc.weight_orig": np.float32([1, 2]), "fc.weight_mask": np.float32([0, 1])}, tmp_path / "m")
    (tmp_path / "m/config.json").write_text("{}")
    np.testing.assert_equal(ws.load(ws.convert(tmp_path / "m", tmp_path / "a").output), {"fc.weight": [0, 2]})
    assert len(ws.load(ws.convert(tmp_path / "m", tmp_path / "b", keep_wrappers=True).output)) == 2


def test_integers_keep_their_scale_in_a_format_with_no_metadata(tmp_path):
    ws.save({"fc.weight": np.ones((2, 2), "f")}, tmp_path / "a.safetensors")
    ws.quantize(tmp_path / "a.safetensors", tmp_path / "b.safetensors", scale=256, integers=True)
    ws.convert(tmp_path / "b.safetensors", tmp_path / "c.npz")
    assert np.load(tmp_path / "c.npz")["weightsmith.scale"] == 256
