"""The weights of a graph that can be lowered, each with the nodes that read it."""

import math
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import numpy_helper

from weightsmith.core.dtypes import Array, is_float
from weightsmith.onnx import calibration
from weightsmith.onnx.files import SMALL_TENSOR
from weightsmith.onnx.graphs import attribute, constant_tensors, input_at, name_of, operator_of, subgraphs
from weightsmith.onnx.precision.activations import Site
from weightsmith.onnx.precision.editing import Wiring
from weightsmith.shrink.statistics import Layout


@dataclass(frozen=True)
class Product:
    """A Conv, Gemm or MatMul of a value and a weight."""

    node: onnx.NodeProto
    bias: Array | None  # one constant for each output, which may come from an Add after a MatMul
    output: str  # with that bias added

    @property
    def input(self) -> str:
        return str(self.node.input[0])


@dataclass(eq=False)
class Layer:
    """One weight. A repeated block reads it several times, and a head may share it with an embedding."""

    weight: str
    tensor: onnx.TensorProto
    layout: Layout
    products: list[Product] = field(default_factory=list)
    lookups: list[onnx.NodeProto] = field(default_factory=list)  # Gather nodes that take its rows

    @property
    def nodes(self) -> list[onnx.NodeProto]:
        return [product.node for product in self.products] + self.lookups

    @property
    def name(self) -> str:
        return name_of(self.nodes[0])

    @property
    def size(self) -> int:
        return math.prod(self.layout.shape)

    @property
    def is_conv(self) -> bool:
        return self.nodes[0].op_type == "Conv"

    @property
    def is_shared(self) -> bool:
        return len(self.nodes) > 1

    @property
    def taps(self) -> int:
        """How many columns of the matrices each input channel has."""
        return math.prod(self.layout.shape[2:])

    def matrices(self) -> Array:
        """[groups, outputs, inputs]"""
        return self.layout.to_matrices(numpy_helper.to_array(self.tensor))

    def importance(self) -> Array:
        """How much of the squared error in each input channel reaches the outputs."""
        matrices = self.matrices()
        squares: Array = np.einsum("goi,goi->gi", matrices, matrices, dtype=np.float64)
        return np.asarray(squares.reshape(-1, self.taps).sum(axis=1))

    def by_column(self, by_channel: Array) -> Array:
        """A value for each input channel, spread out to broadcast against the matrices."""
        return np.repeat(by_channel.reshape(self.layout.groups, 1, -1), self.taps, axis=2)

    def as_read_by(self, node: onnx.NodeProto, matrices: Array) -> Array:
        """Matrices, arranged as the node takes its weight."""
        if self.is_conv:
            return matrices.reshape(self.layout.shape)
        rows: Array = matrices[0]
        return rows if attribute(node, "transB", 0) else rows.T


def site_of(layer: Layer, product: Product) -> Site:
    return product.input, 1 if layer.is_conv else -1


def find_layers(graph: onnx.GraphProto) -> list[Layer]:
    """The layers of the main graph whose weights are finite float32."""
    wiring = Wiring(graph)
    layers: dict[tuple[str, Layout], Layer] = {}

    def layer_of(weight: str, layout: Layout) -> Layer:
        return layers.setdefault((weight, layout), Layer(weight, wiring.constants[weight], layout))

    for weight, uses in calibration.find_layers(graph).items():
        for use in uses:
            if not use.tap.by_columns and (product := _product(use.node, use.tap.value, use.layout, wiring)):
                layer_of(weight, use.layout).products.append(product)
    for node in graph.node:
        table = wiring.constants.get(input_at(node, 0)) if operator_of(node) == "Gather" else None
        is_table = table is not None and len(table.dims) == 2 and math.prod(table.dims) >= SMALL_TENSOR
        if table is not None and is_table and attribute(node, "axis", 0) in (0, -2):
            layer_of(node.input[0], Layout(tuple(table.dims))).lookups.append(node)
    return [layer for layer in layers.values() if _is_sound(layer, wiring)]


def passed_over(graph: onnx.GraphProto, layers: list[Layer]) -> dict[str, tuple[int, str]]:
    """The size of each large float matrix that is in none of the layers, and why it is not."""
    wiring, taken = Wiring(graph), {layer.weight for layer in layers}
    found = {}
    for name, tensor in constant_tensors(graph).items():
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
        size, readers = math.prod(tensor.dims), wiring.readers[name]
        if name in taken or size < SMALL_TENSOR or len(tensor.dims) < 2 or not is_float(dtype) or not readers:
            continue
        if dtype != np.float32:
            found[name] = size, f"it is {dtype}, and not float32"
        elif not np.isfinite(numpy_helper.to_array(tensor)).all():
            found[name] = size, "it holds NaN or infinity"
        else:
            found[name] = size, f"there is no integer form for the way that {readers[0].op_type} reads it"
    for node in graph.node:
        for tensor in (each for inner in subgraphs(node) for each in inner.initializer):
            if (size := math.prod(tensor.dims)) >= SMALL_TENSOR:
                found[tensor.name] = size, f"it lies inside the {node.op_type} {name_of(node)!r}"
    return found


def _product(node: onnx.NodeProto, value: str, layout: Layout, wiring: Wiring) -> Product | None:
    if value != node.input[0] or attribute(node, "alpha", 1.0) != 1:
        return None
    outputs = layout.groups * layout.outputs
    if node.op_type == "MatMul":
        add = wiring.only_reader(node.output[0], "Add")
        for name in add.input if add else ():
            if add and (bias := wiring.array(name)) is not None and bias.shape == (outputs,):
                return Product(node, bias, add.output[0])
    if not input_at(node, 2):
        return Product(node, None, node.output[0])
    bias = wiring.array(node.input[2])
    if bias is None or bias.shape not in ((), (1,), (outputs,), (1, outputs)) or not np.isfinite(bias).all():
        return None
    bias = np.broadcast_to(bias.reshape(-1), outputs) * np.float32(attribute(node, "beta", 1.0))
    return Product(node, bias, node.output[0])


def _is_sound(layer: Layer, wiring: Wiring) -> bool:
    if layer.tensor.data_type != onnx.TensorProto.FLOAT:
        return False
    for product in layer.products:  # a Cast on the way may make the product one of another type
        name = product.node.input[1]
        while name != layer.weight:
            if attribute(wiring.makers[name], "to", onnx.TensorProto.FLOAT) != onnx.TensorProto.FLOAT:
                return False
            name = wiring.makers[name].input[0]
    return bool(np.isfinite(layer.matrices()).all())
