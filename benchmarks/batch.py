"""What a batch costs for each small file, and what a second worker gains on large ones.

    python benchmarks/batch.py [--small 2000] [--large 8] [--megabytes 400] [--cluster] [--folder DIR]

The files are random bfloat16 weights, made in a scratch folder under DIR. Times include the command's start.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np
import zstandard
from measuring import print_table, run_measured

import weightsmith as ws

COMMAND = [sys.executable, "-c", "from weightsmith.cli.app import main; main()"]
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def make_store(folder: Path, files: int, tensors: int, shape: tuple[int, int]) -> Path:
    random = np.random.default_rng(0)
    for index in range(files):
        arrays = {
            f"layers.{layer}.weight": (0.02 * random.standard_normal(shape, np.float32)).astype(
                ml_dtypes.bfloat16
            )
            for layer in range(tensors)
        }
        ws.save(arrays, folder / f"{index // 100}/{index}.safetensors")
    return folder


def pack(store: Path, out: Path, *flags: str) -> float:
    return run_measured([*COMMAND, "pack", store, "--out-dir", out, "--threads", "1", "--quiet", *flags])[0]


def best_time(store: Path, out: Path, *flags: str) -> float:
    """Of two runs. Each output is removed, so that the next run does not wait for memory or for the disk."""
    times = []
    for _ in range(2):
        times.append(pack(store, out, *flags))
        shutil.rmtree(out)
    return min(times)


def zstd_loop(store: Path, out: Path) -> float:
    """The least that a script could do: no receipts, no atomic or synced outputs, no start-up."""
    start = time.perf_counter()
    out.mkdir()
    for path in store.rglob("*.safetensors"):
        (out / f"{path.name}.zst").write_bytes(zstandard.compress(path.read_bytes()))
    return time.perf_counter() - start


def identities(folder: Path) -> set[tuple[Path, int, int]]:
    return {(path, path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.rglob("*.wsz")}


@contextmanager
def dask_cluster(folder: Path, workers: int) -> Iterator[str]:
    from distributed import Client

    def start(role: str, *arguments: str) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *arguments, *LOOPBACK]
        return subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL)

    file = folder / f"scheduler-{workers}.json"
    processes = [start("scheduler", "--port", "0", "--scheduler-file", str(file))]
    try:
        with Client(scheduler_file=str(file), timeout=60) as client:
            address = json.loads(file.read_text())["address"]
            processes += [start("worker", address, "--nthreads", "1", "--no-nanny") for _ in range(workers)]
            client.wait_for_workers(workers, timeout=60)
        yield address
    finally:
        for process in processes:
            process.kill()
            process.wait()


def small_files(scratch: Path, count: int) -> None:
    store, out = make_store(scratch / "small", count, 4, (32, 32)), scratch / "small-packed"
    runs = [("zstd in a loop", zstd_loop(store, scratch / "small-zstd"), count)]
    for name in ("pack --out-dir", "the same again"):
        before = identities(out)
        seconds = pack(store, out)
        runs.append((name, seconds, len(identities(out) - before)))
    rows = [(name, f"{seconds:.2f}", f"{1e3 * seconds / count:.2f}", new) for name, seconds, new in runs]
    print_table([f"{count:,} files of 8 kB", "seconds", "ms for each", "files written"], rows)


def large_files(scratch: Path, count: int, megabytes: int, with_cluster: bool) -> None:
    store = make_store(scratch / "large", count, max(1, megabytes // 8), (2000, 2000))
    times = {"--jobs": [best_time(store, scratch / "out", "--jobs", str(n)) for n in (1, 2)]}
    for workers in (1, 2) if with_cluster else ():
        with dask_cluster(scratch, workers) as address:
            seconds = best_time(store, scratch / "out", "--cluster", address)
        times.setdefault("--cluster", []).append(seconds)
    rows = [(name, f"{one:.2f}", f"{two:.2f}", f"{one / two:.2f}x") for name, (one, two) in times.items()]
    print_table([f"{count} files of {megabytes} MB", "one worker, s", "two workers, s", "gain"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--small", type=int, default=2000, help="how many small files")
    parser.add_argument("--large", type=int, default=8, help="how many large files")
    parser.add_argument("--megabytes", type=int, default=400, help="the size of each large file")
    parser.add_argument("--cluster", action="store_true", help="also time Dask workers on loopback")
    parser.add_argument("--folder", type=Path, help="where to make the files")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        scratch = Path(folder).resolve()
        if arguments.small:
            small_files(scratch, arguments.small)
        if arguments.large:
            large_files(scratch, arguments.large, arguments.megabytes, arguments.cluster)


if __name__ == "__main__":
    main()
