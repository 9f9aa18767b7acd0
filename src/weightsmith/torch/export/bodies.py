"""The ONNX functions that let a stock runtime run custom operators, traced from their references."""

from pathlib import Path

import onnx
import onnx_ir as ir
import torch

from weightsmith.onnx.graph.nodes import attribute, nested_nodes
from weightsmith.torch.export.operators import CALL_ATTRIBUTE, STAND_IN_DOMAIN, Operator, OperatorCall
from weightsmith.torch.export.recipe import Tensors, output_tensors
from weightsmith.torch.export.tracer import trace

_FUNCTIONS_IR_VERSION = 8
_OVERLOADS_IR_VERSION = 10


def attach_bodies(
    model: onnx.ModelProto, calls: list[OperatorCall], opset: int, scratch: Path
) -> list[Operator]:
    """Give each traced custom node its name, attributes and function. Returns the operator of each node.

    A body has its attributes' values built in, so calls whose bodies differ use overloads of one function.
    """
    bodies: dict[str, onnx.FunctionProto] = {}
    overloads: dict[str, list[onnx.FunctionProto]] = {}
    operators = []
    _drop_import(model, STAND_IN_DOMAIN)
    for node in nested_nodes(model.graph.node):
        if node.domain != STAND_IN_DOMAIN:
            continue
        call = calls[attribute(node, CALL_ATTRIBUTE)]
        operator = call.operator
        key = repr((operator, call.attributes, [(tensor.dtype, tensor.shape) for tensor in call.inputs]))
        if key not in bodies:
            bodies[key] = _trace_body(call, opset, scratch)
        body, known = bodies[key], overloads.setdefault(operator.name, [])
        if body not in known:
            known.append(body)
            model.functions.append(body)
            model.functions[-1].overload = _overload(known.index(body))
            model.ir_version = max(
                model.ir_version, _OVERLOADS_IR_VERSION if len(known) > 1 else _FUNCTIONS_IR_VERSION
            )
        node.domain = body.domain
        if overload := _overload(known.index(body)):
            node.overload = overload
        del node.attribute[:]
        node.attribute.extend(onnx.helper.make_attribute(*item) for item in call.attributes.items())
        if all(imported.domain != body.domain for imported in model.opset_import):
            model.opset_import.add(domain=body.domain, version=operator.version)
        operators.append(operator)
    return operators


def detach_bodies(model: onnx.ModelProto, plugins: set[Operator]) -> None:
    """Leave these operators for the runtime to supply."""
    names = {(operator.domain or STAND_IN_DOMAIN, operator.op_type) for operator in plugins}
    for function in list(model.functions):
        if (function.domain, function.name) in names:
            model.functions.remove(function)
    for node in nested_nodes(model.graph.node):
        if (node.domain, node.op_type) in names:
            node.ClearField("overload")
            node.domain = node.domain.removeprefix(STAND_IN_DOMAIN)
    _drop_import(model, STAND_IN_DOMAIN)


def _overload(index: int) -> str:
    return f"variant_{index}" if index else ""


def _trace_body(call: OperatorCall, opset: int, scratch: Path) -> onnx.FunctionProto:
    operator = call.operator

    def run(tensors: Tensors) -> Tensors:
        return dict(output_tensors(operator.reference(*tensors.values(), **call.attributes)))

    inputs = {f"input_{index}": tensor.detach() for index, tensor in enumerate(call.inputs)}
    traced = trace(
        f"The reference of {operator.name}",
        torch.nn.Module(),
        run,
        inputs=inputs,
        axes={name: tuple(f"{name}_{axis}" for axis in range(t.ndim)) for name, t in inputs.items()},
        outputs=list(run(inputs)),
        opset=opset,
        scratch=scratch,
    )
    proto = ir.to_proto(traced)
    return onnx.helper.make_function(
        operator.domain or STAND_IN_DOMAIN,
        operator.op_type,
        list(inputs),
        [output.name for output in proto.graph.output],
        proto.graph.node,
        proto.opset_import,
        attributes=list(call.attributes),
    )


def _drop_import(model: onnx.ModelProto, domain: str) -> None:
    for imported in list(model.opset_import):
        if imported.domain == domain:
            model.opset_import.remove(imported)
