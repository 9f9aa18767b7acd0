"""Loss against bits for a causal language model: our archives, with and without data, beside llama.cpp.

    micromamba create -p llama -c conda-forge llama.cpp
    python benchmarks/calibrated.py HuggingFaceTB/SmolLM2-135M-Instruct calibration.txt test.txt \
        --llama-cpp llama/bin --splitter smollm --work scratch --plot docs/loss-against-bits.png

Every candidate is a real file, whose weights are loaded into the same float32 model and scored by the same
code. Files in --work are used again, so a run can be resumed: empty it after changing anything.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from gguf_peer import read_gguf, run_tool, write_gguf
from huggingface_hub import snapshot_download
from measuring import print_table

import weightsmith as ws

WINDOW, SCORED_WINDOWS, CALIBRATION_WINDOWS = 512, 4, 16
CALIBRATED, DATA_FREE = "Weightsmith, calibrated", "Weightsmith, data-free"
WITH_MATRIX, PLAIN = "llama.cpp, with an importance matrix", "llama.cpp, data-free"
# A type with * is used throughout, where llama.cpp would otherwise widen some tensors.
GGUF_TYPES = {PLAIN: ["Q4_0*", "Q5_0*"], WITH_MATRIX: ["IQ4_NL*", "Q3_K_M", "Q4_K_M"]}


class Candidate(NamedTuple):
    method: str
    setting: str
    weights: dict[str, np.ndarray]
    size: int


class Point(NamedTuple):
    method: str
    setting: str
    bits: float
    kl: float
    agreement: float


def ours(folder: Path, args: argparse.Namespace) -> Iterator[Candidate]:
    statistics = args.work / "model.stats"
    if not statistics.exists():
        ws.calibrate(folder, statistics, text=args.calibration, tokens=CALIBRATION_WINDOWS * WINDOW)
    for method, calibration in ((CALIBRATED, statistics), (DATA_FREE, None)):
        for bits in args.bits:
            path = args.work / f"{'calibrated' if calibration else 'data-free'}-{bits:g}.wsz"
            if not path.exists():
                ws.pack(folder / "model.safetensors", path, bits=bits, calibration=calibration)
            yield Candidate(method, f"--bits {bits:g}", ws.load(path), path.stat().st_size)


def theirs(folder: Path, config: Any, tokenizer: Any, args: argparse.Namespace) -> Iterator[Candidate]:
    source, whole, matrix = folder / "model.safetensors", args.work / "f32.gguf", args.work / "imatrix.gguf"
    if not matrix.exists():
        write_gguf(whole, ws.load(source), config, tokenizer, args.splitter)
        amount = ("-c", WINDOW, "--chunks", CALIBRATION_WINDOWS, "-t", torch.get_num_threads())
        run_tool(args.llama_cpp, "llama-imatrix", "-m", whole, "-f", args.calibration, "-o", matrix, *amount)
    for method, kinds in GGUF_TYPES.items():
        for marked in kinds:
            kind = marked.rstrip("*")
            options = ["--imatrix", matrix] if method == WITH_MATRIX else []
            options += ["--pure", "--token-embedding-type", kind] if marked != kind else []
            if not (path := args.work / f"{kind}.gguf").exists():
                run_tool(args.llama_cpp, "llama-quantize", *options, whole, path, kind)
            yield Candidate(method, kind, *read_gguf(path, list(ws.open(source)), config))


@torch.no_grad()
def score(model: Any, windows: torch.Tensor, candidates: Iterator[Candidate]) -> Iterator[Point]:
    def predictions() -> Iterator[torch.Tensor]:
        return (model(window[None]).logits[0].log_softmax(-1) for window in windows)

    original = list(predictions())
    for method, setting, weights, size in candidates:
        for name, array in weights.items():
            owner = model if name in model.state_dict() else model.base_model
            if name in owner.state_dict():  # a file may hold masks that the model has no place for
                owner.state_dict()[name].copy_(torch.from_numpy(array.astype(np.float32)))
        figures = [
            (float((p.exp() * (p - q)).sum(-1).mean()), float((p.argmax(-1) == q.argmax(-1)).float().mean()))
            for p, q in zip(original, predictions(), strict=True)
        ]
        bits = 8 * size / sum(array.size for array in weights.values())
        yield Point(method, setting, bits, *np.mean(figures, axis=0))


def plot(points: list[Point], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.6), dpi=120, layout="constrained")
    axes = figure.subplots()
    styles = {CALIBRATED: "o-C0", DATA_FREE: "o--C9", WITH_MATRIX: "sC1", PLAIN: "^C7"}
    for method, style in styles.items():
        if own := [point for point in points if point.method == method]:
            axes.plot([point.bits for point in own], [point.kl for point in own], style, label=method)
    for point in points:
        if point.method in GGUF_TYPES:
            place = (point.bits, point.kl)
            offset = (6, 3) if point.method == PLAIN else (6, -10)  # their sizes can coincide
            axes.annotate(point.setting, place, xytext=offset, textcoords="offset points", fontsize=8)
    axes.set(title=title, yscale="log", ylabel="KL divergence from the original, in nats")
    axes.set_xlabel("Bits a weight. Archives unpack to floats; GGUF files run as they are.")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.12)
    axes.grid(alpha=0.25)
    axes.legend(loc="upper right")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a Hub name or a folder, with model.safetensors")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--bits", type=float, nargs="+", default=[3, 3.5, 4.5, 6])
    parser.add_argument("--llama-cpp", type=Path, help="the folder of its programs; needs a Llama model")
    parser.add_argument("--splitter", default="gpt-2", help="llama.cpp's name for the pre-tokenizer")
    parser.add_argument("--plot", type=Path, help="a picture to write; needs matplotlib")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    folder = Path(args.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "model.safetensors"]))

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    ids = torch.tensor(tokenizer(args.test.read_text()[:600_000], verbose=False).input_ids)
    windows = ids.unfold(0, WINDOW, (len(ids) - WINDOW) // SCORED_WINDOWS)[:SCORED_WINDOWS]

    def candidates() -> Iterator[Candidate]:
        if args.llama_cpp:
            yield from theirs(folder, model.config, tokenizer, args)
        yield from ours(folder, args)

    points = list(score(model, windows, candidates()))
    rows = [(p.method, p.setting, f"{p.bits:.2f}", f"{p.kl:.4f}", f"{p.agreement:.3f}") for p in points]
    print_table(["method", "setting", "bits", "KL", "top-1 agreement"], rows)
    if args.plot:
        plot(points, args.model, args.plot)


if __name__ == "__main__":
    main()
