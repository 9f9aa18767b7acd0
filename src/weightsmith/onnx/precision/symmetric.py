"""Which values pass from node to node as int8, for an NPU or TensorRT.

Such a device runs a node in integers if all that it reads comes from a DequantizeLinear, and all that it
makes goes to a QuantizeLinear. Any other node costs two conversions, or a trip to the CPU. TensorRT also
fuses a residual Add and an activation into the layer before them, but only if nothing between is quantised.
"""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass

import onnx

from weightsmith.onnx.graph.draft import Draft
from weightsmith.onnx.graph.index import GraphIndex
from weightsmith.onnx.graph.layers import Layer
from weightsmith.onnx.graph.nodes import attribute, input_at, name_of, names_read, operator_of
from weightsmith.onnx.graph.shapes import element_types, input_shapes
from weightsmith.onnx.precision.activations import Carried, Site
from weightsmith.onnx.precision.placement import activated
from weightsmith.onnx.precision.report import Float32Node
from weightsmith.onnx.precision.request import Request

_OF_ALL_INPUTS = frozenset(("Add", "Concat", "MatMul", "Mul", "PRelu"))
_OF_THE_FIRST = frozenset(
    "AveragePool Clip Div Gelu GlobalAveragePool HardSigmoid HardSwish LeakyRelu ReduceMean Relu Sigmoid "  # noqa: SIM905
    "Softmax Tanh".split()
)
_POINTWISE = (_OF_ALL_INPUTS | _OF_THE_FIRST | {"Erf"}) - {
    *("AveragePool", "Concat", "GlobalAveragePool", "MatMul", "ReduceMean", "Softmax")
}
# These only pick and arrange values, or stay between them, so their results keep the grid.
_KEEP_THE_GRID = frozenset(
    "DepthToSpace Expand Flatten Gather GlobalMaxPool Identity MaxPool Pad Reshape Resize Slice SpaceToDepth "  # noqa: SIM905
    "Split Squeeze Tile Transpose Unsqueeze".split()
)


@dataclass(frozen=True)
class _Step:
    """A node that can run in integers, with those that a device fuses into it."""

    nodes: tuple[str, ...]  # by their first outputs
    operands: tuple[str, ...]
    results: tuple[str, ...]
    layer: Layer | None = None
    factor: float | None = None  # if its integers are those that it reads: what that does to their scale


def with_own_operands(model: onnx.ModelProto) -> onnx.ModelProto:
    """Route inputs and constants to weightless nodes through an Identity, so each operand has a maker."""
    index, draft, copies = GraphIndex(model.graph), Draft(model), dict[str, str]()
    given = {
        each.name for each in model.graph.input if each.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    }
    for node in model.graph.node:
        operands = _operands(node, index) if operator_of(node) in _OF_ALL_INPUTS | _OF_THE_FIRST else ()
        for name in operands:
            tensor = index.tensors.get(name) if node.op_type != "MatMul" else None
            if name not in copies and (
                name in given or (tensor and tensor.data_type == onnx.TensorProto.FLOAT)
            ):
                copies[name] = draft.add("Identity", name)
        draft.keep(node, [copies.get(name, name) if name in operands else name for name in node.input])
    return draft.finish()


class OperatorCoverage:
    """The steps of a graph from `with_own_operands`."""

    def __init__(self, model: onnx.ModelProto, layers: Sequence[Layer], request: Request) -> None:
        self._index, self._exact, self._layers = GraphIndex(model.graph), request.exact_nodes, layers
        self._fuses = not request.npu
        self._floats = {name for name, kind in element_types(model).items() if kind == onnx.TensorProto.FLOAT}
        self._fed = set(input_shapes(model))
        self._convolved = {product.input for layer in layers if layer.is_conv for product in layer.products}
        self._steps = list(self._find_steps())
        self._read = {product.input for layer in layers for product in layer.products}
        self._read.update(name for step in self._steps for name in step.operands)

    def site_of(self, name: str) -> Site:
        return name, int(name in self._convolved)

    def is_made_in_float(self, name: str) -> bool:
        return not any(name in step.results for step in self._steps)

    def carried(self, in_int8: Container[Layer], may_carry: Callable[[str], bool]) -> dict[str, Carried]:
        """Return the values to quantise where they are made, and whose grid each one takes."""
        return self._place(in_int8, may_carry)[0]

    def float32_nodes(self, in_int8: Container[Layer], may_carry: Callable[[str], bool]) -> list[Float32Node]:
        """Return the nodes that compute on floats. A layer's own reason is elsewhere in the report."""
        integer = {name for step in self._place(in_int8, may_carry)[1] for name in step.nodes}
        steps = {name: step for step in self._steps for name in step.nodes}
        varying, found = set(self._fed), []
        for node in self._index.graph.node:
            read, operator = varying.intersection(names_read(node)), operator_of(node)
            varying.update(node.output if read else ())
            computes = operator not in ("Identity", "Shape", "Size") and not self._floats.isdisjoint(read)
            if not computes or node.output[0] in integer:
                continue
            if (step := steps.get(node.output[0])) and step.layer:
                reason = "its layer was kept in higher precision"
            elif step and not step.factor:
                reason = "its values are too sensitive for one int8 range"
            elif operator in _OF_ALL_INPUTS | _OF_THE_FIRST | _KEEP_THE_GRID:
                reason = self._exact.get(name_of(node), "it is part of a run of float operators")
            else:
                reason = "the operator has no int8 kernel"
            found.append(Float32Node(name=name_of(node), operator=operator, reason=reason))
        return found

    def _place(
        self, in_int8: Container[Layer], may_carry: Callable[[str], bool]
    ) -> tuple[dict[str, Carried], list[_Step]]:
        carried: dict[str, Carried] = {}
        taken = []
        for step in self._steps:
            results = [name for name in step.results if name not in self._index.outputs]  # those may be exact
            if step.layer:
                if step.layer not in in_int8:
                    continue
                wanted = [
                    *step.operands,
                    *(name for name in results if name in self._read or not self._fuses),
                ]
                carried = {name: Carried(self.site_of(name)) for name in wanted if may_carry(name)} | carried
            elif step.factor:
                if step.operands[0] not in carried:
                    continue
                site, factor = carried[step.operands[0]]
                carried |= dict.fromkeys(results, Carried(site, factor * step.factor))
            elif all(name in carried or may_carry(name) for name in (*step.operands, *results)):
                carried = {name: Carried(self.site_of(name)) for name in (*step.operands, *results)} | carried
            else:
                continue
            taken.append(step)
        return carried, taken

    def _find_steps(self) -> Iterator[_Step]:
        index = self._index
        products = {each.node.output[0]: (layer, each) for layer in self._layers for each in layer.products}
        weighted = {node.output[0] for layer in self._layers for node in layer.nodes}
        reached, fused = set(self._fed), set[str]()
        for node in index.graph.node:
            name, operator = next(iter(node.output), ""), operator_of(node)
            if name in products:
                layer, product = products[name]
                nodes, skips = self._fused_after(product.output, fused)
                step = _Step((name, *nodes), skips, (nodes[-1],), layer)
            elif (
                name in fused or name in weighted or name not in self._floats or name_of(node) in self._exact
            ):
                reached.update(node.output if name in weighted else ())
                continue
            elif operator in _KEEP_THE_GRID and node.input[0] in reached and not _pads_with_value(node):
                step = _Step(
                    (name,),
                    (node.input[0],),
                    tuple(each for each in node.output if each in self._floats),
                    factor=1.0,
                )
            elif (operands := _operands(node, index)) and not reached.isdisjoint(operands):
                if any(each not in index.makers for each in operands):
                    continue
                result = activated(name, index) if operator == "Add" else name
                step = _Step((name, result), operands, (result,), factor=_scalar_factor(node, index))
            else:
                continue
            fused.update(step.nodes)
            reached.update(step.results)
            yield step

    def _fused_after(self, value: str, taken: Container[str]) -> tuple[list[str], tuple[str, ...]]:
        """Return the values that a layer's kernel computes, from `value` on, and any residual."""
        index = self._index
        if not self._fuses:
            return [value, activated(value, index)], ()
        values, skips = [value], tuple[str, ...]()
        add = index.only_reader(value, "Add")
        if add and add.output[0] not in taken and name_of(add) not in self._exact:
            skips = tuple(each for each in add.input if each != value and not index.stored(each))
            values += add.output if skips else ()
        return [*values, *self._activation(values[-1])], skips

    def _activation(self, value: str) -> list[str]:
        """Return the values of a function of `value` alone, in as many nodes as SiLU or GELU take."""
        index, inside, complete = self._index, [value], 1

        def joins(node: onnx.NodeProto) -> bool:
            is_free = node.output[0] not in inside and name_of(node) not in self._exact
            is_fed = all(not name or name in inside or index.stored(name) for name in node.input)
            return is_free and is_fed and operator_of(node) in _POINTWISE

        while node := next(filter(joins, (each for name in inside for each in index.readers[name])), None):
            readers = {each.output[0] for name in inside for each in index.readers[name]}
            is_sealed = index.outputs.isdisjoint(inside)
            inside.append(node.output[0])
            complete = len(inside) if is_sealed and readers.issubset(inside) else complete
        return inside[1:complete]


def _operands(node: onnx.NodeProto, index: GraphIndex) -> tuple[str, ...]:
    """Return what a weightless node needs in int8, if it can run so. A device folds scalars into scales."""

    def is_scalar(name: str) -> bool:
        return (tensor := index.stored(name)) is not None and math.prod(tensor.dims) == 1

    operator = operator_of(node)
    if operator in _OF_ALL_INPUTS:
        return tuple(name for name in node.input if not is_scalar(name))
    if operator == "ReduceMean":  # over several axes it pools, and over one it is part of a normalisation
        axes = index.array(input_at(node, 1))
        return (node.input[0],) if len(attribute(node, "axes", ()) if axes is None else axes) > 1 else ()
    takes_first = operator in _OF_THE_FIRST and (operator != "Div" or is_scalar(node.input[1]))
    return (node.input[0],) if takes_first else ()


def _scalar_factor(node: onnx.NodeProto, index: GraphIndex) -> float | None:
    """Return the size of what a Mul or a Div multiplies by, if that is one number."""
    scalars = [each for name in node.input if (each := index.array(name)) is not None and each.size == 1]
    size = abs(scalars[0].item()) if len(scalars) == 1 else 0
    if node.op_type not in ("Div", "Mul") or not 1e-6 < size < 1e6:
        return None
    return float(size if node.op_type == "Mul" else 1 / size)


def _pads_with_value(node: onnx.NodeProto) -> bool:
    """Say whether it pads with a value, for which the grid may have no room."""
    return node.op_type == "Pad" and bool(input_at(node, 2))
