"""Packing and unpacking from S3 to S3, beside a plain copy through s3fs, on a server of its own on loopback.

    python benchmarks/remote.py [--gigabytes 5] [--memory-only]

It needs `weed` (SeaweedFS) on PATH, and four times the model's size in the temporary folder.
"""

import argparse
import json
import math
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import s3fs
from measuring import print_table, run_measured

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.storage.servers import s3_server

SHAPE = (4096, 4096)
TENSOR_BYTES = 2 * SHAPE[0] * SHAPE[1]
MODEL, ARCHIVE = "s3://models/model.safetensors", "s3://models/model.wsz"
WEIGHTSMITH = [sys.executable, "-c", "from weightsmith.cli.app import main; main()"]
COPY = """
import shutil, sys, fsspec
with fsspec.open(sys.argv[1]) as source, fsspec.open(sys.argv[2], "wb") as copy:
    shutil.copyfileobj(source, copy, 4 << 20)
"""


def upload_model(store: s3fs.S3FileSystem, tensors: int) -> None:
    """Random bf16 matrices, all different, so that none is stored as a repeat."""
    entries = {
        f"layers.{n}.weight": {
            "dtype": "BF16",
            "shape": SHAPE,
            "data_offsets": [n * TENSOR_BYTES, (n + 1) * TENSOR_BYTES],
        }
        for n in range(tensors)
    }
    header = json.dumps(entries).encode()
    values = 0.02 * np.random.default_rng(0).standard_normal(TENSOR_BYTES // 2, np.float32)
    bf16 = (values.view(np.uint32) >> 16).astype("<u2")
    with store.open(MODEL, "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for n in range(tensors):
            file.write(np.roll(bf16, n).tobytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gigabytes", type=float, default=5)
    parser.add_argument("--memory-only", action="store_true", help="only pack, and leave out the time")
    arguments = parser.parse_args()
    jobs = {
        "weightsmith pack": [*WEIGHTSMITH, "pack", MODEL, "-o", ARCHIVE],
        "weightsmith unpack": [*WEIGHTSMITH, "unpack", ARCHIVE, "-o", "s3://models/back.safetensors"],
        "s3fs copy": [sys.executable, "-c", COPY, MODEL, "s3://models/copy.safetensors"],
    }
    with s3_server(shutil.which("weed") or sys.exit("weed is not on PATH.")) as environment:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            del os.environ[name]
        os.environ.update(environment)
        store = s3fs.S3FileSystem(use_listings_cache=False)
        store.mkdir("models")
        upload_model(store, math.ceil(arguments.gigabytes * 1e9 / TENSOR_BYTES))
        rows = []
        for name, command in list(jobs.items())[: 1 if arguments.memory_only else None]:
            seconds, peak = run_measured(command)
            time = "-" if arguments.memory_only else f"{seconds:.1f}"
            rows.append([name, f"{store.size(command[-1]) / 1e9:.2f}", time, f"{peak / 1e6:.0f}"])
        print(f"The model has {store.size(MODEL) / 1e9:.2f} GB.\n")
        print_table(["job", "GB written", "seconds", "peak MB"], rows)


if __name__ == "__main__":
    main()
