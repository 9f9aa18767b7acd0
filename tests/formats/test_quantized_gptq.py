"""How each tool stores GPTQ. GPTQModel and AutoGPTQ do not install here, so their arithmetic stands in."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import weightsmith as ws
from tests.formats.gguf_files import edit
from tests.formats.llama_cpp import make_model
from tests.formats.lora import loaded
from tests.formats.test_quantized import grouped, words

THREES = [
    "00100100100100100100100100100100",
    "10010010010010010010010010010010",
    "01001001001001001001001001001001",
]


def less_ones(zeros, bits, width, dtype):
    """As `convert_gptq_v2_to_v1_format_module` lowers whole words, as if their fields had this width."""
    packed = words(zeros, bits).view(dtype)
    constants = THREES if width == 3 else ["1".zfill(width) * (32 // width)]
    for place, constant in enumerate(constants):
        packed[:, place :: len(constants)] -= int(constant, 2)
    return packed


def rebuilt(folder, settings, codes, zeros, scales, bits, dtype=torch.int32):
    """Returns what is read from a release of one layer, whose zero points are packed already."""
    parts = {"qweight": words(codes.T, bits).view(dtype).T.contiguous(), "qzeros": zeros, "scales": scales}
    save_file({f"model.fc.{leaf}": each for leaf, each in parts.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    edit(folder / "config.json", quantization_config={"quant_method": "gptq", "group_size": 32} | settings)
    ws.convert(folder, folder / "b.safetensors", dequantize=True, dtype="float32")
    return load_file(folder / "b.safetensors")["model.fc.weight"]


def by(version, bits):
    return {"bits": bits, "meta": {"quantizer": ["optimum:1.24.0", f"gptqmodel:{version}"]}}


@pytest.mark.parametrize(
    ("version", "usual", "bits", "width", "dtype"),
    [
        *(
            (version, bits, bits, bits, torch.int32)
            for version in ("0.9.0", "6.0.3")
            for bits in (2, 3, 4, 8)
        ),
        ("7.0.0", 2, 2, 2, torch.int32),
        ("7.0.0", 3, 3, None, torch.int32),
        ("2.2.0", 4, 8, 4, torch.int32),  # a layer with its own bits, by `dynamic`
        ("5.0.0", 3, 4, 3, torch.int32),
        ("7.3.1", 4, 3, 4, torch.int32),
        ("7.3.2", 4, 8, 8, torch.int32),
        ("7.3.2", 4, 3, None, torch.int32),
        ("2.2.0-dev", 4, 4, 4, torch.int16),
        ("2.2.0", 2, 2, 2, torch.int8),
    ],
)
def test_zero_points_are_raised_as_that_version_of_gptqmodel_lowered_them(
    tmp_path, version, usual, bits, width, dtype
):
    codes, zeros, scales, _, values = grouped(torch.empty(64, 96), bits, shuffled=False)
    stored = less_ones(zeros, bits, width, dtype) if width else words((zeros - 1) % 8, 3)
    settings = by(version, usual) | {"pack_dtype": str(dtype).removeprefix("torch.")}
    assert torch.equal(rebuilt(tmp_path, settings, codes, stored, scales, bits, dtype), values)


@pytest.mark.parametrize("settings", [by("7.1.0", 3), by("6.1.0-dev", 3), {"bits": 3}])
def test_symmetric_zero_points_need_no_true_record_of_the_version(tmp_path, settings):
    codes, zeros, scales, groups, _ = grouped(torch.empty(64, 96), 3, shuffled=False)
    stored = less_ones(torch.full_like(zeros, 4), 3, 3, torch.int32)
    found = rebuilt(tmp_path, settings, codes, stored, scales, 3)
    assert torch.equal(found, ((codes - 4) * scales[groups].float()).T)


@pytest.mark.parametrize(
    ("settings", "bits", "named"),
    [
        (by("6.1.0-dev", 3), 3, "GPTQModel 6.1.0"),
        (by("7.3.4", 4), 5, "5 bits"),
        ({"format": "gptq_p"}, 3, "gptq_p"),
        ({"pack_dtype": "int64"}, 4, "pack_dtype int64"),
        ({"rotation": "hadamard"}, 4, "rotation"),
        ({"dynamic": {"+:.*fc": {"adapter": {"rank": 8}}}}, 4, "adapter"),
    ],
)
def test_what_cannot_be_known_is_refused_by_name(tmp_path, settings, bits, named):
    codes, zeros, scales, _, _ = grouped(torch.empty(64, 96), bits, shuffled=False)
    with pytest.raises(ws.WeightsmithError, match=named):
        rebuilt(tmp_path, settings, codes, words(zeros, bits), scales, bits)


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"dynamic": {r"+:model\.fc": {"group_size": 64}}}, 64),
        ({"group_size": 48, "dynamic": {r"+:model\.fc": {"group_size": 64}}}, 64),
        ({"group_size": 48, "dynamic": {"+:fc": {"group_size": 64}}}, 48),
        ({"group_size": 48, "extra_config": {"fc": {"group_size": 64}}}, 64),
        ({"extra_config": {"fc": {"group_size": 48}, "model.fc": {"group_size": 64}}}, 64),
    ],
)
def test_a_layer_has_its_own_groups_of_which_the_last_may_be_short(tmp_path, settings, size):
    codes, zeros, scales, _, _ = grouped(torch.empty(64, 96), 4, shuffled=False)
    found = rebuilt(tmp_path, settings | {"format": "gptq_v2"}, codes, words(zeros[:2], 4), scales[:2], 4)
    groups = torch.arange(96) // size
    assert torch.equal(found, ((codes - zeros[groups]) * scales[groups].float()).T)


@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize(
    ("family", "settings"), [("llama", {}), ("llama", {"attention_bias": True}), ("qwen2", {})]
)
def test_only_the_biases_that_autogptq_added_are_dropped(tmp_path, family, settings, is_trained):
    make_model(small := tmp_path / "small", family, **settings)
    own = load_file(small / "model.safetensors")
    own |= {name: each * is_trained for name, each in own.items() if name.endswith("bias")}
    tensors = dict(own)
    for name in [name for name in own if name.endswith("proj.weight")]:
        codes, zeros, scales, _, _ = grouped(tensors.pop(name), 4, shuffled=False)
        parts = {"qweight": words(codes.T, 4).T.contiguous(), "qzeros": words(zeros, 4), "scales": scales}
        tensors |= {name.replace("weight", leaf): each for leaf, each in parts.items()}
        tensors.setdefault(name.replace("weight", "bias"), torch.zeros(scales.shape[1]).half())
    save_file(tensors, small / "model.safetensors", {"format": "pt"})
    edit(small / "config.json", quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})
    ws.convert(small, tmp_path / "floats", dequantize=True)
    found = loaded(tmp_path / "floats").state_dict()
    assert all(torch.equal(found[name], each) for name, each in own.items() if name.endswith("bias"))
    ws.convert(small, tmp_path / "floats.gguf", dequantize=True)
