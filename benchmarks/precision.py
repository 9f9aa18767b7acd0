"""Size, drift and speed of `quantize --precision`, beside onnxruntime's quantiser.

    python benchmarks/precision.py MODEL.onnx int8 CALIBRATION.npz TEST.npz --work FOLDER

Each model is made once and kept in the work folder: delete it to make it again. Drift is worked out here,
from the first output, and not by Weightsmith. Speed is for one sample on one thread.
"""

import argparse
import logging
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from measuring import print_table
from onnxruntime import quantization

import weightsmith

Feeds = dict[str, np.ndarray]

_ROUNDS = 9


def samples(path: Path) -> list[Feeds]:
    arrays = dict(np.load(path))
    count = len(next(iter(arrays.values())))
    return [{name: values[index : index + 1] for name, values in arrays.items()} for index in range(count)]


class Reader(quantization.CalibrationDataReader):
    def __init__(self, path: Path) -> None:
        self._samples = iter(samples(path))

    def get_next(self) -> Feeds | None:
        return next(self._samples, None)


def static(model: Path, calibration: Path, output: Path, operators: list[str] | None = None) -> None:
    quantization.quantize_static(
        model,
        output,
        Reader(calibration),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=operators,
    )


def dynamic(model: Path, output: Path) -> None:
    quantization.quantize_dynamic(model, output, per_channel=True, op_types_to_quantize=["MatMul", "Gather"])


def round_to_nearest(model: Path, output: Path, block_size: int) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(
        onnx.load(model), block_size=block_size, is_symmetric=False, accuracy_level=4
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(output))


def makers(model: Path, precision: str, calibration: Path) -> Iterator[tuple[str, Callable[[Path], object]]]:
    yield "weightsmith", partial(weightsmith.quantize, model, precision=precision, inputs=calibration)
    if precision == "int4":
        yield "onnxruntime nearest 32", partial(round_to_nearest, model, block_size=32)
        return
    yield "onnxruntime static", partial(static, model, calibration)
    if any(node.op_type == "MatMul" for node in onnx.load(model, load_external_data=False).graph.node):
        yield "onnxruntime static products", partial(static, model, calibration, operators=["MatMul", "Gemm"])
        yield "onnxruntime dynamic", partial(dynamic, model)


def start(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def drift(session: onnxruntime.InferenceSession, tests: list[Feeds], expected: list[np.ndarray]) -> list[str]:
    """The relative error, and for logits the KL and how often the top class is the same."""
    figures = []
    for feeds, wanted in zip(tests, expected, strict=True):
        got = session.run(None, feeds)[0]
        p, q = log_softmax(wanted), log_softmax(got)
        kl, same = (np.exp(p) * (p - q)).sum(-1).mean(), (p.argmax(-1) == q.argmax(-1)).mean()
        figures.append([np.square(got - wanted).sum(), np.square(wanted).sum(), kl, same])
    error, norm, kl, same = np.mean(figures, axis=0)
    is_logits = "logit" in session.get_outputs()[0].name
    return [f"{np.sqrt(error / norm):.4f}", *([f"{kl:.4f}", f"{same:.1%}"] if is_logits else ["-", "-"])]


def best_times(sessions: list[onnxruntime.InferenceSession], feeds: Feeds) -> np.ndarray:
    """The models take turns, so that a busy moment slows them all."""
    times = np.empty((_ROUNDS, len(sessions)))
    for turn, index in np.ndindex(times.shape):
        begin = time.perf_counter()
        sessions[index].run(None, feeds)
        times[turn, index] = time.perf_counter() - begin
    return times.min(axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("precision", choices=["int8", "int4"])
    parser.add_argument("calibration", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument(
        "--work", type=Path, required=True, help="where this model's quantised forms are kept"
    )
    parser.add_argument("--no-timing", action="store_true")
    parser.add_argument("--no-drift", action="store_true")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    arguments.work.mkdir(parents=True, exist_ok=True)

    paths = {"float": arguments.model}
    for name, make in makers(arguments.model, arguments.precision, arguments.calibration):
        paths[name] = arguments.work / f"{name.replace(' ', '-')}-{arguments.precision}.onnx"
        if not paths[name].exists():
            make(paths[name])
    sessions, tests = [start(path) for path in paths.values()], samples(arguments.test)

    columns = ["model", "MB", "size"]
    sizes = [path.stat().st_size for path in paths.values()]
    rows = [
        [name, f"{size / 1e6:.1f}", f"{size / sizes[0]:.1%}"] for name, size in zip(paths, sizes, strict=True)
    ]
    if not arguments.no_drift:
        columns += ["relative error", "KL", "same top 1"]
        expected = [sessions[0].run(None, feeds)[0] for feeds in tests]
        rows[0] += ["-"] * 3
        for row, session in zip(rows[1:], sessions[1:], strict=True):
            row += drift(session, tests, expected)
    if not arguments.no_timing:
        columns += ["ms", "speed"]
        times = best_times(sessions, tests[0])
        for row, seconds in zip(rows, times, strict=True):
            row += [f"{1e3 * seconds:.1f}", f"{times[0] / seconds:.2f}x"]
    print_table(columns, rows)


if __name__ == "__main__":
    main()
