"""How long the pages for a model of many tensors take to open, beside plotly's own page of every tensor.

    python benchmarks/page.py [--tensors 10000] [--repeats 3]

A page counts as open when its last chart is drawn. The browser's own window has opened before the
clock starts. It needs `chromium` on PATH.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import print_table
from plotly import graph_objects

import weightsmith as ws
from weightsmith.render.html import write_page

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.render.browser import chromium, opened

MARK_DRAWN = "document.body.dataset.drawnAt = performance.now()"
# The frame after the last chart, so that painting counts.
PAINTED_AT = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"


def experts(count: int) -> dict[str, np.ndarray]:
    """Small tensors, named as in a mixture of experts."""
    rng = np.random.default_rng(0)
    return {
        f"model.layers.{n // 192}.mlp.experts.{n // 3 % 64}.{('gate', 'up', 'down')[n % 3]}_proj.weight": (
            rng.standard_normal((32 + 8 * (n % 5), 64), np.float32)
        )
        for n in range(count)
    }


def write_peer(tensors: dict[str, np.ndarray], path: Path) -> None:
    sizes = [array.nbytes for array in tensors.values()]
    tiles = graph_objects.Treemap(labels=list(tensors), parents=[""] * len(tensors), values=sizes)
    graph_objects.Figure(tiles).write_html(path, post_script=MARK_DRAWN)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tensors", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    program = shutil.which("chromium") or sys.exit("chromium is not on PATH.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model, archive = folder / "model.safetensors", folder / "model.wsz"
        ws.save(tensors := experts(arguments.tensors), model)
        reports = {
            "inspect --stats": ws.inspect(model, stats=True),
            "pack --scale": ws.pack(model, archive, scale=16),
            "compare": ws.compare(model, archive),
            "prune": ws.prune(model, sparsity=0.5),
        }
        pages = {name: folder / f"{number}.html" for number, name in enumerate([*reports, "plotly treemap"])}
        for name, report in reports.items():
            write_page(report, pages[name])
        write_peer(tensors, pages["plotly treemap"])
        rows = []
        with chromium(program) as browser:
            for name, path in pages.items():
                seconds = []
                for _ in range(arguments.repeats if name in reports else 1):
                    with opened(browser, path, patience=300, settle=5) as page:
                        seconds.append(page.evaluate(PAINTED_AT) / 1000)
                rows.append([name, f"{path.stat().st_size / 1e6:.1f}", f"{statistics.median(seconds):.2f}"])
    print_table([f"page of {arguments.tensors:,} tensors", "MB", "seconds to open"], rows)


if __name__ == "__main__":
    main()
