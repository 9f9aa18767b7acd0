"""What is no plain weight stays exact, whatever it is called."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
import transformers
from onnx import helper, numpy_helper
from transformers.audio_utils import mel_filter_bank

import weightsmith as ws
from weightsmith.core.patterns import Filter
from weightsmith.core.roles import role_of
from weightsmith.sources.source import open_source
from weightsmith.steps.selection.roles import roles_in
from weightsmith.steps.selection.select import FIXED_POINT, select_tensors

FP8, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16


def normal(*shape, dtype=np.float32, spread=0.05, seed=0):
    return (spread * np.random.default_rng([seed, *shape]).normal(size=shape)).astype(dtype)


def codes(*shape, dtype=np.int8):
    return np.random.default_rng(1).integers(0, 100, shape).astype(dtype)


def nibbles(*shape, dtype):
    """Normal values as 4-bit codes, two to a byte, seen as floats."""
    pairs = np.clip(normal(2, *shape, spread=2.5).round() + 8, 0, 15).astype(np.uint8)
    return (pairs[0] << 4 | pairs[1]).view(dtype)


def scales(*shape, dtype=np.float32):
    return np.random.default_rng(2).uniform(1e-4, 1e-3, shape).astype(dtype)


def saved(path, arrays):
    ws.save({name: np.asarray(array) for name, array in arrays.items()}, path)
    return path


def changed(path, arrays):
    with ws.open(path) as result:
        return {name for name in arrays if result[name].numpy().tobytes() != arrays[name].tobytes()}


PLAIN = {"head.weight": normal(64, 64), "fc.bias": normal(64)}
QUANTISED = {
    "bitsandbytes in float storage": {
        "fc.weight": normal(2048, 1, dtype=BF16),
        "fc.weight.absmax": scales(128),
        "fc.weight.quant_map": normal(16),
        "fc.weight.quant_state.bitsandbytes__nf4": codes(79, dtype=np.uint8),
    },
    "codes as float32": {"fc.W_q": nibbles(64, 64, dtype=np.float32), "fc.zero": scales(128, 1)},
    "codes as float16": {"fc.W_q": nibbles(64, 64, dtype=np.float16), "fc.zero": scales(32, 4)},
    "a subclass": {"fc.weight.qdata": codes(64, 128), "fc.weight.scale": scales(64, 4)},
    "a subclass with flat codes": {"fc.weight.data": codes(4096), "fc.weight.inner.factor": scales(64)},
    "scaled fp8": {"fc.weight": normal(64, 128, dtype=FP8, spread=50), "fc.scale_weight": scales()},
    "offsets named biases": {"fc.weight": codes(64, 16, dtype=np.uint32), "fc.biases": normal(64, 2)},
    "codebooks": {"fc.codes": codes(64, 16, 1, dtype=np.int16), "fc.codebooks": normal(1, 256, 1, 8)},
    "a quantiser below the layer": {"fc.weight": codes(64, 128), "fc.quantizer.delta": scales(64, 4)},
    "a flat file": {"q": codes(64, 128), "s": scales(64, 4)},
    "scales apart": {"codes.fc.weight": codes(64, 128), "steps.fc.weight": scales(64, 4)},
    "an observer": {"fc.fake.scale": scales(64), "fc.fake.zero_point": codes(64, dtype=np.int32)},
}
# Each verb, and which of the plain tensors it changes.
VERBS = {
    "pack": (lambda src, dst: ws.pack(src, dst.with_suffix(".wsz"), bits=8), {"head.weight"}),
    "prune": (lambda src, dst: ws.prune(src, dst, sparsity=0.5), {"head.weight"}),
    "quantize": (lambda src, dst: ws.quantize(src, dst, scale=256), set(PLAIN)),
    "convert": (lambda src, dst: ws.convert(src, dst, dtype="float16"), set(PLAIN)),
}


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize("layout", QUANTISED)
def test_codes_and_scales_stay_exact(tmp_path, layout, verb):
    arrays = {**QUANTISED[layout], **PLAIN, "head.weight": normal(512, 128)}
    run, expected = VERBS[verb]
    report = run(saved(tmp_path / "in.safetensors", arrays), tmp_path / "out.safetensors")
    assert changed(report.output, arrays) == expected


def test_the_report_says_what_the_evidence_left_and_also_overrules_it(tmp_path):
    arrays = QUANTISED["scaled fp8"] | PLAIN
    source = saved(tmp_path / "in.safetensors", arrays)
    assert "2 tensors, such as 'fc.scale_weight', taken for" in ws.quantize(source, scale=256).notes[0]
    report = ws.quantize(source, scale=256, also="scale_weight", force=True)
    assert changed(report.output, arrays) == {"fc.scale_weight", *PLAIN}
    assert list(report.hurt) == ["fc.scale_weight"]


@pytest.mark.parametrize("declared", [False, True])
def test_a_configuration_makes_less_evidence_do(tmp_path, declared):
    doubtful = {"fc.packed": codes(512, dtype=np.int64), "fc.s": scales(64, 4), "attn.k_scale": scales()}
    config = {"text_config": {"quantization_config": {"bits": 4} if declared else None}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = open_source(saved(tmp_path / "model.safetensors", doubtful | PLAIN)).model()
    chosen = set(select_tensors(model, Filter(), FIXED_POINT).chosen)
    assert chosen == set(PLAIN) | (set() if declared else {"fc.s", "attn.k_scale"})


def test_fp8_with_no_scale_is_cast(tmp_path):
    source = saved(tmp_path / "in.safetensors", PLAIN | {"fc.weight": normal(64, 64, dtype=FP8)})
    assert "fc.weight" in ws.convert(source, tmp_path / "out.safetensors", dtype="bfloat16").cast


def test_codes_are_not_cast_after_rules_and_the_configuration_keeps_its_dtype(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/config.json").write_text(config := '{"dtype": "float32"}')
    layer = QUANTISED["scaled fp8"]
    twin = {name.replace("fc", "up"): array.copy() for name, array in layer.items()}
    saved(tmp_path / "in/model.safetensors", layer | twin | {"head.weight": normal(8, 8)})
    rules = [
        'from = ["fc.weight", "up.weight"]\nto = "a"\ntranspose = true',
        'from = "fc.scale_weight"\nto = "b.c"',
        'from = "up.scale_weight"\nto = "d.e"',
        'from = "head.weight"\nto = "f"',
    ]
    (tmp_path / "rules.toml").write_text("".join(f"[[rule]]\n{rule}\n" for rule in rules))
    report = ws.convert(tmp_path / "in", f"{tmp_path}/out/", rename=tmp_path / "rules.toml", dtype="bfloat16")
    assert report.cast == ["f"]
    assert any(note.startswith("Not cast: 3 tensors") for note in report.notes)
    assert (tmp_path / "out/config.json").read_text() == config


def trained_with_adam():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 64))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        model(torch.randn(8, 64)).square().mean().backward()
        optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("naming", ["{name}.{slot}", "{slot}/{name}", "{name}_{slot}", "slots.{name}.{slot}"])
def test_moments_are_told_by_how_they_mirror_each_other(tmp_path, naming):
    model, optimizer = trained_with_adam()
    weights = dict(model.named_parameters())
    arrays = {name: weight.detach().numpy() for name, weight in weights.items()}
    for slot, key in {"m": "exp_avg", "v": "exp_avg_sq"}.items():
        arrays |= {
            naming.format(name=n, slot=slot): optimizer.state[w][key].numpy() for n, w in weights.items()
        }
    report = ws.quantize(saved(tmp_path / "run.safetensors", arrays), scale=256)
    assert changed(report.output, arrays) == set(weights)


def test_all_of_a_training_state_file_is_optimiser_state(tmp_path):
    report = ws.pack(saved(tmp_path / "optimizer.safetensors", {"fc.m": normal(64, 64)}), bits=4.5)
    assert report.rounding.left == {"fc.m": "optimiser state"}


def test_a_broad_pattern_leaves_counters_and_one_that_names_them_does_not(tmp_path):
    model, optimizer = trained_with_adam()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "run.pt")
    steps = {f"optimizer.state.{index}.step" for index in range(4)}
    for also in ("state", "**"):
        left = ws.pack(tmp_path / "run.pt", bits=8, also=also, force=True).rounding.left
        assert {name for name in left if name.startswith("optimizer")} == steps
    assert steps.isdisjoint(ws.quantize(tmp_path / "run.pt", scale=256, also="step").left)


@pytest.mark.parametrize(
    "config",
    [
        transformers.SwinConfig(embed_dim=16, depths=[1], num_heads=[2]),
        transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[2]),
        transformers.BertConfig(vocab_size=64, hidden_size=48, intermediate_size=48, num_hidden_layers=2),
    ],
)
def test_evidence_changes_nothing_in_an_ordinary_model(tmp_path, config):
    module = transformers.AutoModel.from_config(config)
    mask = {
        "encoder.attn.bias": torch.ones(1, 1, 8, 8, dtype=torch.uint8),
        "encoder.attn.gain": torch.ones(8),
    }
    ws.save(module.state_dict() | dict(module.named_buffers()) | mask, tmp_path / "model.safetensors")
    model = open_source(tmp_path / "model.safetensors").model()
    alone = {name: role_of(name, tensor) for name, tensor in model.checkpoint.distinct().items()}
    assert roles_in(model, transforms=True) == alone


def fourier(size):
    return np.fft.rfft(np.eye(size), axis=0) * np.hanning(size)


TRANSFORMS = {
    "stacked": np.concatenate([fourier(64).real, fourier(64).imag]),
    "interleaved": np.stack([fourier(64).real, fourier(64).imag], 1).reshape(66, 64),
    "sines": fourier(512).imag,
    "padded": np.pad(fourier(400).real, [(0, 0), (56, 56)]),
    "cosine": np.cos(np.pi / 40 * np.outer(np.arange(13), np.arange(40) + 0.5)),
    "mel": mel_filter_bank(201, 80, 0, 8000, 16000, norm="slaney", mel_scale="slaney").T,
}
TRAINED = {
    "normal": normal(66, 64),
    "positive": np.abs(normal(66, 64)),
    "sparse": np.maximum(normal(66, 64) - 0.1, 0),
    "ramp": np.arange(66 * 64).reshape(66, 64),
    "ones": np.ones((66, 64)),
}


def graph_file(path, operator, weight):
    nodes = [helper.make_node(operator, ["x", "w"], ["a"]), helper.make_node("Conv", ["a", "v"], ["y"])]
    held = [numpy_helper.from_array(weight, "w"), numpy_helper.from_array(normal(8, 8, 3), "v")]
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy"]
    onnx.save(helper.make_model(helper.make_graph(nodes, "g", *ends, held)), path)
    return path


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("operator", ["Conv", "MatMul"])
@pytest.mark.parametrize("kind", [*TRANSFORMS, *TRAINED])
def test_a_fixed_transform_is_told_by_its_values(tmp_path, kind, operator, dtype):
    matrix = (TRANSFORMS | TRAINED)[kind].astype(dtype)
    source = graph_file(tmp_path / "m.onnx", operator, matrix[:, None] if operator == "Conv" else matrix.T)
    assert ws.prune(source, sparsity=0.3).left == ({"w": "constant"} if kind in TRANSFORMS else {})


def test_target_dir_prunes_every_conv(tmp_path, cli):
    graph_file(tmp_path / "m.onnx", "Conv", TRANSFORMS["stacked"][:, None].astype(np.float32))
    (report,) = cli("prune", "--target_dir", tmp_path, "--json").json["models"]
    assert report["weights"] == 66 * 64 + 8 * 8 * 3


@pytest.mark.parametrize(("hidden", "inner"), [(32, 16), (32, 32), (16, 32)])
@pytest.mark.parametrize(("family", "axis"), [("qwen3_moe", 2), ("gpt_oss", 1)])
def test_a_pattern_runs_along_the_inputs_of_stacked_experts(tmp_path, family, axis, hidden, inner):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "moe_intermediate_size": inner, "head_dim": 8}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=32, num_local_experts=4, **sizes, **counts)
    ws.save(transformers.AutoModel.from_config(config).state_dict(), tmp_path / "model.safetensors")
    with ws.open(ws.prune(tmp_path / "model.safetensors", pattern="2:4").output) as result:
        for name in ("gate_up_proj", "down_proj"):
            runs = np.moveaxis(result[f"layers.0.mlp.experts.{name}"].numpy(), axis, -1).reshape(-1, 4)
            assert (np.count_nonzero(runs, axis=1) == 2).all()


def test_experts_whose_layout_cannot_be_told_are_left(tmp_path):
    source = saved(tmp_path / "m.safetensors", PLAIN | {"experts.weight": normal(4, 16, 16)})
    assert ws.prune(source, pattern="2:4").left["experts.weight"] == "no single input axis"
