"""Whole commands on whole files, beside the coder alone, cp, zstd and lmz.

    python benchmarks/commands.py speed /dev/shm/model.safetensors [--repeats 15]
    python benchmarks/commands.py size model-Q4_0.gguf model-fp8.safetensors ...

Outputs go beside the file, so put it in memory for speeds. The runs take turns, and each time is the median
of its repeats, less that of the same command on a tiny file. `zstd` and `lmz` must be on the PATH.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np
from measuring import print_table, run_measured

import weightsmith as ws

# {0} is the file, {1} its archive, {2} a new file, and {3} the number of threads.
DISCARDED = {
    "verify": "weightsmith verify {1}.wsz --threads {3}",
    "pack -o -": "weightsmith pack {0} -o - --threads {3}",
    "unpack -o -": "weightsmith unpack {1}.wsz -o - --threads {3}",
}
PACKERS = {
    "wsz": "weightsmith pack {0} -o {2} --threads {3}",
    "lmz": "lmz compress -q -j {3} {0} {2}",
    "zst": "zstd -q -3 -T{3} {0} -o {2}",
}
TO_FILES = {
    "cp": "cp {0} {2}",
    "pack": PACKERS["wsz"],
    "lmz compress": PACKERS["lmz"],
    "zstd -3": PACKERS["zst"],
    "unpack": "weightsmith unpack {1}.wsz -o {2} --threads {3}",
    "lmz decompress": "lmz decompress -q -j {3} {1}.lmz {2}",
    "zstd -d": "zstd -q -d {1}.zst -o {2}",
}
_TO_FILES_EVERY = 5  # repeats, since those are slow


def run(command: str, file: Path, archive: Path, new: Path, threads: int) -> float:
    return run_measured([word.format(file, archive, new, threads) for word in command.split()], quiet=True)[0]


def packed(file: Path, folder: Path) -> Path:
    """Returns the name of its archives, less their suffixes."""
    stem = folder / file.name
    for suffix, command in PACKERS.items():
        run(command, file, stem, Path(f"{stem}.{suffix}"), 2)
    return stem


def coder_seconds(file: Path) -> tuple[float, float]:
    """To encode and to decode, by tensor, on one thread, from memory to memory."""
    arrays = ws.load(file).values()
    coded = [ws.encode(array) for array in arrays]
    seconds = []
    for function, items in ((ws.encode, arrays), (ws.decode, coded)):
        start = time.perf_counter()
        for item in items:
            function(item, threads=1)
        seconds.append(time.perf_counter() - start)
    return seconds[0], seconds[1]


def report_speeds(file: Path, folder: Path, repeats: int) -> None:
    tiny, new = folder / "tiny.safetensors", folder / "new.out"
    ws.save({"w": np.linspace(0, 1, 1000, dtype=np.float32)}, tiny)
    archives, times, coder = {each: packed(each, folder) for each in (file, tiny)}, defaultdict(list), []
    for repeat in range(repeats):
        coder.append(coder_seconds(file))
        for name, command in (DISCARDED if repeat % _TO_FILES_EVERY else DISCARDED | TO_FILES).items():
            for threads in (1, 2):
                for each, archive in archives.items():
                    times[name, threads, each].append(run(command, each, archive, new, threads))
                    new.unlink(missing_ok=True)
    size = file.stat().st_size / 1e9
    encode, decode = size / np.median(coder, axis=0)
    print(
        f"{file.name}, {size:.2f} GB. The coder encodes at {encode:.2f} GB/s, and decodes at {decode:.2f}.\n"
    )
    rows = []
    for name in DISCARDED | TO_FILES:
        one, two = (size / (median(times[name, n, file]) - median(times[name, n, tiny])) for n in (1, 2))
        share = f"{one / (encode if name.startswith('pack') else decode):.0%}" if name in DISCARDED else ""
        rows.append([name, f"{one:.2f}", f"{two:.2f}", f"{two / one:.2f}x", share])
    print_table(["GB/s", "one thread", "two", "gain", "of the coder"], rows)


def report_sizes(files: list[Path], folder: Path) -> None:
    rows = []
    for file in files:
        stem = packed(file, folder)
        assert ws.verify(f"{stem}.wsz", against=file).passed
        shares = (Path(f"{stem}.{suffix}").stat().st_size / file.stat().st_size for suffix in PACKERS)
        rows.append([file.name, *(f"{100 * share:.2f}" for share in shares)])
    print_table(["% of the file", "Weightsmith", "lmz", "zstd -3"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["size", "speed"])
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.files[0].parent) as folder:
        if options.measure == "size":
            report_sizes(options.files, Path(folder))
        else:
            report_speeds(options.files[0], Path(folder), options.repeats)


if __name__ == "__main__":
    main()
