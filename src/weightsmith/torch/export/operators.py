"""Custom operators: one node in the graph, whose meaning is a reference written in torch."""

import inspect
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

import torch

from weightsmith.core.context import setting
from weightsmith.core.errors import UsageError

P = ParamSpec("P")
R = TypeVar("R")

CALL_ATTRIBUTE = "weightsmith_call"  # ties a traced node to its call, until the node is given its body
STAND_IN_DOMAIN = "weightsmith.plugin"  # a function cannot be in ONNX's own domain, though a plugin can

_NAME = re.compile(r"(?:([A-Za-z_][\w.]*)::)?([A-Za-z_]\w*)", re.ASCII)
_RESERVED_DOMAINS = ("aten", "prim", "onnx", "ai.onnx", "ai.onnx.ml")


@dataclass(frozen=True)
class Operator:
    domain: str
    op_type: str
    version: int
    has_body: bool
    reference: Callable[..., Any]

    @property
    def name(self) -> str:
        return f"{self.domain}::{self.op_type}" if self.domain else self.op_type


@dataclass(frozen=True)
class OperatorCall:
    operator: Operator
    inputs: tuple[torch.Tensor, ...]
    attributes: dict[str, Any]


_calls: ContextVar[list[OperatorCall] | None] = ContextVar("calls", default=None)


def custom_operator(
    name: str, *, version: int = 1, body: bool = True
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Declare a function as the reference of the operator `domain::op_type`. Outside an export it just runs.

    Its positional parameters are the node's input tensors. Its keyword-only parameters are the attributes:
    ints, floats, strings, or lists of one of those. It returns a tensor or a tuple of them.

    The file holds the reference as an ONNX function, so that any runtime can run the node. Give `body=False`
    for a runtime's plugin: the reference then stands in only for the check, and the domain is optional.
    """
    parts = _NAME.fullmatch(name) if isinstance(name, str) else None
    if parts is None or (body and not parts[1]) or parts[1] in _RESERVED_DOMAINS:
        raise UsageError(f"{name!r} cannot name a custom operator. Write your_domain::op_type.")

    def declare(reference: Callable[P, R]) -> Callable[P, R]:
        operator = Operator(parts[1] or "", parts[2], version, body, reference)

        @wraps(reference)
        def run(*args: P.args, **kwargs: P.kwargs) -> R:
            calls = _calls.get()
            if calls is None:
                return reference(*args, **kwargs)
            calls.append(_bind(operator, args, kwargs))
            return cast(R, _as_one_node(calls[-1], len(calls) - 1))

        return run

    return declare


def recording(calls: list[OperatorCall] | None) -> AbstractContextManager[None]:
    """Trace each custom operator as one node and add its call to `calls`. With None, trace through them."""
    return setting(_calls, calls)


def _bind(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OperatorCall:
    bound = inspect.signature(operator.reference).bind(*args, **kwargs)
    bound.apply_defaults()
    for index, value in enumerate(bound.args):
        if not isinstance(value, torch.Tensor):
            raise UsageError(
                f"Input {index} of {operator.name} is {value!r}, not a tensor. To make it an attribute, "
                "put its parameter after a * in the reference."
            )
    for name, value in bound.kwargs.items():
        kinds = set(map(type, value)) if isinstance(value, list | tuple) else {type(value)}
        if not kinds or not (kinds <= {bool, int, float} or kinds == {str}):
            raise UsageError(
                f"The attribute {name!r} of {operator.name} is a {type(value).__name__}. It must be an int, "
                "a float, a string or a list of one of those. Pass tensors and their sizes as inputs."
            )
    return OperatorCall(operator, bound.args, bound.kwargs)


def _as_one_node(call: OperatorCall, index: int) -> Any:
    results: list[tuple[torch.dtype, int]] = []

    class Node(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *inputs: torch.Tensor) -> Any:
            with recording(None):
                result = call.operator.reference(*inputs, **call.attributes)
            results.extend((t.dtype, t.ndim) for t in (result if isinstance(result, tuple) else [result]))
            return result

        @staticmethod
        def symbolic(graph: Any, *inputs: torch.Value) -> Any:
            name = f"{STAND_IN_DOMAIN}::{call.operator.op_type}"
            made = graph.op(name, *inputs, outputs=len(results), **{f"{CALL_ATTRIBUTE}_i": index})
            # The exporter needs the dtype and rank of what follows, and cannot infer them.
            for value, (dtype, rank) in zip(made if len(results) > 1 else [made], results, strict=True):
                value.setType(torch.TensorType.get().with_dtype(dtype).with_sizes([None] * rank))
            return made

    return Node.apply(*call.inputs)  # type: ignore[no-untyped-call]
