"""An outline of a model: its graphs, functions and nodes, with as much as tells how constants are used."""

from dataclasses import dataclass, field
from itertools import islice
from typing import TypeAlias

from weightsmith.core.errors import InputError
from weightsmith.core.limits import MAX_DIMENSIONS, MAX_NESTING, MAX_TENSORS, check_limit
from weightsmith.formats.onnx.constants import Constant, ConstantReader
from weightsmith.formats.onnx.schema import (
    AttributeField,
    FunctionField,
    GraphField,
    ModelField,
    NodeField,
    TrainingField,
)
from weightsmith.formats.onnx.wire import Field, Wire

Signature: TypeAlias = tuple[str, str, str]  # domain, operator and overload

_LITERALS = (AttributeField.FLOAT, AttributeField.INT, AttributeField.FLOATS, AttributeField.INTS)
_FIRST_IR_WITH_OPSETS = 3


@dataclass(slots=True)
class Attribute:
    integers: list[int] = field(default_factory=list)  # the first few
    constants: list[Constant] = field(default_factory=list)
    graphs: list["Graph"] = field(default_factory=list)
    reference: str = ""  # in a function, the caller's attribute that gives the value


@dataclass(slots=True)
class Node:
    signature: Signature
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Attribute]
    name: str


@dataclass(eq=False)
class Graph:
    """A graph or the body of a function. It sees the values of the graphs that enclose it."""

    outer: "Graph | None"
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    initializers: list[Constant] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    defaults: dict[str, Attribute] = field(default_factory=dict)  # of a function's attributes


class Outline:
    """A model's graphs, the main one first, and its constants in file order, each with its graph."""

    def __init__(self, wire: Wire, reader: ConstantReader) -> None:
        self.graphs: list[Graph] = []
        self.functions: dict[Signature, Graph] = {}
        self.constants: dict[Constant, Graph] = {}
        self.metadata: dict[str, str] = {}
        self._wire, self._reader = wire, reader
        self._node_count = 0

        found: dict[int, list[Field]] = {number: [] for number in ModelField}
        for item in wire.fields(None):
            found.get(item.number, []).append(item)
        self._check_whole(found)
        main = self._graph(found[ModelField.GRAPH][0], None, 1)
        for item in found[ModelField.TRAINING_INFO]:
            for part in wire.fields(item):
                if part.number in (TrainingField.INITIALIZATION, TrainingField.ALGORITHM):
                    self._graph(part, main, 2)
        for item in found[ModelField.FUNCTION]:
            self._function(item)
        self.metadata.update(map(wire.pair, found[ModelField.METADATA]))

    def _check_whole(self, found: dict[int, list[Field]]) -> None:
        """Raise if the file was cut between two fields, where it still parses but lacks the last ones."""
        needs_opsets = any(item.value >= _FIRST_IR_WITH_OPSETS for item in found[ModelField.IR_VERSION])
        if not found[ModelField.GRAPH] or (needs_opsets and not found[ModelField.OPSET_IMPORT]):
            missing = "operator sets" if found[ModelField.GRAPH] else "graph"
            raise InputError(
                f"{self._wire.blob.label} is truncated: it ends without its {missing}. "
                "Copy or download it again."
            )
        if len(found[ModelField.GRAPH]) > 1:
            raise self._wire.damaged("it has two main graphs")

    def _graph(self, message: Field, outer: Graph | None, depth: int) -> Graph:
        check_limit(depth, MAX_NESTING, "nesting of graphs", self._wire.blob.label)
        self.graphs.append(graph := Graph(outer))
        for item in self._wire.fields(message):
            match item.number:
                case GraphField.NODE:
                    graph.nodes.append(self._node(item, graph, depth))
                case GraphField.INITIALIZER | GraphField.SPARSE_INITIALIZER:
                    is_dense = item.number == GraphField.INITIALIZER
                    read = self._reader.dense if is_dense else self._reader.sparse
                    graph.initializers.append(constant := read(item))
                    self.constants[constant] = graph
                case GraphField.INPUT:
                    graph.inputs.append(self._name_in(item))
                case GraphField.OUTPUT:
                    graph.outputs.append(self._name_in(item))
        return graph

    def _function(self, message: Field) -> None:
        self.graphs.append(body := Graph(None))
        texts: dict[int, str] = {}
        for item in self._wire.fields(message):
            match item.number:
                case FunctionField.NODE:
                    body.nodes.append(self._node(item, body, 1))
                case FunctionField.INPUT:
                    body.inputs.append(self._wire.text(item))
                case FunctionField.OUTPUT:
                    body.outputs.append(self._wire.text(item))
                case FunctionField.DEFAULT_ATTRIBUTE:
                    key = self._name_in(item)
                    body.defaults[key] = self._attribute(item, body, 1, is_value=False)
                    self._adopt(body.defaults[key], body, key)
                case FunctionField.DOMAIN | FunctionField.NAME | FunctionField.OVERLOAD:
                    texts[item.number] = self._wire.text(item)
        parts = FunctionField.DOMAIN, FunctionField.NAME, FunctionField.OVERLOAD
        self.functions[_signature(*(texts.get(part, "") for part in parts))] = body

    def _node(self, message: Field, graph: Graph, depth: int) -> Node:
        self._node_count += 1
        check_limit(self._node_count, MAX_TENSORS, "node count", self._wire.blob.label)
        inputs, outputs, attributes = [], [], []
        texts: dict[int, str] = {}
        for item in self._wire.fields(message):
            match item.number:
                case NodeField.INPUT:
                    inputs.append(self._wire.text(item))
                case NodeField.OUTPUT:
                    outputs.append(self._wire.text(item))
                case NodeField.ATTRIBUTE:
                    attributes.append(item)
                case NodeField.DOMAIN | NodeField.OP_TYPE | NodeField.OVERLOAD | NodeField.NAME:
                    texts[item.number] = self._wire.text(item)
        parts = NodeField.DOMAIN, NodeField.OP_TYPE, NodeField.OVERLOAD
        signature = _signature(*(texts.get(part, "") for part in parts))
        node = Node(signature, inputs, outputs, {}, texts.get(NodeField.NAME, ""))
        is_constant = node.signature[:2] == ("", "Constant")
        output = outputs[0] if outputs else ""
        for item in attributes:
            key = self._name_in(item)
            node.attributes[key] = self._attribute(item, graph, depth, is_value=is_constant)
            if node.signature[:2] != ("", "ConstantOfShape"):  # whose tensor is only a number to fill with
                self._adopt(node.attributes[key], graph, output if is_constant else f"{output}.{key}")
        return node

    def _attribute(self, message: Field, graph: Graph, depth: int, *, is_value: bool) -> Attribute:
        """Read an attribute. With `is_value`, plain numbers count as a constant."""
        attribute = Attribute()
        literals = []
        for item in self._wire.fields(message):
            match item.number:
                case number if is_value and number in _LITERALS:
                    literals.append(item)
                case AttributeField.INT | AttributeField.INTS if len(attribute.integers) <= MAX_DIMENSIONS:
                    attribute.integers += islice(self._wire.integers(item), MAX_DIMENSIONS)
                case AttributeField.FLOATS | AttributeField.INTS:
                    break  # nothing of use follows, and a tree ensemble has millions of these
                case AttributeField.TENSOR | AttributeField.TENSORS:
                    attribute.constants.append(self._reader.dense(item))
                case AttributeField.SPARSE_TENSOR | AttributeField.SPARSE_TENSORS:
                    attribute.constants.append(self._reader.sparse(item))
                case AttributeField.GRAPH | AttributeField.GRAPHS:
                    attribute.graphs.append(self._graph(item, graph, depth + 1))
                case AttributeField.REFERENCE:
                    attribute.reference = self._wire.text(item)
        # Some writers set every scalar field, so a list or a tensor outranks those.
        lists = [item for item in literals if item.number in (AttributeField.FLOATS, AttributeField.INTS)]
        if literals and not attribute.constants and not attribute.reference:
            is_float = self._name_in(message) == "value_float"
            scalars = [item for item in literals if (item.number == AttributeField.FLOAT) == is_float]
            attribute.constants.append(self._reader.literal(lists or scalars[-1:] or literals[-1:]))
        return attribute

    def _adopt(self, attribute: Attribute, graph: Graph, name: str) -> None:
        for constant in attribute.constants:
            constant.name = name
            self.constants[constant] = graph

    def _name_in(self, message: Field) -> str:
        """Return the name of an attribute or of a value's description, which both have as field 1."""
        return next((self._wire.text(item) for item in self._wire.fields(message) if item.number == 1), "")


def _signature(domain: str, operator: str, overload: str) -> Signature:
    return "" if domain == "ai.onnx" else domain, operator, overload
