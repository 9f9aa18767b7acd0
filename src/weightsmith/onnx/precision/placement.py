"""Which values pass from node to node as uint8.

onnxruntime has an integer kernel for a MatMul whose inputs are quantised. For a Conv, and for the nodes
between convolutions, the output has to be quantised too.
"""

from collections.abc import Callable, Iterable

from weightsmith.onnx.graph.index import GraphIndex
from weightsmith.onnx.graph.layers import Layer
from weightsmith.onnx.graph.nodes import operator_of
from weightsmith.onnx.precision.activations import Carried

_BETWEEN_CONVOLUTIONS = ("Add", "AveragePool", "Concat", "GlobalAveragePool", "LeakyRelu", "MaxPool")


def carried_values(
    index: GraphIndex, layers: Iterable[Layer], has_grid: Callable[[str], bool] = lambda name: True
) -> dict[str, Carried]:
    """Return the values to quantise where they are made, for these int8 layers, and whose grid each takes."""
    convolved = {
        node.output[0]
        for layer in layers
        if layer.is_conv and not layer.is_transposed_conv
        for node in layer.nodes
    }
    carried: dict[str, Carried] = {}
    for node in index.graph.node:
        follows = operator_of(node) in _BETWEEN_CONVOLUTIONS and all(name in carried for name in node.input)
        if len(node.output) != 1 or not (follows or node.output[0] in convolved):
            continue
        name = activated(node.output[0], index)
        if follows and name in index.outputs:  # the last step may as well be exact
            continue
        if node.op_type == "MaxPool":  # it has a kernel for uint8, but cannot change the grid
            carried[node.output[0]] = carried[node.input[0]]
        elif has_grid(name):
            carried[name] = Carried((name, 1))
    return carried


def addends(index: GraphIndex, carried: Iterable[str]) -> dict[str, str]:
    """Return each value that only goes into an Add and then a Relu, with the value that it is added to."""
    names = set(carried)
    pairs = {}
    for name in names:
        add = index.only_reader(name, "Add")
        if add and names.issuperset(add.input) and index.only_reader(add.output[0], "Relu"):
            [pairs[name]] = set(add.input) - {name}
    return pairs


def activated(name: str, index: GraphIndex) -> str:
    """Return the value after its Relu or Clip if it has one, since quantising does their work for nothing."""
    clamp = index.only_reader(name, "Relu", "Clip")
    return clamp.output[0] if clamp else name
