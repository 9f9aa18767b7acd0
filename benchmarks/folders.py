"""Our compressed-tensors and MLX folders beside llm-compressor's and mlx-lm's, at the same size.

    python -m venv peer && peer/bin/pip install llmcompressor
    python benchmarks/folders.py MODEL_FOLDER calibration.txt prose=test.txt code=argparse.py \
        --work scratch --peer-python peer/bin/python --group-size 64 --schemes w4a16 fp8 nvfp4 mlx

llm-compressor gets 8,192 tokens of the calibration text, and ours gets no data. transformers runs each
folder in float32, with FP8's activations rounded. MLX folders are dequantised first. Results in --work are
used again: empty it after any change.
"""

import argparse
import json
import math
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import transformers
from calibrated import windows_of
from measuring import parser_for_texts, print_table, run_measured
from scoring import divergence

COMMAND = Path(sys.executable).with_name("weightsmith")
PEER = Path(__file__).with_name("llm_compressor.py")
METHODS = {
    "w4a16": ("gptq", "awq"),
    "fp8": ("nearest", "gptq"),
    "nvfp4": ("nearest", "gptq"),
    "mlx": ("mlx",),
}


def made(args: argparse.Namespace, name: str, *command: object) -> tuple[Path, float]:
    """A result of the command, whose path goes last, and the seconds that it took."""
    path, record = args.work / name, args.work / f"{name}.json"
    if not record.exists():
        record.write_text(json.dumps(run_measured([*map(str, command), path], quiet=True)[0]))
    return path, json.loads(record.read_text())


def theirs(args: argparse.Namespace, scheme: str, method: str) -> tuple[Path, float]:
    if scheme == "mlx":
        convert = sys.executable, "-m", "mlx_lm", "convert", "-q", "--hf-path", args.model, "--mlx-path"
        return made(args, "mlx-lm", *convert)
    peer = args.peer_python, PEER, args.model, args.calibration, scheme, method, args.group_size
    return made(args, f"{method}-{scheme}", *peer)


def ours(args: argparse.Namespace, scheme: str, peer: Path) -> tuple[Path, float]:
    statistics, seconds = made(args, "own.stats", COMMAND, "calibrate", args.model, "--threads", 1, "-o")
    options: tuple[object, ...] = "--precision", scheme
    if scheme == "mlx":
        weights = transformers.AutoModelForCausalLM.from_pretrained(args.model).num_parameters()
        options = "--format", "mlx", "--bits", math.floor(8e3 * size_of(peer) / weights) / 1e3 - 0.005
    elif scheme == "w4a16":
        options += "--group-size", args.group_size
    command = COMMAND, "quantize", args.model, "--calibration", statistics, "--threads", 1, *options, "-o"
    path, own = made(args, f"own-{scheme}", *command)
    return path, seconds + own


def size_of(folder: Path) -> int:
    return sum(each.stat().st_size for each in folder.glob("*.safetensors"))


@torch.no_grad()
def logits_of(folder: Path, texts: list[torch.Tensor]) -> list[list[np.ndarray]]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    with suppress(RuntimeError):  # the first call expands the weights, and NVFP4's to bfloat16
        model(texts[0][:1, :2])
    torch.nn.Module.float(model)
    return [[model(window[None]).logits[0].numpy() for window in windows] for windows in texts]


def main() -> None:
    parser = parser_for_texts(__doc__, "a local folder")
    parser.add_argument("--schemes", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--skip", nargs="+", default=[], metavar="METHOD-SCHEME")
    parser.add_argument("--group-size", type=int, default=128)
    parser.add_argument("--peer-python", default=sys.executable)
    args, rows = parser.parse_args(), []
    args.work.mkdir(parents=True, exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    texts = [windows_of(path, tokenizer) for _, path in args.texts]
    original = logits_of(Path(args.model), texts)
    for scheme in args.schemes:
        results = {x: theirs(args, scheme, x) for x in METHODS[scheme] if f"{x}-{scheme}" not in args.skip}
        results["Weightsmith"] = ours(args, scheme, next(iter(results.values()))[0])
        for method, (folder, seconds) in results.items():
            rebuild = COMMAND, "convert", folder, "--dequantize", "--dtype", "float32", "-o"
            floats = made(args, f"{folder.name}-floats", *rebuild)[0] if scheme == "mlx" else folder
            pairs = zip(original, logits_of(floats, texts), strict=True)
            losses = [np.mean([each[0] for each in map(divergence, *pair)]) for pair in pairs]
            size = f"{size_of(folder) / 1e6:.1f}"
            rows.append([scheme, method, size, *(f"{kl:.4f}" for kl in losses), f"{seconds:.0f}"])
            print(*rows[-1], file=sys.stderr, flush=True)
    print_table(["scheme", "method", "MB", *(f"KL on {kind}" for kind, _ in args.texts), "seconds"], rows)


if __name__ == "__main__":
    main()
