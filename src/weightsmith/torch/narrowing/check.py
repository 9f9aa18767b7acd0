"""Running a narrowed module beside the graph that it was narrowed to."""

import inspect
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn

from weightsmith.core.dtypes import Array, is_float
from weightsmith.core.errors import CheckError, InputError, WeightsmithError
from weightsmith.formats.model import Model
from weightsmith.onnx.graph.files import load_graph
from weightsmith.onnx.graph.index import GraphIndex
from weightsmith.onnx.runtime.sessions import Session
from weightsmith.torch.errors import cause_of
from weightsmith.torch.export.recipe import output_tensors
from weightsmith.torch.live import evaluating, moved_to, named_tensors, swap_tensor

_BATCH, _LENGTHS = 2, (64, 224)  # for free axes
# Of an output's largest value. A GPU convolves float32 in fewer bits.
_TOLERANCE, _ROUGH_TOLERANCE = 1e-3, 5e-2


class GraphCheck:
    """It is made before the module changes, to learn which inputs that takes."""

    def __init__(self, model: nn.Module, graph: Model, given: Any, prefix: str) -> None:
        self._model, self._graph, self._session, self._prefix = model, graph, Session(graph), prefix
        side = getattr(getattr(model, "config", None), "image_size", None)
        lengths = (side, *_LENGTHS) if isinstance(side, int) else _LENGTHS
        if isinstance(given, torch.Tensor | np.ndarray | tuple | list):
            tensors = given if isinstance(given, tuple | list) else [given]
            given = dict(zip((each.name for each in self._session.inputs), tensors, strict=False))
        tried = [self._made_up(each) for each in lengths] if given is None else [_arrays(given)]
        if lacking := [each.name for each in self._session.inputs if each.name not in tried[0]]:
            raise InputError(f"`inputs` lacks {lacking[0]!r}, which {graph.label} takes.")
        for self._feeds in tried:
            try:
                self._expected = self._session.run(self._feeds)
                self._call()
                break
            except MemoryError:
                raise
            except Exception as error:
                cause = cause_of(error)
        else:
            raise InputError(
                f"The module and {graph.label} do not both run on {'made-up' if given is None else 'these'} "
                f"inputs: {cause.rstrip('.')}. Give real ones as `inputs`."
            )
        self.trains = False
        with suppress(Exception):  # some models need targets to train
            self._call(training=True)
            self.trains = True

    def run(self) -> float:
        """Return the largest difference of an output. Raises if the module computes something else."""
        try:
            found = [each for _, each in output_tensors(self._call())]
            if self.trains:
                self._call(training=True)
        except (WeightsmithError, MemoryError):
            raise
        except Exception as error:
            failed = self._innermost(traceback.walk_tb(error.__traceback__))
            raise self._hard_coded(f"fails at the new widths: {cause_of(error)}", failed) from error
        errors = {name: _nearest(each, found) for name, each in self._expected.items()}
        for name, gap in errors.items():
            if not self._is_close(gap, self._expected[name]):
                raise self._hard_coded(f"makes the output {name!r} differ from the graph's", self._model)
        return max(errors.values())

    def _made_up(self, length: int) -> dict[str, Array]:
        rng, feeds = np.random.default_rng(0), {}
        for each in self._session.inputs:
            axes = enumerate(each.shape or ())
            shape = [size if isinstance(size, int) else length if axis else _BATCH for axis, size in axes]
            feeds[each.name] = (rng.normal(size=shape) if is_float(each.dtype) else np.ones(shape)).astype(
                each.dtype
            )
        return feeds

    def _call(self, training: bool = False) -> Any:
        model, dtype = self._model, _dtype_of(self._model)
        tensors = {each.name: torch.tensor(self._feeds[each.name]) for each in self._session.inputs}
        tensors = moved_to(
            model, {k: v.to(dtype) if v.is_floating_point() else v for k, v in tensors.items()}
        )
        is_named = tensors.keys() <= inspect.signature(model.forward).parameters.keys()
        with evaluating(model), torch.no_grad(), torch.random.fork_rng(), _keeping_buffers(model):
            model.train(training)
            return model(**tensors) if is_named else model(*tensors.values())

    def _is_close(self, error: float, expected: Array) -> bool:
        is_exact = all(x.is_cpu and x.element_size() >= 4 for x in self._model.parameters())
        largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        return error <= (_TOLERANCE if is_exact else _ROUGH_TOLERANCE) * largest + 1e-6

    def _suspects(self) -> list[nn.Module]:
        """Return the modules that made the first input of a layer that is not that of its node."""
        graph, modules = load_graph(self._graph), dict(self._model.named_modules())
        index = GraphIndex(graph.graph)
        reads = {index.origin(node.input[1]): node.input[0] for node in graph.graph.node if node.input[1:]}
        keys = {each: f"{self._prefix}{name}.weight" for name, each in modules.items()}
        layers = {each: reads[key] for each, key in keys.items() if key in reads}
        expected = {**self._feeds, **self._session.variant(graph, layers.values()).run(self._feeds)}
        finished: list[nn.Module] = []  # since the last layer whose input was right
        found: list[nn.Module] = []

        def compare(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
            own = expected[layers[layer]]
            # A layer may join or part the leading axes of its input before the node.
            rows = [each.reshape(-1, each.shape[-1]) for each in inputs[:1]]
            if rows and not found and not self._is_close(_nearest(own.reshape(-1, own.shape[-1]), rows), own):
                found.extend([*finished[-1:], self._innermost(reversed(list(traceback.walk_stack(None))))])
            finished.clear()

        with ExitStack() as hooks, suppress(Exception):
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(compare))
            for module in filter(_has_own_code, modules.values()):
                hooks.enter_context(module.register_forward_hook(lambda each, *_: finished.append(each)))
            self._call()
        return found

    def _innermost(self, frames: Iterable[tuple[FrameType, int]]) -> nn.Module:
        own = {id(each): each for each in self._model.modules() if _has_own_code(each)}
        callers = [own.get(id(frame.f_locals.get("self"))) for frame, _ in frames]
        return next((each for each in reversed(callers) if each is not None), self._model)

    def _hard_coded(self, fault: str, otherwise: nn.Module) -> CheckError:
        names = {each: f"the module {name!r}" for name, each in self._model.named_modules() if name}
        blamed = (
            f"{names.get(x, 'the top module')} ({type(x).__name__})" for x in self._suspects() or [otherwise]
        )
        return CheckError(
            f"The forward of {' or of '.join(blamed)} {fault.rstrip('.')}. If it holds a width as a number, "
            "take that from a tensor's shape, or prune with --exclude for those layers. Otherwise check that "
            f"{self._graph.label} was exported from this module. The module is left as it was."
        )


def _has_own_code(module: nn.Module) -> bool:
    return not type(module).forward.__module__.startswith("torch.")


@contextmanager
def _keeping_buffers(model: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                swap_tensor(module._buffers, name, buffer.clone(), undo)
        yield


def _dtype_of(model: nn.Module) -> torch.dtype:
    return next(each.dtype for each in named_tensors(model).values() if each.is_floating_point())


def _arrays(given: Mapping[str, Any]) -> dict[str, Array]:
    return {name: torch.as_tensor(each).detach().cpu().numpy() for name, each in given.items()}


def _nearest(expected: Array, tensors: Any) -> float:
    """Return the largest difference from the nearest tensor of that shape. Names do not last an export."""
    alike = (each.double().cpu().numpy() for each in tensors if each.shape == expected.shape)
    gaps = (np.abs(each - expected)[each != expected].max(initial=0) for each in alike)
    return min((float(each) for each in gaps if not np.isnan(each)), default=np.inf)
