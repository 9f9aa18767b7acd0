"""Tiny models to quantise into folders, and their outputs."""

import json
from contextlib import suppress

import numpy as np
import torch
import transformers
from compressed_tensors.quantization import disable_quantization

import weightsmith as ws
from tests.formats.llama_cpp import make_model, transformers_logits
from tests.jobs.test_quantize_gguf import shuffled

TOKENS = np.random.default_rng(0).integers(250, size=80).tolist()
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
LARGE = {"inner": 33_024, "layers": 1}  # matrices that are rounded, encoded and written in uneven parts


def make(folder, family, **settings):
    experts = {"moe_intermediate_size": 64} if family.startswith(("qwen3_moe", "qwen3_5_moe")) else {}
    return make_model(folder, family, **{"width": 128, "inner": 128} | experts | settings)


def calibrate(folder):
    """Makes a mixture, and returns the options that give its statistics and another text."""
    make(folder, "qwen3_moe", dtype=torch.bfloat16, layers=3)
    for seed, name in enumerate(("seen.txt", "text.txt")):
        folder.with_name(name).write_text(shuffled(seed, words=300))
    statistics = folder.with_name("model.stats")
    ws.calibrate(folder, statistics, text=folder.with_name("seen.txt"), blend=False)
    return {"calibration": statistics, "text": folder.with_name("text.txt")}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def logits_in(folder, tokens=TOKENS, rounds_inputs=False):
    """transformers' logits, with every weight accounted for."""
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values())
    if hasattr(model, "hf_quantizer"):  # which would expand NVFP4 to bfloat16 on the first call
        with suppress(RuntimeError):
            transformers_logits(model, tokens)
    if not rounds_inputs:
        model.apply(disable_quantization)
    return transformers_logits(torch.nn.Module.float(model).eval(), tokens)


def meant_logits(folder, tokens=TOKENS):
    ws.convert(folder, floats := folder.with_name(f"{folder.name}-floats"), dequantize=True, dtype="float32")
    return logits_in(floats, tokens)


def error(found, expected):
    """That of a typical row, since a small change may send a few tokens to other experts."""
    return np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))
