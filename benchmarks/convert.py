"""Converting .pt to safetensors, beside torch.load and save_file: one huge file, and many tensors.

    python benchmarks/convert.py [--gigabytes 4] [--counts 10000 100000] [--scratch FOLDER]

It needs twice the file's size on disk, and the peer needs the file's size in memory.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from measuring import print_table, run_measured

# Files are made in other processes, so that this one holds no memory while it measures.
MAKE_LARGE = """
import sys, torch
rows = max(1, int(float(sys.argv[2]) * 1e9) // (4 * 4096))
block = torch.randn(max(1, rows // 200), 4096)
small = {f"layers.{n}.weight": block + n for n in range(10)}
torch.save({"embedding.weight": block.repeat(190, 1), **small}, sys.argv[1])
"""
MAKE_MANY = """
import sys, torch
torch.save({f"layers.{n}.weight": torch.randn(64) for n in range(int(sys.argv[2]))}, sys.argv[1])
"""
PEER = """
import sys, torch
from safetensors.torch import save_file
save_file(torch.load(sys.argv[1], weights_only=True), sys.argv[2])
"""
WEIGHTSMITH = [sys.executable, "-c", "from weightsmith.cli.app import main; main()"]


def measure(source: Path, repeats: int, *, check: bool = False) -> dict[str, tuple[float, int]]:
    """Each tool's least time and greatest peak memory. The tools take turns, so that noise falls on both."""
    output = source.with_suffix(".safetensors")
    commands = {
        "weightsmith convert": [*WEIGHTSMITH, "convert", source, "-o", output],
        "torch.load + save_file": [sys.executable, "-c", PEER, source, output],
    }
    runs: dict[str, list[tuple[float, int]]] = {tool: [] for tool in commands}
    for repeat in range(repeats):
        for tool, command in commands.items():
            runs[tool].append(run_measured(command))
            if check and repeat == 0:
                run_measured([*WEIGHTSMITH, "compare", source, output, "--atol", "0"])
            output.unlink()
    return {tool: (min(s for s, _ in own), max(peak for _, peak in own)) for tool, own in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--counts", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scratch", type=Path)
    parser.add_argument("--check", action="store_true", help="also compare each output with the source")
    options = parser.parse_args()

    cases = [(f"{options.gigabytes:g} GB, 95% in one tensor", MAKE_LARGE, options.gigabytes)]
    cases += [(f"{count:,} tensors", MAKE_MANY, count) for count in options.counts]
    rows = []
    for case, maker, size in cases:
        with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
            source = Path(scratch) / "model.pt"
            run_measured([sys.executable, "-c", maker, source, str(size)])
            for tool, (seconds, peak) in measure(source, options.repeats, check=options.check).items():
                rows.append([case, tool, f"{seconds:.2f}", f"{peak / 1e6:,.0f}"])
    print_table(["file", "tool", "seconds", "peak MB"], rows)


if __name__ == "__main__":
    main()
