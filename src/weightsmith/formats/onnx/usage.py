"""Each constant's role, found by following the operators' inputs back to where their values come from."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from weightsmith.core.dtypes import is_float
from weightsmith.core.roles import role_of
from weightsmith.core.tensor import Role, Tensor, Usage
from weightsmith.formats.onnx.constants import Constant
from weightsmith.formats.onnx.graphs import Attribute, Graph, Node, Outline
from weightsmith.formats.onnx.operators import Use, uses_of

# A constant, a named value of a graph, or a function's attribute, whose name is in a tuple to keep it apart.
_Value: TypeAlias = Constant | tuple[Graph, str] | tuple[Graph, tuple[str]]
# From an axis of a value to that of its origin.
_AxisMap: TypeAlias = Callable[[int], int | None]

_COPIES = ("Identity", "Cast", "CastLike")
_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
_PRECEDENCE = (Role.QUANTIZED, Role.WEIGHT, Role.EMBEDDING, Role.NORMALIZATION, Role.BIAS)


def find_uses(outline: Outline) -> dict[Constant, set[Use]]:
    """Return each constant's uses, directly or through nodes, subgraphs and calls that only hand it on."""
    flow = _Flow(outline)
    found: dict[_Value, set[Use]] = defaultdict(set)
    pending = flow.uses
    while pending:
        value, use = pending.pop()
        if use not in found[value]:
            found[value].add(use)
            for origin, axis_map in flow.origins.get(value, ()):
                pending.append((origin, use if use.axis is None else replace(use, axis=axis_map(use.axis))))
    return {constant: found[constant] for constant in outline.constants}


def find_readers(outline: Outline) -> dict[str, set[Constant]]:
    """Return the constants that each node reads, directly or handed on, by the node's name in reports."""
    flow = _Flow(outline)
    found: dict[str, set[Constant]] = defaultdict(set)
    for graph in outline.graphs:
        for node in graph.nodes:
            pending, seen = [flow.resolve(graph, name) for name in node.inputs], set[_Value]()
            while pending:
                if (value := pending.pop()) not in seen:
                    seen.add(value)
                    pending += (origin for origin, _ in flow.origins.get(value, ()))
            name = node.name or next(iter(node.outputs), "")
            found[name] |= {each for each in seen if isinstance(each, Constant)}
    return found


def usage_of(name: str, tensor: Tensor, uses: Iterable[Use]) -> Usage:
    """Combine a tensor's uses into one usage. If they sum over different axes, it has no input axis."""
    uses = [use for use in uses if _fits(use, name, tensor)]
    role = min((use.role for use in uses), key=_PRECEDENCE.index, default=Role.CONSTANT)
    if role not in (Role.WEIGHT, Role.EMBEDDING):
        return Usage(role)
    operators = frozenset(use.operator for use in uses if use.operator)
    if not is_float(tensor.dtype):
        return Usage(Role.QUANTIZED)  # integers that are cast on their way to the operator
    axes = {None if use.axis is None else use.axis % tensor.ndim for use in uses if use.role is Role.WEIGHT}
    return Usage(role, axes.pop() if len(axes) == 1 else None, operators)


def _fits(use: Use, name: str, tensor: Tensor) -> bool:
    if use.role is Role.EMBEDDING:
        # Gather also reads rotary tables, masks and position biases, which only their names give away.
        is_table = is_float(tensor.dtype) and tensor.ndim == 2
        return is_table and role_of(name, tensor) in (Role.WEIGHT, Role.EMBEDDING)
    if use.role is Role.BIAS:
        return is_float(tensor.dtype) and tensor.ndim > 0 and tensor.size == max(tensor.shape)
    return use.role is not Role.WEIGHT or tensor.ndim > 0


class _Flow:
    """The direct uses of values, and the origins of values that are other values handed on."""

    def __init__(self, outline: Outline) -> None:
        self.uses: list[tuple[_Value, Use]] = []
        self.origins: dict[_Value, list[tuple[_Value, _AxisMap]]] = defaultdict(list)
        self._names = {graph: _names_defined(graph) for graph in outline.graphs}
        for graph in outline.graphs:
            for constant in graph.initializers:
                self._link((graph, constant.name), constant)
            for key, attribute in graph.defaults.items():
                self._link_attribute((graph, (key,)), attribute, graph)
            for node in graph.nodes:
                self._add(node, graph, outline.functions.get(node.signature))

    def _add(self, node: Node, graph: Graph, function: Graph | None) -> None:
        inputs = [self.resolve(graph, name) for name in node.inputs]
        outputs: list[_Value] = [(graph, name) for name in node.outputs]
        domain, operator, _ = node.signature
        self.uses += ((inputs[index], use) for index, use in uses_of(node) if index < len(inputs))
        if function is not None:
            self._link_body(function, inputs, outputs)
            for key, attribute in node.attributes.items():
                self._link_attribute((function, (key,)), attribute, graph)
        elif domain or not outputs:
            return
        elif operator == "Constant":
            for attribute in node.attributes.values():
                self._link_attribute(outputs[0], attribute, graph)
        elif operator in ("If", "Loop"):
            for attribute in node.attributes.values():
                for body in attribute.graphs:
                    self._link_body(body, inputs, outputs if operator == "If" else [])
        elif inputs and operator in _COPIES:
            self._link(outputs[0], inputs[0])
        elif inputs and operator in _RESHAPES:
            self._link(outputs[0], inputs[0], lambda axis: None)
        elif inputs and operator == "Transpose":
            self._link(outputs[0], inputs[0], partial(_before_transpose, node.attributes.get("perm")))

    def _link(self, value: _Value, origin: _Value, axis_map: _AxisMap = lambda axis: axis) -> None:
        self.origins[value].append((origin, axis_map))

    def _link_body(self, body: Graph, inputs: list[_Value], outputs: list[_Value]) -> None:
        for name, argument in zip(body.inputs, inputs, strict=False):
            self._link((body, name), argument)
        for name, result in zip(body.outputs, outputs, strict=False):
            self._link(result, self.resolve(body, name))

    def _link_attribute(self, value: _Value, attribute: Attribute, graph: Graph) -> None:
        for constant in attribute.constants:
            self._link(value, constant)
        if attribute.reference:
            while graph.outer is not None:
                graph = graph.outer
            self._link(value, (graph, (attribute.reference,)))

    def resolve(self, graph: Graph, name: str) -> _Value:
        while graph.outer is not None and name not in self._names[graph]:
            graph = graph.outer
        return graph, name


def _names_defined(graph: Graph) -> set[str]:
    outputs = (name for node in graph.nodes for name in node.outputs)
    return {*graph.inputs, *(constant.name for constant in graph.initializers), *outputs}


def _before_transpose(permutation: Attribute | None, axis: int) -> int | None:
    if permutation is None:
        return -1 - axis  # the default reverses the axes
    order = permutation.integers
    is_valid = sorted(order) == list(range(len(order))) and -len(order) <= axis < len(order)
    return order[axis] if is_valid else None
