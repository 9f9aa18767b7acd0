"""The time to build a transformers model from a lossless archive, beside that from its safetensors folder.

    python benchmarks/loading.py MODEL_FOLDER [--repeats 5] [--threads N]

Both files are in the page cache. transformers may only map a safetensors file, and read it on first use, so
the time to the first logits is given too.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from measuring import print_table

import weightsmith as ws
from weightsmith.torch import from_pretrained


def measure(load: Callable[[], Any], repeats: int) -> tuple[float, float, torch.Tensor]:
    """The least seconds to load, the least to the first output, and that output."""
    loads, answers = [], []
    for _ in range(repeats):
        start = time.perf_counter()
        model = load()
        loads.append(time.perf_counter() - start)
        with torch.inference_mode():
            output = model(torch.arange(8)[None])[0]
        answers.append(time.perf_counter() - start)
    return min(loads), min(answers), output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a language model that transformers saved")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(options.folder).architectures[0])

    with tempfile.TemporaryDirectory() as scratch:
        packed = ws.pack(options.folder, Path(scratch, "model.wsz"))
        plain = measure(lambda: kind.from_pretrained(options.folder), options.repeats)
        ours = measure(lambda: from_pretrained(packed.output, threads=options.threads), options.repeats)
    rows = [
        (name, f"{size / 1e6:.1f}", f"{load:.2f}", f"{answer:.2f}", torch.equal(output, plain[2]))
        for name, size, (load, answer, output) in (
            ("safetensors", packed.source_bytes, plain),
            ("archive", packed.output_bytes, ours),
        )
    ]
    print_table(["from", "MB", "load, s", "first logits, s", "same logits"], rows)


if __name__ == "__main__":
    main()
