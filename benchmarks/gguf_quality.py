"""Our GGUF files beside llama-quantize's, at the same sizes, scored by llama-perplexity.

    micromamba create -p llama -c conda-forge llama.cpp && export PATH="$PWD/llama/bin:$PATH"
    python benchmarks/gguf_quality.py MODEL calibration.txt prose=test.txt code=argparse.py \
        --types 'IQ4_NL*' IQ4_XS Q4_K_M --work scratch --plot docs/loss-against-size.png

llama-quantize gets an importance matrix from the calibration text. Ours gets no data, unless a row says so.
conda-forge's build has no vector kernels, so for --speed put one built for the processor first in PATH.
Its llama-perplexity skips the rounding of activations, on both sides alike.
A type with * is used throughout, by both. Results in --work are used again: empty it after any change.
"""

import argparse
import json
import math
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from measuring import parser_for_texts, print_table, run_measured

WINDOW, SCORED_WINDOWS, CALIBRATION_WINDOWS = 512, 8, 16
PEER, OURS, WITH_TEXT = "llama-quantize", "Weightsmith", "Weightsmith, with the text"
COMMAND = Path(sys.executable).with_name("weightsmith")


class Point(NamedTuple):
    method: str
    type: str
    size: int
    kl: dict[str, float]
    path: Path


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.costs = args, {}
        convert = COMMAND, "convert", args.model, "--dtype", "float32", "-o"
        self.floats = args.model if args.model.endswith(".gguf") else self.made("floats.gguf", *convert)

    def kept(self, name: str, measure: Callable[[], Any]) -> Any:
        if not (path := self.args.work / f"{name}.json").exists():
            path.write_text(json.dumps(measure()))
        return json.loads(path.read_text())

    def made(self, name: str, *command: Any, after: tuple[Any, ...] = ()) -> Path:
        """A file that the command writes. Its path goes last, but for `after`."""
        path = self.args.work / name
        self.costs[name] = self.kept(name, lambda: run_measured([*command, path, *after], quiet=True))
        return path

    def output_of(self, *command: Any) -> str:
        arguments = [*map(str, command), "-t", str(self.args.threads)]
        return subprocess.run(arguments, capture_output=True, check=True, text=True, errors="replace").stdout

    def theirs(self, marked: str) -> Path:
        args, type = self.args, marked.rstrip("*")
        amount = "-c", WINDOW, "--chunks", CALIBRATION_WINDOWS, "-t", args.threads, "--no-ppl"
        matrix = self.made(
            "imatrix.gguf", "llama-imatrix", "-m", self.floats, "-f", args.calibration, *amount, "-o"
        )
        pure = ("--pure", "--token-embedding-type", type) if marked != type else ()
        command = "llama-quantize", "--imatrix", matrix, *pure, self.floats
        return self.made(f"peer-{type}.gguf", *command, after=(type, args.threads))

    def ours(self, marked: str, peer: Path, with_text: bool) -> Path:
        args, type, tag = self.args, marked.rstrip("*"), "blend" if with_text else "own"
        data = ("--text", args.calibration) if with_text else ()
        statistics = self.made(
            f"{tag}.stats", COMMAND, "calibrate", args.model, *data, "--threads", args.threads, "-o"
        )
        tensors = gguf.GGUFReader(peer).tensors
        bits = 8 * sum(each.n_bytes for each in tensors) / sum(each.n_elements for each in tensors)
        size = ("--precision", type) if marked != type else ("--bits", math.floor(1e4 * bits) / 1e4)
        options = "--calibration", statistics, "--threads", args.threads
        path = self.made(f"{tag}-{type}.gguf", COMMAND, "quantize", args.model, *size, *options, "-o")
        assert path.stat().st_size <= peer.stat().st_size
        return path

    def divergence(self, path: Path, kind: str, text: str) -> float:
        amount = "-c", WINDOW, "-b", WINDOW, "--chunks", SCORED_WINDOWS, "-f", text
        amount += ("--lora", self.args.lora) if self.args.lora else ()
        threads = "-t", self.args.threads
        base = self.made(
            f"{kind}.logits", "llama-perplexity", "-m", self.floats, *amount, *threads, "--kl-divergence-base"
        )
        command = "llama-perplexity", "-m", path, *amount, "--kl-divergence-base", base, "--kl-divergence"
        return self.kept(
            f"{path.stem}-{kind}",
            lambda: float(re.findall(r"Mean +KLD: +([\d.]+)", self.output_of(*command))[0]),
        )

    def speeds(self, paths: list[Path]) -> dict[Path, float]:
        """The best of many short runs, in turns and never kept, so that noise falls on both sides."""
        models = [each for _ in range(5) for path in paths for each in ("-m", path)]
        output = self.output_of("llama-bench", *models, "-p", 0, "-n", 16, "-r", 8, "-o", "json")
        runs = [(Path(run["model_filename"]), max(run["samples_ts"])) for run in json.loads(output)]
        return {path: max(speed for own, speed in runs if own == path) for path in paths}

    def points(self) -> Iterator[Point]:
        for marked in self.args.types:
            files = {PEER: (peer := self.theirs(marked))}
            files |= {} if self.args.peer_only else {OURS: self.ours(marked, peer, with_text=False)}
            files |= (
                {WITH_TEXT: self.ours(marked, peer, with_text=True)} if marked in self.args.with_text else {}
            )
            for method, path in files.items():
                kl = {kind: self.divergence(path, kind, text) for kind, text in self.args.texts}
                print(method, marked, kl, file=sys.stderr, flush=True)
                yield Point(method, marked, path.stat().st_size, kl, path)


def size_at(kl: float, kind: str, peers: Iterable[Point]) -> float:
    """The size at which the peer would lose so much, with log KL taken as linear between its files."""
    curve = sorted((math.log(each.kl[kind]), each.size) for each in peers)
    return float(np.interp(math.log(kl), *zip(*curve, strict=True), left=math.nan, right=math.nan))


def plot(points: list[Point], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4), dpi=110, layout="constrained")
    kinds = list(points[0].kl)
    for axes, kind in zip(figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0], kinds, strict=True):
        for method, style, label in (
            (PEER, "s-C1", f"{PEER}, with an importance matrix"),
            (OURS, "o-C0", f"{OURS}, with no data"),
        ):
            own = [point for point in points if point.method == method]
            axes.plot([each.size / 1e6 for each in own], [each.kl[kind] for each in own], style, label=label)
        for each in (point for point in points if point.method == PEER):
            place = each.size / 1e6, each.kl[kind]
            axes.annotate(each.type.rstrip("*"), place, xytext=(5, 4), textcoords="offset points", fontsize=8)
        axes.set(title=f"{title} on {kind}", yscale="log", xlabel="File size, MB")
        axes.set_yticks([0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5], minor=False)
        axes.yaxis.set(major_formatter="{x:g}", minor_formatter="")
        axes.autoscale()
        axes.margins(x=0.2, y=0.1)
        axes.grid(alpha=0.25)
    figure.axes[0].set_ylabel("KL divergence from the original, in nats")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(path)


def main() -> None:
    parser = parser_for_texts(__doc__, "a folder, hf://owner/repo, or a local GGUF file of floats")
    parser.add_argument("--types", nargs="+", default=["IQ4_NL*", "IQ4_XS", "Q4_K_M"])
    parser.add_argument("--with-text", nargs="+", default=[], metavar="TYPE", help="also give ours the text")
    parser.add_argument("--lora", type=Path, help="a GGUF adapter that llama.cpp applies to every file")
    parser.add_argument("--peer-only", action="store_true")
    parser.add_argument("--speed", action="store_true", help="time each file's generation with llama-bench")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--plot", type=Path, help="a picture to write; needs matplotlib")
    parser.add_argument("--title", help="the model's name in the picture")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    points = list((bench := Bench(args)).points())
    peers = {point.type: point for point in points if point.method == PEER}
    speeds = bench.speeds([point.path for point in points]) if args.speed else {}
    rows = [
        [
            *(point.type, point.method, f"{point.size / 1e6:.1f}"),
            *(f"{kl:.4f} ({peers[point.type].kl[kind] / kl:.2f}x less)" for kind, kl in point.kl.items()),
            ", ".join(f"{size_at(kl, kind, peers.values()) / 1e6:.0f}" for kind, kl in point.kl.items()),
            f"{speeds[point.path]:.0f}" if speeds else "-",
        ]
        for point in points
    ]
    losses = (f"KL on {kind}" for kind, _ in args.texts)
    print_table(["type", "method", "MB", *losses, "the peer's MB at that KL", "tokens/s"], rows)
    costs = [[name, f"{seconds:.0f}", f"{peak / 1e9:.2f}"] for name, (seconds, peak) in bench.costs.items()]
    print_table(["file", "seconds", "peak GB"], costs)
    if args.plot:
        plot(points, args.title or args.model, args.plot)


if __name__ == "__main__":
    main()
