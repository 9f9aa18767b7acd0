"""llama.cpp as a peer: a Llama model goes to GGUF, through its quantiser, and back to floats."""

import json
import subprocess
from pathlib import Path
from typing import Any

import gguf
import numpy as np


def write_gguf(
    path: Path, weights: dict[str, np.ndarray], config: Any, tokenizer: Any, splitter: str
) -> None:
    """The model in float32. `splitter` is llama.cpp's name for its byte-level BPE tokenizer's first step."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(config.vocab_size))))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_add_bos_token(tokenizer("a").input_ids[0] == config.bos_token_id)
    for name, array in weights.items():
        writer.add_tensor(_gguf_name(name, config), np.float32(array[_row_order(name, len(array), config)]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_gguf(path: Path, names: list[str], config: Any) -> tuple[dict[str, np.ndarray], int]:
    """The weights as floats, and the bytes that the tensors take in the file."""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    weights = {}
    for name in names:
        tensor = tensors[_gguf_name(name, config)]
        array = gguf.dequantize(tensor.data, tensor.tensor_type)
        weights[name] = array[np.argsort(_row_order(name, len(array), config))]
    return weights, sum(int(tensor.n_bytes) for tensor in tensors.values())


def run_tool(folder: Path, tool: str, *arguments: object) -> None:
    done = subprocess.run([folder / tool, *map(str, arguments)], capture_output=True, check=False)
    if done.returncode:
        raise SystemExit(f"{tool} failed:\n{done.stderr.decode(errors='replace')[-2000:]}")


def _gguf_name(name: str, config: Any) -> str:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    return str(names.get_name(name, try_suffixes=(".weight",)))


def _row_order(name: str, rows: int, config: Any) -> np.ndarray:
    """transformers rotates the two halves of a head against each other, and llama.cpp its neighbours."""
    if not name.endswith(("q_proj.weight", "k_proj.weight")):
        return np.arange(rows)
    return np.arange(rows).reshape(-1, 2, config.head_dim // 2).swapaxes(1, 2).reshape(-1)
