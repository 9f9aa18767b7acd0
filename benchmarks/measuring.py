"""What benchmarks share: arguments, the time and memory of a process, and a table to print."""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

# A child inherits its parent's peak memory, so a small process starts the command and reports on it.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def run_measured(argv: Sequence[str | os.PathLike[str]], quiet: bool = False) -> tuple[float, int]:
    """Run a command, which must succeed. Returns its wall time in seconds and its peak resident bytes."""
    command = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, argv)]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE if quiet else None)
    if done.returncode:
        raise SystemExit(f"{argv[0]} failed. {(done.stderr or b'').decode(errors='replace')[-2000:]}")
    seconds, peak = done.stdout.split()
    return float(seconds), int(peak) * _RSS_UNIT


def parser_for_texts(description: str, model: str) -> argparse.ArgumentParser:
    """The arguments of a benchmark that calibrates a language model on one text and scores it on others."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help=model)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("texts", nargs="+", type=lambda pair: pair.split("=", 1), metavar="KIND=FILE")
    parser.add_argument("--work", type=Path, required=True)
    return parser


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, padded so that it also reads well as text."""
    cells = [[str(cell) for cell in row] for row in (columns, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)), "|")
    print(flush=True)
