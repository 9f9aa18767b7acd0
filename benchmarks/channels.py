"""Size and onnxruntime speed of a model with channels removed, beside the same share of weights zeroed.

python benchmarks/channels.py resnet/model.onnx resnet/calibration.npz
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from measuring import print_table

import weightsmith
from weightsmith.core.units import format_bytes, format_share


def median_seconds(paths: list[Path], feeds: dict[str, np.ndarray], threads: int, runs: int) -> list[float]:
    """The models take turns, so that a change in the machine's load falls on all alike."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    sessions = [onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]) for path in paths]
    times: list[list[float]] = [[] for _ in sessions]
    for _ in range(runs + 1):
        for session, taken in zip(sessions, times, strict=True):
            start = time.perf_counter()
            session.run(None, feeds)
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[1:]) for taken in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path, help="an ONNX model in one file")
    parser.add_argument("inputs", type=Path, help="an npz keyed by input name")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.1, 0.3, 0.5])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--runs", type=int, default=40)
    args = parser.parse_args()
    feeds = {name: array[: args.batch] for name, array in np.load(args.inputs).items()}

    with tempfile.TemporaryDirectory() as folder:
        models = {"original": args.model}
        for share in args.shares:
            for channels, done in ((False, "weights zeroed"), (True, "channels removed")):
                path = models[f"{share:.0%} of {done}"] = Path(folder, f"{len(models)}.onnx")
                weightsmith.prune(
                    args.model, path, sparsity=share, channels=channels, no_calibration=channels
                )
        sizes = [path.stat().st_size for path in models.values()]
        seconds = median_seconds(list(models.values()), feeds, args.threads, args.runs)

    print(f"onnxruntime {onnxruntime.__version__}, batch {args.batch}, threads {args.threads}\n")
    print_table(
        ["model", "size", "of original", "time", "speed"],
        [
            [
                name,
                format_bytes(size),
                format_share(size, sizes[0]),
                f"{1e3 * s:.1f} ms",
                f"{seconds[0] / s:.2f}x",
            ]
            for name, size, s in zip(models, sizes, seconds, strict=True)
        ],
    )


if __name__ == "__main__":
    main()
