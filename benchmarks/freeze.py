"""What freezing saves in a training step, beside full training and plain `requires_grad = False`.

    python benchmarks/freeze.py microsoft/resnet-50 --train classifier

Each way runs in a process of its own, with AdamW and weight decay, on random images.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from measuring import print_table, run_measured

from weightsmith.core.patterns import matches
from weightsmith.core.units import format_bytes

WAYS = ("full training", "requires_grad = False", "freeze")


def train(options: argparse.Namespace) -> dict[str, float]:
    import torch
    import xxhash
    from transformers import AutoModelForImageClassification

    from weightsmith.torch import freeze

    def digests() -> dict[str, bytes]:
        state = {name: t for name, t in model.state_dict().items() if not matches(options.train, name)}
        return {name: xxhash.xxh3_128_digest(tensor.numpy().tobytes()) for name, tensor in state.items()}

    torch.manual_seed(0)
    model = AutoModelForImageClassification.from_pretrained(options.model)
    before = digests()
    if options.way == "freeze":
        freeze(model, train=options.train)
    elif options.way == "requires_grad = False":
        for name, parameter in model.named_parameters():
            parameter.requires_grad = matches(options.train, name)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], weight_decay=0.01)
    images = torch.randn(options.batch, 3, options.size, options.size)
    labels = torch.randint(model.config.num_labels, (options.batch,))
    model.train()
    seconds = []
    for _ in range(1 + options.steps):  # the first warms up
        start = time.perf_counter()
        optimizer.zero_grad()
        model(images, labels=labels).loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    changed = sum(digest != before[name] for name, digest in digests().items())
    return {"seconds": statistics.median(seconds[1:]), "changed": changed, "others": len(before)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="an image classifier: a Hub name or a transformers folder")
    parser.add_argument("--train", default="classifier", help="the pattern of what trains")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--way", choices=WAYS, help=argparse.SUPPRESS)
    parser.add_argument("--result", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.way:
        options.result.write_text(json.dumps(train(options)))
        return
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result.json")
        for way in WAYS:
            _, peak = run_measured([sys.executable, *sys.argv, "--way", way, "--result", path])
            result = json.loads(path.read_text())
            changed = f"{result['changed']} of {result['others']}"
            rows.append([way, f"{result['seconds']:.2f} s", format_bytes(peak), changed])
    print_table(["way", "step", "peak memory", f"tensors changed outside {options.train}"], rows)


if __name__ == "__main__":
    main()
