"""Time, memory and disk to calibrate and pack a random Llama with the widths and vocabulary of an 8B model.

    python benchmarks/wide_model.py TOKENIZER text.txt --work FOLDER

TOKENIZER is a Hub name or a folder, with at most 128,256 tokens. Two depths give the cost of each block.
"""

import argparse
import json
import sys
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import transformers
from measuring import print_table, run_measured

import weightsmith as ws
from weightsmith.core.tensor import ComputedTensor

WIDTH, HIDDEN, VOCABULARY, HEADS, KEY_HEADS = 4096, 14336, 128256, 32, 8
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def random_tensor(name: str, *shape: int) -> ComputedTensor:
    def read(start: int, stop: int) -> np.ndarray:
        values = np.random.default_rng([zlib.crc32(name.encode()), start]).standard_normal(
            stop - start, np.float32
        )
        return (0.02 * values + (len(shape) == 1)).astype(BFLOAT16)

    return ComputedTensor(BFLOAT16, shape, read)


def save_model(folder: Path, blocks: int, tokenizer: str) -> None:
    keys = WIDTH * KEY_HEADS // HEADS
    block = {
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
        "mlp.down_proj": (WIDTH, HIDDEN),
    }
    block |= {f"self_attn.{name}_proj": (keys if name in "kv" else WIDTH, WIDTH) for name in "qkvo"}
    block |= {f"mlp.{name}_proj": (HIDDEN, WIDTH) for name in ("gate", "up")}
    shapes = {
        "model.embed_tokens": (VOCABULARY, WIDTH),
        "lm_head": (VOCABULARY, WIDTH),
        "model.norm": (WIDTH,),
    }
    shapes |= {f"model.layers.{n}.{name}": shape for n in range(blocks) for name, shape in block.items()}
    ws.save({f"{name}.weight": random_tensor(name, *shape) for name, shape in shapes.items()}, f"{folder}/")
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": blocks}
    config |= {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "vocab_size": VOCABULARY}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokenizer")
    parser.add_argument("text", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--blocks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--tokens", type=int, default=2048)
    args = parser.parse_args()
    command, rows = Path(sys.executable).with_name("weightsmith"), []
    for blocks in args.blocks:
        folder = args.work / f"blocks-{blocks}"
        if not folder.exists():
            save_model(folder, blocks, args.tokenizer)
        statistics, archive = folder.with_suffix(".stats"), folder.with_suffix(".wsz")
        for verb, output, *options in (
            ("calibrate", statistics, "--text", args.text, "--no-blend", "--tokens", args.tokens),
            ("pack", archive, "--bits", 4.5, "--calibration", statistics),
        ):
            seconds, peak = run_measured([command, verb, folder, "-o", output, "--force", *options])
            rows.append(
                [blocks, verb, f"{seconds:.0f}", f"{peak / 1e9:.2f}", f"{output.stat().st_size / 1e9:.2f}"]
            )
    print_table(["blocks", "verb", "seconds", "peak GB", "output GB"], rows)


if __name__ == "__main__":
    main()
