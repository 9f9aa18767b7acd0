"""Time, memory and disk to quantise a few random blocks of a large mixture of experts, on one thread.

    python benchmarks/wide_model.py TOKENIZER --blocks 1 2 --work FOLDER

TOKENIZER is a Hub name or a folder, with at most 49,152 tokens. Two depths give the cost of each block.
"""

import argparse
import json
import sys
import zlib
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import transformers
from measuring import print_table, run_measured

import weightsmith as ws
from weightsmith.core.tensor import ComputedTensor

Shapes = dict[str, tuple[int, ...]]
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def random_tensor(name: str, *shape: int) -> ComputedTensor:
    def read(start: int, stop: int) -> np.ndarray:
        values = np.random.default_rng([zlib.crc32(name.encode()), start]).standard_normal(
            stop - start, np.float32
        )
        return (0.02 * values + (len(shape) == 1)).astype(BFLOAT16)

    return ComputedTensor(BFLOAT16, shape, read)


def qwen3_mixture() -> tuple[Shapes, dict[str, Any]]:
    """The blocks are those of Qwen3-30B-A3B. The vocabulary is a third of its own."""
    width, inner, experts = 2048, 768, 128
    block: Shapes = {"mlp.gate": (experts, width), "self_attn.o_proj": (width, 4096)}
    block |= {f"self_attn.{name}_proj": (4096 if name == "q" else 512, width) for name in "qkv"}
    block |= {f"self_attn.{name}_norm": (128,) for name in "qk"}
    for expert in (f"mlp.experts.{number}" for number in range(experts)):
        block |= {f"{expert}.{name}_proj": (inner, width) for name in ("gate", "up")}
        block[f"{expert}.down_proj"] = width, inner
    config = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "vocab_size": 49152}
    config |= {"hidden_size": width, "intermediate_size": 6144, "head_dim": 128, "norm_topk_prob": True}
    return block, config | {"num_experts": experts, "moe_intermediate_size": inner}


def save_model(folder: Path, blocks: int, args: argparse.Namespace) -> None:
    block, config = qwen3_mixture()
    width, table = config["hidden_size"], (config["vocab_size"], config["hidden_size"])
    block |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,))
    shapes = {"model.embed_tokens": table, "lm_head": table, "model.norm": (width,)}
    shapes |= {f"model.layers.{n}.{name}": shape for n in range(blocks) for name, shape in block.items()}
    ws.save({f"{name}.weight": random_tensor(name, *shape) for name, shape in shapes.items()}, f"{folder}/")
    config |= {"num_hidden_layers": blocks, "num_attention_heads": 32, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    transformers.AutoTokenizer.from_pretrained(args.tokenizer).save_pretrained(folder)


def steps(folder: Path) -> list[tuple[Any, ...]]:
    """Each is a verb, its source, its output and its options."""
    statistics, floats = folder.with_suffix(".stats"), folder.with_suffix(".f16.gguf")
    return [
        ("convert", folder, floats, "--dtype", "float16"),
        ("calibrate", floats, statistics),
        ("quantize", floats, folder.with_suffix(".gguf"), "--calibration", statistics),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokenizer")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--blocks", type=int, nargs="+", default=[1, 2])
    args = parser.parse_args()
    command, rows = Path(sys.executable).with_name("weightsmith"), []
    for blocks in args.blocks:
        if not (folder := args.work / f"blocks-{blocks}").exists():
            save_model(folder, blocks, args)
        for verb, source, output, *options in steps(folder):
            seconds, peak = run_measured(
                [command, verb, source, "-o", output, "--force", "--threads", 1, *options]
            )
            rows.append(
                [blocks, verb, f"{seconds:.0f}", f"{peak / 1e9:.2f}", f"{output.stat().st_size / 1e9:.2f}"]
            )
    print_table(["blocks", "verb", "seconds", "peak GB", "output GB"], rows)


if __name__ == "__main__":
    main()
