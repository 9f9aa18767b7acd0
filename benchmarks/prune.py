"""Pruning an ONNX model with external data, beside a script that loads it whole and uses numpy.partition.

    python benchmarks/prune.py [--gigabytes 2.3] [--scratch FOLDER]

It needs twice the model's size on disk, and the peer needs about four times its size in memory.
"""

import argparse
import hashlib
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from measuring import print_table, run_measured
from onnx import helper

WIDTH = 4096
PEER = """
import sys, numpy as np, onnx
model = onnx.load(sys.argv[1])
magnitudes = np.concatenate([np.abs(np.frombuffer(t.raw_data, "<f4")) for t in model.graph.initializer])
index = int(magnitudes.size * 0.3)
magnitudes.partition(index)
for tensor in model.graph.initializer:
    values = np.frombuffer(tensor.raw_data, "<f4")
    tensor.raw_data = np.where(np.abs(values) < magnitudes[index], 0, values).tobytes()
onnx.save(model, sys.argv[2], save_as_external_data=True, location="out.onnx.data")
"""
WEIGHTSMITH = [sys.executable, "-c", "from weightsmith.cli.app import main; main()"]


def make_model(path: Path, layers: int) -> None:
    """A chain of square MatMuls with random weights."""
    rng = np.random.default_rng(0)
    tensors = []
    with open(path.with_suffix(".data"), "wb") as data:
        for n in range(layers):
            tensor = onnx.TensorProto(name=f"w{n}", dims=[WIDTH, WIDTH], data_type=onnx.TensorProto.FLOAT)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            offset, length = data.tell(), data.write(rng.standard_normal(WIDTH * WIDTH, np.float32))
            for key, value in {"location": Path(data.name).name, "offset": offset, "length": length}.items():
                tensor.external_data.add(key=key, value=str(value))
            tensors.append(tensor)
    nodes = [helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in range(layers)]
    first, last = (
        helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, [1, WIDTH]) for n in (0, layers)
    )
    graph = helper.make_graph(nodes, "chain", [first], [last], tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=2.3)
    parser.add_argument("--scratch", type=Path)
    options = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        source, output, data = (Path(scratch, name) for name in ("model.onnx", "out.onnx", "out.onnx.data"))
        make_model(source, max(1, round(options.gigabytes * 1e9 / (4 * WIDTH * WIDTH))))
        commands = {
            "weightsmith prune": [*WEIGHTSMITH, "prune", source, "-o", output, "--sparsity", "0.3"],
            "onnx.load + numpy": [sys.executable, "-c", PEER, source, output],
        }
        for tool, command in commands.items():
            seconds, peak = run_measured(command)
            with open(data, "rb") as stream:
                digest = hashlib.file_digest(stream, "sha256").hexdigest()[:12]
            rows.append(
                [tool, f"{data.stat().st_size / 1e9:.2f}", f"{seconds:.2f}", f"{peak / 1e6:,.0f}", digest]
            )
            output.unlink()
            data.unlink()
    print_table(["tool", "GB", "seconds", "peak MB", "SHA-256 of the weights"], rows)


if __name__ == "__main__":
    main()
