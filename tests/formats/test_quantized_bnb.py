"""Releases that bitsandbytes wrote. The reference is its own dequantising."""

import subprocess
import sys
from contextlib import nullcontext

import bitsandbytes as bnb
import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import weightsmith as ws
from tests.formats.gguf_files import edit
from tests.formats.llama_cpp import make_model
from tests.formats.lora import adapted, assert_close, loaded, logits
from weightsmith.formats.quantized import dequantize
from weightsmith.torch import from_pretrained

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
INT8 = {"load_in_8bit": True}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def uncompiled():
    """Keeps bitsandbytes from compiling its kernels, which takes half a minute."""
    with torch.compiler.set_stance("force_eager"):
        yield


def saved(folder, settings, family="llama"):
    """Saves a model through transformers, and returns the floats that it stands for."""
    floats = make_model(folder.with_name("original"), family, layers=1)
    model = tf.AutoModelForCausalLM.from_pretrained(
        folder.with_name("original"), quantization_config=tf.BitsAndBytesConfig(**settings), device_map="cpu"
    )
    model.save_pretrained(folder)
    tf.AutoTokenizer.from_pretrained(folder.with_name("original")).save_pretrained(folder)
    for name, layer in model.named_modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            values = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        elif isinstance(layer, bnb.nn.Linear8bitLt):
            values = bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
        else:
            continue
        floats.get_submodule(name).weight.data.copy_(values.T if family == "gpt2" else values)
    return floats.eval()


def layer_file(path, shape=(70, 301), dtype=torch.float32, **options):
    """Saves one layer, whose blocks run on from row to row, and returns its values."""
    torch.manual_seed(0)
    codes, state = bnb.functional.quantize_4bit(torch.randn(shape).to(dtype), **options)
    parts = {f"fc.weight.{leaf}": each for leaf, each in state.as_dict(packed=True).items()}
    save_file({"fc.weight": codes} | parts, path)
    return bnb.functional.dequantize_4bit(codes, state).float().numpy()


@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize("compress_statistics", [False, True])
@pytest.mark.parametrize(
    ("blocksize", "quant_storage", "dtype"),
    [
        (64, torch.uint8, torch.float32),
        (128, torch.bfloat16, torch.bfloat16),
        (4096, torch.float32, torch.float16),
    ],
)
def test_any_range_of_four_bit_codes_has_the_values_of_bitsandbytes(
    tmp_path, quant_type, compress_statistics, blocksize, quant_storage, dtype
):
    wanted = layer_file(
        tmp_path / "a.safetensors",
        dtype=dtype,
        quant_type=quant_type,
        compress_statistics=compress_statistics,
        blocksize=blocksize,
        quant_storage=quant_storage,
    )
    found = dequantize(ws.open(tmp_path / "a.safetensors"), {}, {}).checkpoint
    assert list(found) == ["fc.weight"]
    np.testing.assert_allclose(found["fc.weight"].numpy(), wanted, rtol=2e-7)
    for start, stop in [(0, 0), (7, 7), (1, 2), (63, 16_391), (wanted.size - 3, wanted.size)]:
        np.testing.assert_allclose(
            found["fc.weight"].read(start, stop), wanted.ravel()[start:stop], rtol=2e-7
        )


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("settings", [NF4, INT8], ids=["nf4", "int8"])
def test_an_adapter_is_merged_by_the_advice_that_is_given(tmp_path, family, settings):
    reference = adapted(saved(tmp_path / "small", settings, family), tmp_path / "lora")
    with pytest.raises(ws.WeightsmithError, match="Add --dequantize"):
        ws.convert(tmp_path / "small", tmp_path / "merged", adapter=tmp_path / "lora")
    ws.convert(tmp_path / "small", tmp_path / "merged", adapter=tmp_path / "lora", dequantize=True)
    assert_close(logits(loaded(tmp_path / "merged")), logits(reference))


def test_other_verbs_merge_into_an_nf4_base_unasked(tmp_path):
    small, lora = tmp_path / "small", tmp_path / "lora"
    reference = adapted(saved(small, NF4), lora)
    assert_close(logits(from_pretrained(small, adapter=lora)), logits(reference))
    reference.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert ws.compare(small, tmp_path / "merged", adapter=lora).max_error < 1e-6


def test_reading_needs_no_torch(tmp_path):
    wanted = layer_file(tmp_path / "a.safetensors", quant_type="nf4", compress_statistics=True)
    program = (
        "import sys; import weightsmith as ws;"
        "ws.convert('a.safetensors', 'b.npz', dequantize=True, dtype='float32');"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "b.npz")["fc.weight"], wanted, rtol=2e-7)


@pytest.mark.parametrize(
    "leaf", ["", ".absmax", ".quant_map", ".nested_absmax", ".quant_state.bitsandbytes__nf4"]
)
def test_a_part_that_is_cut_short_is_refused(tmp_path, leaf):
    layer_file(path := tmp_path / "a.safetensors", quant_type="nf4", compress_statistics=True)
    tensors = load_file(path)
    save_file(tensors | {f"fc.weight{leaf}": tensors[f"fc.weight{leaf}"][:-1].clone()}, path)
    with pytest.raises(ws.WeightsmithError, match="layer 'fc'"):
        ws.convert(path, tmp_path / "b.safetensors", dequantize=True)


@pytest.mark.parametrize("order", ["row", "col32", torch.tensor(1).byte()], ids=str)
def test_int8_is_refused_if_it_is_tiled_for_a_gpu(tmp_path, order):
    torch.manual_seed(0)
    codes, largest, _ = bnb.functional.int8_vectorwise_quant(torch.randn(32, 128).half())
    tiled = codes.view(32, 4, 32).transpose(0, 1).reshape(32, 128)
    parts = {"weight": codes if order == "row" else tiled, "SCB": largest, "weight_format": order}
    torch.save({f"fc.{leaf}": each for leaf, each in parts.items()}, tmp_path / "a.bin")
    with nullcontext() if order == "row" else pytest.raises(ws.WeightsmithError, match="weight_format"):
        ws.convert(tmp_path / "a.bin", tmp_path / "b.safetensors", dequantize=True)


def test_floats_under_a_stale_config_get_advice_that_works(tmp_path):
    adapted(make_model(base := tmp_path / "base", "llama", layers=1), tmp_path / "lora")
    edit(base / "config.json", quantization_config={"quant_method": "bitsandbytes"} | NF4)
    with pytest.raises(ws.WeightsmithError, match="delete quantization_config"):
        ws.convert(base, tmp_path / "merged", adapter=tmp_path / "lora", dequantize=True)
