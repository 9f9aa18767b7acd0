"""A graph's layers: each stored weight, with the nodes that multiply by it or look up its rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import onnx

from weightsmith.core.dtypes import Array, is_float
from weightsmith.onnx.graph.files import SMALL_TENSOR
from weightsmith.onnx.graph.index import GraphIndex, array_of
from weightsmith.onnx.graph.nodes import attribute, dtype_of, input_at, name_of, operator_of
from weightsmith.onnx.graph.operands import Operand, operand_of
from weightsmith.quant.statistics import Layout
from weightsmith.shrink.least_squares import Bias

_MULTIPLYING = ("Conv", "ConvTranspose", "Gemm", "MatMul")


@dataclass(frozen=True)
class Product:
    """A convolution, Gemm or MatMul of a value and a weight."""

    node: onnx.NodeProto
    operand: Operand
    types: tuple[int, ...]  # that the weight has on its way here, through any Casts
    width: int  # its outputs
    output: str  # with the bias added, which for a MatMul is the work of an Add after it
    bias_name: str = ""
    bias_tensor: onnx.TensorProto | None = None  # if it is stored: one value for each output, or one for all

    @property
    def input(self) -> str:
        return self.operand.value

    @property
    def output_axis(self) -> int:
        """The axis of the node's result that runs over the weight's outputs."""
        return 1 if self.operand.window else -1 if self.input == self.node.input[0] else -2

    @cached_property
    def bias(self) -> Array | None:
        """The value that is added to each output."""
        if self.bias_tensor is None:
            return None
        stored = array_of(self.bias_name, self.bias_tensor).reshape(-1)
        return np.broadcast_to(stored * np.float32(attribute(self.node, "beta", 1.0)), self.width)


@dataclass(eq=False)
class Layer:
    """One weight. A repeated block reads it several times, and a head may share it with an embedding."""

    weight: str
    tensor: onnx.TensorProto
    layout: Layout
    products: list[Product] = field(default_factory=list)
    lookups: list[onnx.NodeProto] = field(default_factory=list)  # Gather nodes that take its rows
    others: list[onnx.NodeProto] = field(default_factory=list)  # that read it in some other way, at any depth

    @property
    def nodes(self) -> list[onnx.NodeProto]:
        return [product.node for product in self.products] + self.lookups + self.others

    @property
    def name(self) -> str:
        return self.weight if self.others else name_of(self.nodes[0])  # an LSTM has two

    @property
    def size(self) -> int:
        return math.prod(self.layout.shape)

    @property
    def is_conv(self) -> bool:
        return bool(self.products) and self.products[0].operand.window is not None

    @property
    def is_transposed_conv(self) -> bool:
        return self.is_conv and self.layout.transposed

    @property
    def output_axis(self) -> int:
        """The axis of the stored weight that runs over the outputs."""
        return int(self.layout.transposed or self.layout.stacked)

    @property
    def is_shared(self) -> bool:
        return len(self.nodes) > 1

    @property
    def kernel_size(self) -> int:
        """The number of columns that each input channel has in the matrices."""
        return 1 if self.layout.transposed else math.prod(self.layout.shape[2:])

    def matrices(self) -> Array:
        """Return the weight as [groups, outputs, inputs]."""
        return self.layout.to_matrices(array_of(self.weight, self.tensor))

    def importance(self) -> Array:
        """Return how much of the squared error in each input channel reaches the outputs."""
        matrices = self.matrices()
        squares: Array = np.einsum("goi,goi->gi", matrices, matrices, dtype=np.float64)
        return np.asarray(squares.reshape(-1, self.kernel_size).sum(axis=1))

    def by_column(self, by_channel: Array) -> Array:
        """Repeat a value for each input channel, so that it broadcasts against the matrices."""
        return np.repeat(by_channel.reshape(self.layout.groups, 1, -1), self.kernel_size, axis=2)

    def as_read_by(self, node: onnx.NodeProto, matrices: Array) -> Array:
        """Arrange matrices as the node takes its weight."""
        if self.is_conv:
            return self.layout.from_matrices(matrices)
        rows: Array = matrices[0]
        return rows if attribute(node, "transB", 0) else rows.T


@dataclass(frozen=True)
class _WeightAlias:
    """A stored weight as it comes out of any Identity, Cast and Transpose nodes."""

    name: str
    types: tuple[int, ...]
    transposed: bool = False


def find_layers(index: GraphIndex) -> list[Layer]:
    """Return the layers with float weights. A product whose layout is not the first's is left out."""
    layers: dict[tuple[str, Layout], Layer] = {}
    layouts: dict[str, Layout] = {}

    def layer_of(weight: str, layout: Layout) -> Layer:
        return layers.setdefault((weight, layout), Layer(weight, index.tensors[weight], layout))

    for node, weight, is_first in _products(index):
        found = operand_of(node, tuple(index.tensors[weight.name].dims), weight.transposed, is_first)
        if found and layouts.setdefault(weight.name, found[1]) == found[1]:
            operand, layout = found
            width = layout.groups * (layout.shape[1] if layout.transposed else layout.outputs)
            product = Product(node, operand, weight.types, width, node.output[0])
            layer_of(weight.name, layout).products.append(product if is_first else _with_bias(product, index))
    for node in index.graph.node:
        if operator_of(node) == "Gather" and attribute(node, "axis", 0) in (0, -2):
            table = index.stored(input_at(node, 0))
            if table and len(table.dims) == 2 and math.prod(table.dims) >= SMALL_TENSOR and _is_weight(table):
                layer_of(index.origin(node.input[0]), Layout(tuple(table.dims))).lookups.append(node)
    return list(layers.values())


def own_biases(index: GraphIndex) -> dict[str, Bias]:
    """Return by weight the stored bias of its layer, if it is unscaled and nothing else uses either."""
    return {
        layer.weight: bias
        for layer in find_layers(index)
        for product in layer.products
        if (bias := _bias_of(product, index)) and math.prod(index.tensors[bias.name].dims) == product.width
        if product.width == layer.layout.groups * layer.layout.outputs
        if not layer.is_shared and index.uses(layer.weight) == index.uses(bias.name) == 1
        if attribute(product.node, "alpha", 1.0) == attribute(product.node, "beta", 1.0) == 1
    }


def _bias_of(product: Product, index: GraphIndex) -> Bias | None:
    if product.bias_tensor:
        return Bias(product.bias_name)
    # A MatMul's outputs may lie along another axis than the one that is normalised.
    norm = (
        index.only_reader(product.output, "BatchNormalization") if product.node.op_type != "MatMul" else None
    )
    is_fixed = norm and norm.input[0] == product.output and not attribute(norm, "training_mode", 0)
    return (
        Bias(index.origin(norm.input[3]), -1) if norm and is_fixed and index.stored(norm.input[3]) else None
    )


def _is_weight(tensor: onnx.TensorProto) -> bool:
    return is_float(dtype_of(tensor)) and 0 not in tensor.dims


def _products(index: GraphIndex) -> Iterator[tuple[onnx.NodeProto, _WeightAlias, bool]]:
    """Yield each node that multiplies a value by a weight, that weight, and whether it is the first input."""
    aliases = {name: _WeightAlias(name, (t.data_type,)) for name, t in index.tensors.items() if _is_weight(t)}
    for node in index.graph.node:
        operator, first, second = operator_of(node), input_at(node, 0), input_at(node, 1)
        if operator in _MULTIPLYING and (first in aliases) != (second in aliases):
            yield node, aliases[first if first in aliases else second], first in aliases
        elif (weight := aliases.get(first)) is None:
            continue
        elif operator in ("Identity", "Cast"):
            types = *weight.types, attribute(node, "to", weight.types[-1])
            aliases[node.output[0]] = replace(weight, types=types)
        elif operator == "Transpose" and len(index.tensors[weight.name].dims) == 2:
            flips = attribute(node, "perm") != [0, 1]
            aliases[node.output[0]] = replace(weight, transposed=weight.transposed != flips)


def _with_bias(product: Product, index: GraphIndex) -> Product:
    node, width = product.node, product.width
    add = index.only_reader(node.output[0], "Add") if node.op_type == "MatMul" else None
    for name in add.input if add else node.input[2:]:
        if (tensor := index.stored(name)) is None:
            continue
        size = math.prod(tensor.dims)
        if tensor.dims[-1:] == [size] == [width] or (size == 1 and not add):
            output = (add or node).output[0]
            return replace(product, output=output, bias_name=index.origin(name), bias_tensor=tensor)
    return product
