"""A quantised GGUF file holds the original's tensors, rounded, so that llama.cpp's adapters fit it."""

import gguf
import numpy as np
import pytest
import torch

import weightsmith as ws
from tests.formats.llama_cpp import llama_logits, make_model, run
from tests.jobs.test_quantize_gguf import kl, text  # noqa: F401


@pytest.fixture(scope="module")
def files(tmp_path_factory, text):  # noqa: F811
    """The floats, and our Q8_0 and llama-quantize's, of a model whose channels differ widely in size."""
    folder = tmp_path_factory.mktemp("uneven")
    model = make_model(folder / "model", "llama", width=128, inner=128)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "layernorm" in name:
                weight *= torch.logspace(-1, 0.3, len(weight))
    model.save_pretrained(folder / "model")
    floats, ours, theirs = (folder / f"{name}.gguf" for name in ("floats", "ours", "theirs"))
    ws.convert(folder / "model", floats)
    ws.quantize(folder / "model", ours, precision="q8_0", text=text, blend=False)
    run("llama-quantize", floats, theirs, "Q8_0", 1)
    return floats, ours, theirs


def test_each_tensor_is_near_the_originals(files):
    for original, rounded in zip(*(gguf.GGUFReader(each).tensors for each in files[:2]), strict=True):
        error = gguf.dequantize(rounded.data, rounded.tensor_type) - original.data
        assert np.linalg.norm(error) <= 0.02 * np.linalg.norm(original.data), original.name


def test_with_an_adapter_it_is_as_near_to_the_floats_as_llama_quantizes_file(files, tmp_path):
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(lora := tmp_path / "lora.gguf", "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 4)
    for tensor in gguf.GGUFReader(files[0]).tensors:
        if tensor.name.startswith("blk.") and tensor.data.ndim == 2:
            outputs, inputs = tensor.data.shape
            writer.add_tensor(f"{tensor.name}.lora_a", np.float32(rng.normal(size=(4, inputs)) / 10))
            writer.add_tensor(f"{tensor.name}.lora_b", np.float32(rng.normal(size=(outputs, 4)) / 10))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    floats, ours, theirs = (llama_logits(each, options=("--lora", lora))[1] for each in files)
    assert kl(floats, ours) <= kl(floats, theirs) < kl(floats, llama_logits(files[0])[1]) / 10
