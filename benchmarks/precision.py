"""Size, output error and speed of `quantize --precision`, beside onnxruntime's quantiser.

    python benchmarks/precision.py MODEL.onnx int8 CALIBRATION.npz TEST.npz --work FOLDER

`symmetric` is symmetric int8 for an NPU, and `channels` removes a fifth of the channels instead.
Each model is made once and kept in the work folder: delete it to make it again. Errors are worked out here,
from the first output, with float16 truly rounded after each node. Speed is for one sample on one thread.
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
from scoring import divergence

import weightsmith
from weightsmith.onnx.runtime.faithful import with_true_float16

Feeds = dict[str, np.ndarray]

_ROUNDS = 9
_MASK_THRESHOLD = 0.3  # as in PP-OCR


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


def symmetric(model: Path, calibration: Path, output: Path) -> None:
    """Scales by channel need opset 13, and its quantiser wants a graph that the runtime has folded."""
    graph = onnx.load(model)
    if graph.opset_import[0].version < 13:
        graph = onnx.version_converter.convert_version(graph, 13)
    onnx.save(graph, output)
    plain = onnxruntime.SessionOptions()
    plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    plain.optimized_model_filepath = str(output)
    onnxruntime.InferenceSession(output.read_bytes(), plain)
    options = {"ActivationSymmetric": True, "WeightSymmetric": True, "QuantizeBias": False}
    quantization.quantize_static(output, output, Reader(calibration), per_channel=True, extra_options=options)


def halved(model: Path, output: Path) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    converted = OnnxModel(convert_float_to_float16(onnx.load(model), keep_io_types=True))
    converted.topological_sort()
    onnx.save(converted.model, output)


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
    if precision == "channels":
        yield (
            "weightsmith",
            partial(weightsmith.prune, model, channels=True, sparsity=0.2, inputs=calibration),
        )
        return
    options = (
        {"precision": "int8", "symmetric": True, "npu": True}
        if precision == "symmetric"
        else {"precision": precision}
    )
    yield "weightsmith", partial(weightsmith.quantize, model, inputs=calibration, **options)
    if precision in ("float16", "symmetric"):
        yield (
            "onnxruntime",
            partial(halved, model) if precision == "float16" else partial(symmetric, model, calibration),
        )
        return
    if precision == "int4":
        yield "onnxruntime nearest 32", partial(round_to_nearest, model, block_size=32)
        return
    yield "onnxruntime static", partial(static, model, calibration)
    if any(node.op_type == "MatMul" for node in onnx.load(model, load_external_data=False).graph.node):
        yield "onnxruntime static products", partial(static, model, calibration, operators=["MatMul", "Gemm"])
        yield "onnxruntime dynamic", partial(dynamic, model)


def start(path: Path | bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options)


def output_error(
    session: onnxruntime.InferenceSession, tests: list[Feeds], expected: list[np.ndarray]
) -> list[str]:
    """Return the relative error, for logits the KL and top-1 agreement, and for a map its IoU."""
    figures = []
    for feeds, wanted in zip(tests, expected, strict=True):
        got = session.run(None, feeds)[0]
        kl, same = divergence(wanted, got)
        masks = wanted > _MASK_THRESHOLD, got > _MASK_THRESHOLD
        overlap = np.logical_and(*masks).sum(), np.logical_or(*masks).sum()
        figures.append([np.square(got - wanted).sum(), np.square(wanted).sum(), kl, same, *overlap])
    error, norm, kl, same, both, either = np.mean(figures, axis=0)
    is_logits = "logit" in session.get_outputs()[0].name
    return [
        f"{np.sqrt(error / norm):.4f}",
        *([f"{kl:.4f}", f"{same:.1%}"] if is_logits else ["-", "-"]),
        f"{both / either:.3f}" if wanted.ndim == 4 else "-",
    ]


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
    parser.add_argument("precision", choices=["float16", "int8", "symmetric", "int4", "channels"])
    parser.add_argument("calibration", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument(
        "--work", type=Path, required=True, help="where this model's quantised files are kept"
    )
    parser.add_argument("--no-timing", action="store_true")
    parser.add_argument("--no-error", action="store_true")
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
    if not arguments.no_error:
        columns += ["relative error", "KL", "same top 1", "mask IoU"]
        expected = [sessions[0].run(None, feeds)[0] for feeds in tests]
        rows[0] += ["-"] * 4
        for row, path, session in list(zip(rows, paths.values(), sessions, strict=True))[1:]:
            if arguments.precision == "float16":
                session = start(with_true_float16(onnx.load(path)).SerializeToString())
            row += output_error(session, tests, expected)
    if not arguments.no_timing:
        columns += ["ms", "speed"]
        times = best_times(sessions, tests[0])
        for row, seconds in zip(rows, times, strict=True):
            row += [f"{1e3 * seconds:.1f}", f"{times[0] / seconds:.2f}x"]
    print_table(columns, rows)


if __name__ == "__main__":
    main()
