"""Run as a script, this quantises the models in a folder, and saves the weights that AutoRound gives them.

It has a process of its own, as importing AutoRound patches transformers.
"""

import copy
import gc
import sys
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_file, save_file

_MIXED = {
    "q_proj": {"bits": 3},
    "k_proj": {"bits": 5},
    "v_proj": {"bits": 2, "group_size": -1},
    "o_proj": {"bits": 7},
    "up_proj": {"bits": 8, "group_size": 64},
    "model.layers.0.mlp.gate_proj": {"bits": 16},
}
_UNEVEN = {name: each | {"sym": each["bits"] == 8} for name, each in _MIXED.items()}
_INT = {"scheme": "W4A16", "group_size": 32}
# The model, the format that is asked for, the options, and the layout that AutoRound then chooses.
RELEASES = {
    "symmetric": ("llama", "auto_round", _INT | {"layer_config": _MIXED}, "auto_round:auto_gptq"),
    "asymmetric": ("llama", "auto_round", _INT | {"sym": False}, "auto_round:auto_awq"),
    "mixed": ("llama", "auto_round", _INT | {"sym": False, "layer_config": _UNEVEN}, "auto_round"),
    "for gptqmodel": ("llama", "auto_round:gptqmodel", _INT | {"sym": False}, "auto_round:gptqmodel"),
    "conv1d": ("gpt2", "auto_round", _INT, "auto_round:auto_gptq"),
    "gptq": (
        "llama",
        "auto_gptq",
        _INT | {"bits": 2, "sym": False, "layer_config": {"up_proj": {"bits": 3}}},
        None,
    ),
    "awq": ("llama", "auto_awq", _INT, None),
    "awq in 6 bits": (
        "llama",
        "auto_round:auto_awq",
        _INT | {"bits": 6, "sym": False},
        "auto_round:auto_awq",
    ),
    "fp8": ("llama", "auto_round", {"scheme": "FPW8A16"}, None),
    "fp8 by block": ("llama", "auto_round", {"scheme": "FP8_BLOCK"}, "auto_round:fp8"),
    "mxfp4": ("llama", "auto_round", {"scheme": "MXFP4"}, "auto_round:llm_compressor"),
    "mxfp8": ("llama", "auto_round", {"scheme": "MXFP8"}, "auto_round:llm_compressor"),
    "mxint4": ("llama", "auto_round", {"scheme": "MXINT4"}, "auto_round"),
}


def tool_for(folder, options):
    from auto_round import AutoRound

    return AutoRound(
        tf.AutoModelForCausalLM.from_pretrained(folder),
        tf.AutoTokenizer.from_pretrained(folder),
        iters=0,
        disable_opt_rtn=True,
        device_map="cpu",
        enable_torch_compile=False,
        amp=False,
        **copy.deepcopy(options),
    )


@torch.no_grad()
def write(folder, name):
    family, format, options, _ = RELEASES[name]
    model, _ = tool_for(folder / family, options).quantize_and_save(str(folder / name), format=format)
    for shard in (folder / name).rglob("*.safetensors"):  # saving has emptied the model
        model.load_state_dict(load_file(shard), strict=False, assign=True)
    weights = {}
    for key, layer in model.named_modules():
        # Packing may move a zero point, so a packed layer that can run speaks for itself.
        if hasattr(layer, "infeatures") and hasattr(layer, "qweight"):
            layer.bias = None
            layer._buffers.pop("g_idx", None)  # which is in order, and with which wide layers fail to run
            columns = layer(torch.eye(layer.infeatures))
            weights[f"{key}.weight"] = (columns if family == "gpt2" else columns.T).contiguous()
    if not weights:
        rounded, _ = tool_for(folder / family, options).quantize()
        weights = {key.replace(".orig_layer", ""): each.float() for key, each in rounded.state_dict().items()}
    save_file(weights, folder / f"{name}.safetensors")


if __name__ == "__main__":
    gc.collect = lambda *_: 0  # which would take most of the time
    for each in RELEASES:
        write(Path(sys.argv[1]), each)
