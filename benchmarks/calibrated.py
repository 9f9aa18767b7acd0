"""Loss against bits for a causal language model's archives, by what they were calibrated on.

    python benchmarks/calibrated.py MODEL calibration.txt prose=test.txt code=argparse.py --work scratch

Every candidate is a real archive, whose weights are loaded into the float32 model in transformers. Files in
--work are used again, so a run can be resumed: empty it after changing anything.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from measuring import parser_for_texts, print_table
from scoring import divergence

import weightsmith as ws

WINDOW, SCORED_WINDOWS = 512, 4
DATA = ("nothing", "own", "text", "blend")


def archive_of(folder: Path, data: str, bits: float, args: argparse.Namespace) -> Path:
    statistics = None if data == "nothing" else args.work / f"{data}.stats"
    if statistics and not statistics.exists():
        text = None if data == "own" else args.calibration
        ws.calibrate(folder, statistics, text=text, blend=data == "blend", threads=args.threads)
    if not (path := args.work / f"{data}-{bits:g}.wsz").exists():
        ws.pack(folder / "model.safetensors", path, bits=bits, calibration=statistics, threads=args.threads)
    return path


def windows_of(path: str, tokenizer: transformers.PreTrainedTokenizerBase) -> torch.Tensor:
    ids = torch.tensor(tokenizer(Path(path).read_text()[:600_000], verbose=False).input_ids)
    return ids.unfold(0, WINDOW, (len(ids) - WINDOW) // SCORED_WINDOWS)[:SCORED_WINDOWS]


@torch.no_grad()
def main() -> None:
    parser = parser_for_texts(__doc__, "a Hub name or a folder, with model.safetensors")
    parser.add_argument("--bits", type=float, nargs="+", default=[4.5])
    parser.add_argument("--data", nargs="+", choices=DATA, default=DATA)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    folder = Path(args.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "model.safetensors"]))

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    texts = [windows_of(path, tokenizer) for _, path in args.texts]
    original = [[model(window[None]).logits[0].numpy() for window in windows] for windows in texts]
    rows = []
    for data, bits in ((data, bits) for data in args.data for bits in args.bits):
        weights = ws.load(path := archive_of(folder, data, bits, args))
        for name, array in weights.items():
            owner = model if name in model.state_dict() else model.base_model
            if name in owner.state_dict():  # a file may hold masks that the model has no place for
                owner.state_dict()[name].copy_(torch.from_numpy(array.astype(np.float32)))
        rows.append([data, f"{8 * path.stat().st_size / sum(each.size for each in weights.values()):.2f}"])
        for windows, expected in zip(texts, original, strict=True):
            found = (model(window[None]).logits[0].numpy() for window in windows)
            rows[-1].append(
                f"{np.mean([divergence(*pair)[0] for pair in zip(expected, found, strict=True)]):.4f}"
            )
    print_table(["calibrated on", "bits", *(f"KL on {kind}" for kind, _ in args.texts)], rows)


if __name__ == "__main__":
    main()
