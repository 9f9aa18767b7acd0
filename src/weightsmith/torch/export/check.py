"""Running the graph in onnxruntime against what torch gave."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch.overrides import TorchFunctionMode

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import CheckError
from weightsmith.core.parallel import thread_count
from weightsmith.core.progress import announced
from weightsmith.onnx.graph.files import write_graph
from weightsmith.onnx.graph.loader import start_runtime
from weightsmith.onnx.graph.nodes import exposing
from weightsmith.torch.errors import explained
from weightsmith.torch.export.recipe import Recipe, Tensors, format_shape, format_shapes
from weightsmith.torch.export.reference_runs import ReferenceRun, copies
from weightsmith.torch.export.report import Check
from weightsmith.torch.tensors import to_numpy

# Of an output's largest value. Rounding in float32 alone puts logits near 100 about 1e-3 apart.
_ROUNDING = 1e-5
# Ten steps of float16, which torch rounds to after each operator, and onnxruntime may not.
_HALF_ROUNDING = 1e-2
_FROZEN = "The trace may have frozen a size or a branch: fix the shapes, or change that code."
NO_FILE = "No file was written."


def check_graph(
    model: onnx.ModelProto,
    recipe: Recipe,
    runs: list[ReferenceRun],
    *,
    atol: float,
    threads: int | None,
    scratch: Path,
) -> list[Check]:
    """Run the graph on each reference run's inputs. Raise CheckError at the first output that differs."""
    rankings = [node.output[1] for node in model.graph.node if node.op_type == "TopK"]
    with exposing(model, rankings):
        path = write_graph(model, scratch / "checked.onnx")[-1]
    with explained(f"onnxruntime cannot load the export of {recipe.label}", NO_FILE, CheckError):
        session = start_runtime(path, thread_count(threads))
    checks: list[Check] = []
    for run in announced("Checking", runs, len(runs)):
        checks.append(_check(session, recipe, run, atol, _FROZEN if checks else ""))
    return checks


def _check(session: Any, recipe: Recipe, run: ReferenceRun, atol: float, hint: str) -> Check:
    where = f"The export of {recipe.label} does not match torch at {format_shapes(run.inputs)}"
    remedy = f"{hint} {NO_FILE}".strip()
    feed = {port.name: to_numpy(port.name, run.inputs[port.name]) for port in session.get_inputs()}
    names = ", ".join(map(repr, run.outputs))
    with explained(f"{where}: onnxruntime cannot compute {names}", remedy, CheckError):
        results = session.run(None, feed)
    actual = dict(zip(run.outputs, results, strict=False))
    tensors = (*recipe.model.parameters(), *run.inputs.values())
    rounding = _HALF_ROUNDING if any(tensor.dtype == torch.float16 for tensor in tensors) else _ROUNDING
    errors, mismatch = compare_outputs(actual, run.outputs, atol, rounding)
    ties = _RuntimeTieBreaks(results[len(actual) :], atol)
    if mismatch and ties.rankings:
        with ties:
            expected = recipe.call(copies(run.inputs))
        errors, mismatch = compare_outputs(actual, expected, atol, rounding)
    if mismatch:
        raise CheckError(f"{where}: {mismatch}. {remedy}")
    shapes = {name: list(array.shape) for name, array in feed.items()}
    return Check(shapes=shapes, errors=errors, reordered=ties.reordered)


def compare_outputs(
    actual: dict[str, Array], expected: Tensors, atol: float, rounding: float = _ROUNDING
) -> tuple[dict[str, float], str]:
    """Return each output's largest error, and a description of the first mismatch, or an empty string."""
    errors: dict[str, float] = {}
    for name, tensor in expected.items():
        if name not in actual:
            return errors, f"the graph lacks the output {name!r}"
        ours, theirs = np.asarray(actual[name], np.float64), to_numpy(name, tensor).astype(np.float64)
        if ours.shape != theirs.shape:
            return errors, f"{name!r} is {format_shape(ours.shape)}, not {format_shape(theirs.shape)}"
        differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
        gaps = np.abs(ours[differs] - theirs[differs])
        errors[name] = float(gaps.max(initial=0))
        magnitudes = np.abs(theirs)
        # Masks are filled with huge or infinite values, which say nothing about the scale of the rest.
        peak = magnitudes[differs & np.isfinite(theirs)].max(initial=0) if tensor.is_floating_point() else 0
        if not errors[name] <= atol + rounding * peak:
            shape = format_shape(theirs.shape)
            return errors, f"the output {name!r} ({shape}) is off by {errors[name]:.3g}, over {atol:g}"
    return errors, ""


class _RuntimeTieBreaks(TorchFunctionMode):
    """Makes torch's topk break ties as onnxruntime did.

    Rounding may swap two candidates whose scores are all but equal, and what follows then differs by more
    than its order. A ranking is followed only if torch's own scores agree with it at every place.
    """

    def __init__(self, rankings: list[Array], atol: float) -> None:
        super().__init__()
        self.rankings = [torch.from_numpy(ranking) for ranking in rankings]
        self.reordered = 0
        self._atol = atol

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, torch.Tensor.topk):
            return result
        arguments = dict(zip(("input", "k", "dim"), args, strict=False)) | (kwargs or {})
        scores, axis = arguments["input"], arguments.get("dim", -1)
        for ranking in self.rankings:
            if ranking.shape == result.indices.shape and (ranking < scores.shape[axis]).all():
                indices = ranking.to(scores.device)
                values = scores.gather(axis, indices)
                if torch.allclose(values, result.values, rtol=0, atol=self._atol):
                    self.reordered += int((indices != result.indices).sum())
                    return type(result)((values, indices))
        return result
