"""Where a trace turns a tensor into a Python value, and so keeps only the example's branch or number.

Torch's own warning would name our stand-ins, through which every call passes.
"""

import ast
import inspect
import linecache
import traceback
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from weightsmith.torch.export.recipe import Tensors

_CONVERSIONS = (
    *("__bool__", "__float__", "__int__", "__index__", "__array__", "__contains__"),
    *("item", "numpy", "tolist", "is_nonzero", "equal", "allclose"),
)
_DISPATCHERS = (__name__, "torch.overrides", "torch._tensor", "weightsmith.torch.export.adjustments")
# These test shapes, which the check settles, or take short cuts that give the same result.
_LIBRARIES = ("torch", "transformers", "weightsmith")


class FrozenValues(TorchFunctionMode):
    """Collects the lines at which the inputs' `values`, or else only their `sizes`, leave the trace."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, None] = {}
        self.sizes: dict[str, None] = {}
        self._inputs: set[int] = set()

    def watching(self, call: Callable[[Tensors], Tensors]) -> Callable[[Tensors], Tensors]:
        def watched(tensors: Tensors) -> Tensors:
            self._inputs = {value.unique() for value in _traced(tensors.values())}
            with self:
                return call(tensors)

        return watched

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") in _CONVERSIONS and torch._C._get_tracing_state():
            frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
            caller = next(frame for frame in frames if frame.f_globals.get("__name__") not in _DISPATCHERS)
            if caller.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
                self._record(caller, _traced(args))
        return func(*args, **(kwargs or {}))

    def _record(self, caller: FrameType, values: list[torch.Value]) -> None:
        file = caller.f_code.co_filename
        if any(caller.f_lineno in lines for lines in _assertions("".join(linecache.getlines(file)))):
            return
        place = f"{Path(file).name}:{caller.f_lineno}"
        if self._inputs & _ancestors(values, through_sizes=False):
            self.values[place] = None
        elif place not in self.sizes and self._inputs & _ancestors(values, through_sizes=True):
            self.sizes[place] = None


def _traced(arguments: Iterable[object]) -> list[torch.Value]:
    return [torch._C._get_value_trace(each) for each in arguments if isinstance(each, torch.Tensor)]  # type: ignore[attr-defined]


def _ancestors(values: list[torch.Value], *, through_sizes: bool) -> set[int]:
    """Return the numbers of these values in the trace, and of all that they are computed from."""
    seen, pending = set(), list(values)
    while pending:
        value = pending.pop()
        if value.unique() not in seen:
            seen.add(value.unique())
            if through_sizes or value.node().kind() not in ("aten::size", "aten::numel"):
                pending += value.node().inputs()
    return seen


@lru_cache(maxsize=8)
def _assertions(source: str) -> list[range]:
    """Return the lines of conditions that only guard a raise, and so are the same for all valid inputs."""
    return [
        range(node.test.lineno, (node.test.end_lineno or 0) + 1)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise))
    ]
