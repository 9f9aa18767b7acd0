"""A function of tensors, traced into an ONNX graph.

This uses torch's TorchScript exporter. The newer one starts at opset 18 and cannot convert ordinary
transformers down to 17, which TensorRT 8 and mmdeploy need.
"""

import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveInitializersFromInputsPass

from weightsmith.core.errors import InputError, WeightsmithError
from weightsmith.torch.errors import cause_of
from weightsmith.torch.export.adjustments import replaced, traceable
from weightsmith.torch.export.parametrizations import FOLDED
from weightsmith.torch.export.recipe import Axes, Tensors
from weightsmith.torch.export.reference_runs import copies

OPSETS = range(14, 21)  # 14 has attention's Trilu, and the exporter stops at 20


class _Positional(torch.nn.Module):
    """Adapts `call` to the exporter, which wants a module that takes and returns tensors in order."""

    def __init__(self, root: torch.nn.Module, call: Callable[[Tensors], Tensors], names: list[str]) -> None:
        super().__init__()
        self.root = root
        self._call = call
        self._names = names

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with traceable(self.root):
            return tuple(self._call(dict(zip(self._names, tensors, strict=True))).values())


def trace(
    label: str,
    model: torch.nn.Module,
    call: Callable[[Tensors], Tensors],
    *,
    inputs: Tensors,
    axes: Mapping[str, Axes],
    outputs: list[str],
    opset: int,
    scratch: Path,
) -> ir.Model:
    """Return the graph of `call`, whose weights are those of `model` under the names that they have there."""
    dynamic = {
        name: {index: axis for index, axis in enumerate(each) if isinstance(axis, str)}
        for name, each in axes.items()
    }
    # Past 2 GB the exporter needs a folder, where it writes one file for each tensor.
    with TemporaryDirectory(dir=scratch) as folder:
        path = Path(folder, "traced.onnx")
        with _locating_errors(label, model, opset), _silencing_exporter():
            torch.onnx.export(
                _Positional(model, call, list(inputs)).eval(),
                tuple(copies(inputs).values()),
                str(path),
                dynamo=False,
                opset_version=opset,
                input_names=list(inputs),
                output_names=outputs,
                dynamic_axes=dynamic,
                autograd_inlining=True,
                # Folding loses the weights' names and stores a tied weight twice.
                do_constant_folding=False,
                # Otherwise weights that merely happen to be equal are merged.
                keep_initializers_as_inputs=True,
            )
        traced = ir.external_data.load_to_model(ir.load(path))
    RemoveInitializersFromInputsPass()(traced)
    _restore_names(traced.graph)
    _fold_transposes(traced.graph)
    return traced


def _restore_names(graph: ir.Graph) -> None:
    taken = {value.name for value in (*graph.inputs, *graph.outputs)}
    for name, weight in list(graph.initializers.items()):
        own = name.removeprefix("root.").replace(FOLDED, "")
        if own not in taken and own not in graph.initializers:
            weight.name = own
    named = {node.name for node in graph}
    for node in graph:
        if node.name and (own := node.name.removeprefix("/root")) not in named:
            node.name = own


def _fold_transposes(graph: ir.Graph) -> None:
    """Store a Linear's weight as its MatMul reads it, unless something else reads it as it is."""
    for weight in graph.initializers.values():
        readers = weight.consumers()
        orders = {
            tuple(node.attributes.get_ints("perm", ())) if node.op_type == "Transpose" else None
            for node in readers
        }
        if orders != {(1, 0)} or weight.const_value is None:
            continue
        if any(value.is_graph_output() for value in (weight, *(node.outputs[0] for node in readers))):
            continue
        weight.const_value = ir.tensor(np.ascontiguousarray(weight.const_value.numpy().T), name=weight.name)
        weight.shape = ir.Shape(weight.const_value.shape.numpy())
        for node in readers:
            ir.convenience.replace_all_uses_with(node.outputs[0], weight)
            if node.graph is not None:
                node.graph.remove(node, safe=True)


@contextmanager
def _silencing_exporter() -> Iterator[None]:
    """Hide the tracer's warnings, which the check makes redundant, and the exporter's log.

    The exporter turns its log on even if it is not `verbose`, and a failure would print the whole graph.
    """
    torch._C._jit_set_onnx_log_enabled(False)
    with (
        warnings.catch_warnings(action="ignore"),
        replaced(torch._C, "_jit_set_onnx_log_enabled", lambda enabled: None),
    ):
        yield


@contextmanager
def _locating_errors(label: str, model: torch.nn.Module, opset: int) -> Iterator[None]:
    """Say which operator and module an export failed at. Torch's message leaves out the module."""
    try:
        yield
    except (WeightsmithError, MemoryError):
        raise
    except Exception as error:
        frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
        nodes = [frame["node"] for frame in frames if isinstance(frame.get("node"), torch.Node)]
        names = {id(module): name for name, module in model.named_modules()}
        if not nodes:
            running = [names[id(frame["self"])] for frame in frames if id(frame.get("self")) in names]
            where = f" in {_describe(model, running[-1])}" if running else ""
            raise InputError(f"{label} cannot be traced{where}: {cause_of(error)}.") from error
        where = _describe(model, _module_of(nodes[-1].scopeName(), model))
        raise InputError(
            f"{label} cannot be exported: the operator {nodes[-1].kind()} in {where} has no ONNX form at "
            f"opset {opset}. Try another opset, or write it with other operators. Torch says: "
            f"{cause_of(error)}."
        ) from error


def _module_of(scope: str, model: torch.nn.Module) -> str:
    """Return the dotted name that a scope such as `Net::root/Block::layers.0/Linear::fc` stands for."""
    steps = [step.rpartition("::")[2] for step in scope.split("/")][1:]
    names = [f"root.{name}".rstrip(".") for name, _ in model.named_modules()]
    fitting = [
        name
        for name in names
        if steps and f".{name}".endswith(f".{steps[-1]}") and all(f".{s}." in f".{name}." for s in steps)
    ]
    return min(fitting, key=len, default="").removeprefix("root").removeprefix(".")


def _describe(model: torch.nn.Module, name: str) -> str:
    kind = type(model.get_submodule(name)).__name__
    return f"the module {name!r} ({kind})" if name else f"the top module ({kind})"
