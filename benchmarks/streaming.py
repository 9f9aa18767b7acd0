"""The time and peak memory of the command on a large file, beside zstd, and how long it takes to start.

The file is bfloat16, and half of it is one tensor. It needs about three times its size in free disk.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from measuring import print_table, run_measured

import weightsmith as ws
from weightsmith.core.tensor import ComputedTensor

COMMAND = Path(sys.executable).with_name("weightsmith")
ROW, TENSORS = 4096, 40
ZSTD = (
    "import sys, zstandard; zstandard.Zstd{}().copy_stream(open(sys.argv[1], 'rb'), open(sys.argv[2], 'wb'))"
)


def write_model(path, size):
    pool = (0.02 * np.random.default_rng(0).standard_normal(1 << 25, np.float32)).astype(ml_dtypes.bfloat16)

    def tensor(rows, shift):
        return ComputedTensor(
            pool.dtype,
            (rows, ROW),
            lambda start, stop: pool[(start + shift) % (pool.size // 2) :][: stop - start],
        )

    rows = int(size) // (4 * ROW)
    layers = {f"layers.{i}.weight": tensor(rows // TENSORS, 7919 * (i + 1)) for i in range(TENSORS)}
    ws.save(ws.Checkpoint({"embed.weight": tensor(rows, 0), **layers}), path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=5)
    parser.add_argument("--folder", help="where to work; by default the system's temporary folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        model, packed, out = (Path(folder, name) for name in ("model.safetensors", "packed.wsz", "out"))
        write_model(model, args.gigabytes * 1e9)
        steps = {
            "pack": [COMMAND, "pack", model, "-o", packed],
            "verify --against": [COMMAND, "verify", packed, "--against", model],
            "unpack": [COMMAND, "unpack", packed, "-o", out],
            "pack --bits 4.5": [COMMAND, "pack", model, "-o", packed, "--bits", "4.5", "--force"],
            "unpack, lossy": [COMMAND, "unpack", packed, "-o", out],
            "zstd -3": [sys.executable, "-c", ZSTD.format("Compressor"), model, packed],
            "zstd -d": [sys.executable, "-c", ZSTD.format("Decompressor"), packed, out],
        }
        rows = []
        for name, argv in steps.items():
            seconds, peak = run_measured(argv)
            out.unlink(missing_ok=True)
            rows.append([name, f"{seconds:.1f}", f"{peak / 1e6:.0f}", f"{packed.stat().st_size / 1e9:.2f}"])
    print_table(["step", "seconds", "peak MB", "packed GB"], rows)
    starts = {"weightsmith --help": [COMMAND, "--help"], "python -c pass": [sys.executable, "-c", "pass"]}
    rows = [[name, f"{min(run_measured(argv)[0] for _ in range(5)):.2f}"] for name, argv in starts.items()]
    print_table(["start", "seconds"], rows)


if __name__ == "__main__":
    main()
