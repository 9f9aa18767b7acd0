"""onnxruntime, set up the same way everywhere: on the CPU, with its log silent."""

import re
from pathlib import Path

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as bindings

from weightsmith.core.parallel import thread_count

# onnxruntime's errors share no base but Exception.
RUNTIME_ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    ValueError,
    *(each for each in vars(bindings).values() if isinstance(each, type) and issubclass(each, Exception)),
)

_FATAL_ONLY = 4
_BOILERPLATE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"
    r"|/\S+\.(?:cc|h):\d+ [^(]*\(.*?\)(?: const)? "
)


def start_runtime(path: Path, threads: int | None, *, fused: bool = True) -> onnxruntime.InferenceSession:
    """Open a session on a local file. Raises one of `RUNTIME_ERRORS` if it does not load.

    Unless `fused`, each QuantizeLinear and DequantizeLinear runs as the standard defines it, in no kernel.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = thread_count(threads)
    # Idle threads spin by default, which would slow whichever session runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.disable_quant_qdq", str(int(not fused)))
    # With the fallback on, a failure is printed to stdout and tried again.
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=False)


def cause_of(error: Exception) -> str:
    """Return onnxruntime's message as one sentence, without its codes and C++ signatures."""
    return " ".join(_BOILERPLATE.sub("", str(error)).split()).rstrip(".") + "."
