"""Tiny random GGUF files of architectures that only llama.cpp's converter writes."""

import json

import gguf
import numpy as np

from tests.formats.llama_cpp import make_tokenizer

W, HEADS, EXPERTS = 64, 2, 4
_ATTENTION = {f"attn_{part}": (W, W) for part in ("q", "k", "v", "output")}
_MLP = {"ffn_up": (256, W), "ffn_down": (W, 256)}
_GATED = _MLP | {"ffn_gate": (256, W)}
_MIXTURE = {f"{name}_exps": (EXPERTS, *shape) for name, shape in _GATED.items()}
_MIXTURE |= {"ffn_gate_inp": (EXPERTS, W)}
_ROUTING = {"expert_count": EXPERTS, "expert_used_count": 2}


def _norms(*names, size=W, bias=False):
    return {f"{name}_norm{end}": (size,) for name in names for end in ("", ".bias")[: 1 + bias]}


_MAMBA = {"ssm_in": (4 * W, W), "ssm_x": (64, 2 * W), "ssm_dt": (2 * W, 32), "ssm_out": (W, 2 * W)}
_MAMBA |= {"ssm_conv1d": (2 * W, 4), "ssm_a.": (2 * W, 16)} | _norms("ssm_b", "ssm_c", size=16)
_MAMBA |= dict.fromkeys(("ssm_conv1d.bias", "ssm_dt.bias", "ssm_d."), (2 * W,)) | _norms("ssm_dt", size=32)
_GLM = _ATTENTION | _MLP | {"ffn_up": (512, W)} | _norms("attn", "post_attention", "ffn", "post_ffw")
_PREDICTOR = {"nextn.eh_proj": (W, 2 * W), "nextn.enorm": (W,), "nextn.hnorm": (W,)}
_LATENT = {"attn_q": (HEADS * 48, W), "attn_kv_a_mqa": (64 + 16, W), "attn_output": (W, W)}
_LATENT |= {"attn_k_b": (HEADS, 64, 32), "attn_v_b": (HEADS, 32, 64)} | _norms("attn_kv_a", size=64)
_SHARED = {f"{name}_shexp": shape for name, shape in _GATED.items()}
_T5 = _MLP | _norms("attn", "ffn") | {f"attn_{part}": (W, W) for part in "qkvo"} | {"attn_rel_b": (32, HEADS)}
_CROSS = {f"cross_attn_{part}": (W, W) for part in "qkvo"} | _norms("cross_attn")

# For each: its own settings, its tensors outside the blocks, and those of each block.
ARCHITECTURES = {
    "olmoe": (
        _ROUTING,
        _norms("output") | {"output": (None, W)},
        [_ATTENTION | _MIXTURE | _norms("attn", "attn_q", "attn_k", "ffn")] * 2,
    ),
    "jamba": (
        {"attention.head_count_kv": [0, HEADS], "ssm.conv_kernel": 4, "ssm.inner_size": 2 * W}
        | {"ssm.state_size": 16, "ssm.time_step_rank": 32},
        _norms("output"),
        [each | _GATED | _norms("attn", "ffn") for each in (_MAMBA, _ATTENTION)],
    ),
    "bert": (
        {"attention.causal": False, "pooling_type": 1},
        {"position_embd": (128, W), "token_types": (2, W)} | _norms("token_embd", bias=True),
        [_ATTENTION | _MLP | _norms("attn_output", "layer_output", bias=True)] * 2,
    ),
    "starcoder2": (
        {},
        _norms("output", bias=True),
        [
            _ATTENTION
            | _MLP
            | _norms("attn", "ffn", bias=True)
            | {"attn_output.bias": (W,), "ffn_up.bias": (256,), "ffn_down.bias": (W,)}
        ]
        * 2,
    ),
    "glm4": ({"nextn_predict_layers": 1}, _norms("output"), [*[_GLM] * 4, _GLM | _PREDICTOR]),
    "deepseek2": (
        _ROUTING
        | {"expert_feed_forward_length": 256, "expert_shared_count": 1, "rope.dimension_count": 16}
        | {"attention.head_count_kv": 1, "attention.q_lora_rank": 0, "attention.kv_lora_rank": 64}
        | {"attention.key_length": 80, "attention.value_length": 64}
        | {"attention.key_length_mla": 48, "attention.value_length_mla": 32},
        _norms("output"),
        [_LATENT | _MIXTURE | _SHARED | _norms("attn", "ffn")] * 2,
    ),
    "t5": (
        {"attention.relative_buckets_count": 32, "decoder_start_token_id": 0},
        _norms("enc.output", "dec.output")
        | {f"enc.blk.{n}.{name}": shape for n in range(6) for name, shape in _T5.items()}
        | {f"dec.blk.{n}.{name}": shape for n in range(6) for name, shape in (_T5 | _CROSS).items()},
        [{}] * 6,
    ),
}


def make_gguf(path, architecture="starcoder2", *, seed=0, named=None, change=None, **splitting):
    """Writes float16 matrices. `change` may alter the writer and the arrays, and `named` the architecture."""
    settings, outside, blocks = ARCHITECTURES[architecture]
    writer = gguf.GGUFWriter(path, named or architecture, **splitting)
    usual = {"context_length": 128, "embedding_length": W, "feed_forward_length": 256}
    usual |= {"block_count": len(blocks), "attention.head_count": HEADS}
    usual |= {"attention.layer_norm_epsilon": 1e-5, "attention.layer_norm_rms_epsilon": 1e-5}
    adders = {
        int: writer.add_uint32,
        float: writer.add_float32,
        bool: writer.add_bool,
        list: writer.add_array,
    }
    for key, value in (usual | settings).items():
        adders[type(value)](f"{writer.arch}.{key}", value)
    vocabulary = _add_tokenizer(writer)
    shapes = {"token_embd": (None, W)} | outside
    shapes |= {f"blk.{n}.{name}": shape for n, block in enumerate(blocks) for name, shape in block.items()}
    rng, arrays = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        values = rng.standard_normal([each or vocabulary for each in shape], np.float32)
        if name.endswith("ssm_a."):
            values = -np.abs(values)
        elif values.ndim == 1:
            values = 0.2 * values + ("bias" not in name)
        else:
            is_float32 = shape[-1] % 32 or name.endswith(("gate_inp", "position_embd", "token_types"))
            values /= 6 if architecture == "t5" and name.endswith("_q") else 1  # T5 does not scale its scores
            values = (values * shape[-1] ** -0.5).astype(np.float32 if is_float32 else np.float16)
        arrays[name.rstrip(".") if name.endswith((".", ".bias")) else f"{name}.weight"] = values
    if change:
        change(writer, arrays)
    for name, values in arrays.items():
        values, type_ = values if isinstance(values, tuple) else (values, None)
        writer.add_tensor(name, values, raw_dtype=type_)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def stored_as(type_name, *names):
    """A `change` that quantises the tensors whose names hold any of `names`."""
    type_ = gguf.GGMLQuantizationType[type_name]

    def change(writer, arrays):
        for name in (name for name in arrays if any(each in name for each in names)):
            arrays[name] = gguf.quantize(arrays[name].astype(np.float32), type_), type_

    return change


def _add_tokenizer(writer):
    tokenizer = make_tokenizer("gpt-2")
    tokens = sorted(tokenizer.get_vocab(), key=tokenizer.get_vocab().get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in tokenizer.get_added_vocab() else 1 for token in tokens])
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_token_type_count(2)
    return len(tokens)
