"""Rebuilding floats from quantised releases."""

import math

import numpy as np
import pytest
import torch
import transformers as tf
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

import weightsmith as ws
from tests.formats.gguf_files import edit
from tests.formats.llama_cpp import make_model
from tests.formats.lora import adapted, assert_close, loaded, logits

GROUPS = {"strategy": "group", "group_size": 32}
SCHEMES = {
    "int4": {"num_bits": 4, **GROUPS},
    "int4 with zero points": {"num_bits": 4, "symmetric": False, **GROUPS},
    "int3, across words": {"num_bits": 3, "symmetric": False, **GROUPS},
    "int8 by row": {"num_bits": 8, "strategy": "channel"},
    "fp8 by tensor": {"num_bits": 8, "type": "float", "strategy": "tensor"},
    "fp8 by row": {"num_bits": 8, "type": "float", "strategy": "channel"},
    "fp8 by block": {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [16, 32]},
    "nvfp4": {
        "num_bits": 4,
        "type": "float",
        "strategy": "tensor_group",
        "group_size": 16,
        "scale_dtype": "float8_e4m3fn",
    },
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def compress(folder, weights):
    """As llm-compressor does, with the library that it is built on."""
    model = make_model(folder, "llama")
    scheme = {"targets": ["Linear"], "weights": weights}
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for module in (each for each in model.modules() if hasattr(each, "weight_scale")):
        rows, columns = (*module.weight_scale.shape, 1)[:2]
        blocks = module.weight.data.reshape(rows, -1, columns, module.in_features // columns)
        ends, options = (blocks.amin((1, 3)), blocks.amax((1, 3))), {}
        if hasattr(module, "weight_global_scale"):
            module.weight_global_scale.data = options["global_scale"] = generate_gparam(
                blocks.min(), blocks.max()
            )
        scales, zeros = calculate_qparams(*ends, module.quantization_scheme.weights, **options)
        module.weight_scale.data.copy_(scales.reshape(module.weight_scale.shape))
        module.weight_zero_point.data.copy_(zeros.reshape(module.weight_scale.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_compressed_tensors_give_the_logits_of_transformers(tmp_path, scheme):
    compress(tmp_path / "small", SCHEMES[scheme])
    report = ws.convert(tmp_path / "small", tmp_path / "floats", dequantize=True)
    assert len(report.dequantized) == 14
    assert "quantization_config" not in (tmp_path / "floats/config.json").read_text()
    reference = tf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "small", quantization_config=tf.CompressedTensorsConfig(dequantize=True)
    ).float()
    found = loaded(tmp_path / "floats")
    if scheme == "nvfp4":  # which the library rebuilds in bfloat16
        for name, weight in found.state_dict().items():
            torch.testing.assert_close(weight, reference.state_dict()[name], rtol=2**-7, atol=0)
    else:
        assert_close(logits(found), logits(reference))


def release(folder, settings, stored, family="llama", **sizes):
    """Saves a model whose layers are as `stored` gives them, and returns the weights that those stand for."""
    model = make_model(folder, family, **sizes)
    tensors, meant = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if ("proj" in name or ".c_" in name) and tensors[name].ndim == 2]:
        weight = tensors.pop(name)
        parts, values = stored(weight.T if family == "gpt2" else weight)
        tensors |= {name.replace("weight", leaf): each.contiguous() for leaf, each in parts.items()}
        meant[name] = values.T if family == "gpt2" else values
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit(folder / "config.json", quantization_config=settings)
    return model.state_dict(), meant


def assert_rebuilt(folder, original, meant):
    ws.convert(folder, folder.with_name("floats"), dequantize=True)
    found = loaded(folder.with_name("floats")).state_dict()
    for name, weight in original.items():
        assert torch.equal(found[name], meant.get(name, weight)), name


def fp8_blocks(weight, size=32):
    scales = torch.rand([math.ceil(n / size) for n in weight.shape]) / 100 + 0.01
    spread = scales.repeat_interleave(size, 0).repeat_interleave(size, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


FP8 = {"quant_method": "fp8", "weight_block_size": [32, 32], "activation_scheme": "dynamic"}


def test_fp8_blocks_give_the_logits_of_transformers(tmp_path):
    release(tmp_path / "small", FP8, fp8_blocks)
    ws.convert(tmp_path / "small", tmp_path / "floats", dequantize=True)
    reference = tf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "small", quantization_config=tf.FineGrainedFP8Config(dequantize=True)
    )
    assert_close(logits(loaded(tmp_path / "floats")), logits(reference))


def test_the_last_fp8_block_may_be_short(tmp_path):
    assert_rebuilt(tmp_path / "small", *release(tmp_path / "small", FP8, fp8_blocks, width=48, inner=72))


def test_fp8_with_no_config_is_told_by_its_scales(tmp_path):
    codes = torch.randn(8, 64).to(torch.float8_e4m3fn)
    tensors = {f"{layer}.weight": codes.clone() for layer in ("whole", "powers", "bare")}
    scales = {
        "whole.scale_weight": torch.tensor(0.3),
        "powers.weight_scale": torch.tensor([[125, 130]] * 8).byte(),
    }
    save_file(tensors | scales | {"whole.scale_input": torch.tensor(2.0)}, tmp_path / "a.safetensors")
    report = ws.convert(
        tmp_path / "a.safetensors", tmp_path / "b.safetensors", dequantize=True, dtype="float32"
    )
    found = load_file(tmp_path / "b.safetensors")
    assert found.keys() == tensors.keys()
    assert torch.equal(found["whole.weight"], codes.float() * 0.3)
    assert torch.equal(found["powers.weight"], codes.float() * torch.tensor([0.25, 8]).repeat_interleave(32))
    assert "activations" in " ".join(report.notes)


def words(numbers, bits):
    """Each row as one long number, cut into words from its low end."""
    longs = (sum(n << bits * place for place, n in enumerate(row)) for row in numbers.tolist())
    data = b"".join(each.to_bytes(numbers.shape[1] * bits // 8, "little") for each in longs)
    return torch.from_numpy(np.frombuffer(data, "<i4").reshape(len(numbers), -1).copy())


def grouped(weight, bits, shuffled):
    """Codes as [inputs, outputs], and the zero points, scales and groups that go with them."""
    outputs, inputs = weight.shape
    groups = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // 32
    codes, zeros = (
        torch.randint(1 << bits, (inputs, outputs)),
        torch.randint(1 << bits, (inputs // 32, outputs)),
    )
    scales = (torch.rand(zeros.shape) / (4 << bits)).half()
    return codes, zeros, scales, groups, ((codes - zeros[groups]) * scales[groups].float()).T


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("bits", "format"), [(2, "gptq"), (3, "gptq"), (4, "gptq"), (8, "gptq"), (4, "gptq_v2")]
)
def test_gptq(tmp_path, family, bits, format):
    def stored(weight):
        codes, zeros, scales, groups, values = grouped(weight, bits, shuffled=True)
        lowered = (zeros - int(format == "gptq")) % (1 << bits)
        return {
            "qweight": words(codes.T, bits).T,
            "qzeros": words(lowered, bits),
            "scales": scales,
            "g_idx": groups.int(),
        }, values

    settings = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": 32,
        "desc_act": True,
        "checkpoint_format": format,
    }
    assert_rebuilt(tmp_path / "small", *release(tmp_path / "small", settings, stored, family))


def awq(weight):
    codes, zeros, scales, _, values = grouped(weight, 4, shuffled=False)
    order = (torch.arange(0, len(weight), 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
    return {
        "qweight": words(codes[:, order], 4),
        "qzeros": words(zeros[:, order], 4),
        "scales": scales,
    }, values


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}


def test_awq(tmp_path):
    assert_rebuilt(tmp_path / "small", *release(tmp_path / "small", AWQ, awq))


def test_compare_reads_the_true_values(tmp_path):
    make_model(tmp_path / "original", "llama")
    original, meant = release(tmp_path / "small", FP8, fp8_blocks)
    ws.save(original, tmp_path / "original/model.safetensors", force=True)
    (tmp_path / "text").write_text("A few words to score the two models on. " * 9)
    report = ws.compare(tmp_path / "original", tmp_path / "small", text=tmp_path / "text")
    assert (report.missing, report.added) == ([], [])
    assert report.max_error == pytest.approx(
        max((each - original[n]).abs().max().item() for n, each in meant.items())
    )
    assert 0 < report.run.outputs[0].kl < 0.05


def test_an_adapter_is_merged_into_a_quantised_base(tmp_path):
    release(tmp_path / "small", AWQ, awq)
    ws.convert(tmp_path / "small", tmp_path / "floats", dequantize=True)
    reference = adapted(loaded(tmp_path / "floats"), tmp_path / "lora")
    with pytest.raises(ws.WeightsmithError, match="--dequantize"):
        ws.convert(tmp_path / "small", tmp_path / "merged", adapter=tmp_path / "lora")
    ws.convert(tmp_path / "small", tmp_path / "merged", adapter=tmp_path / "lora", dequantize=True)
    assert_close(logits(loaded(tmp_path / "merged")), logits(reference))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (AWQ | {"version": "gemv"}, "gemv"),
        ({"quant_method": "hqq"}, "hqq"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq"}, r"layer 'model\.layers\.0\."),
        ({"quant_method": "compressed-tensors", "transform_config": {"R1": 1}}, "transform_config"),
        (None, r"qweight.*config\.json"),
    ],
)
def test_another_layout_is_refused_by_name(tmp_path, settings, named):
    release(tmp_path / "small", settings, awq)
    with pytest.raises(ws.WeightsmithError, match=named):
        ws.convert(tmp_path / "small", tmp_path / "floats", dequantize=True)
    assert not (tmp_path / "floats").exists()
