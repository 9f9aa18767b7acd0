"""Finding the bias that is added to each layer's output."""

import math
from collections import Counter

import onnx

from weightsmith.onnx.graphs import attribute, constant_tensors, input_at, names_read, operator_of


def find_biases(graph: onnx.GraphProto) -> dict[str, str]:
    """By weight, the stored vector that is added to its layer's output, where nothing else uses either."""
    constants = constant_tensors(graph)
    reads = Counter(name for node in graph.node for name in names_read(node))
    reads.update(output.name for output in graph.output)
    addends = {
        first: second
        for node in graph.node
        if operator_of(node) == "Add" and len(node.input) == 2
        for first, second in (node.input[:], node.input[::-1])
        if reads[first] == 1
    }
    biases = {}
    for node in graph.node:
        operator, weight = operator_of(node), input_at(node, 1)
        if operator not in ("Conv", "Gemm", "MatMul") or weight not in constants or reads[weight] != 1:
            continue
        bias = addends.get(node.output[0], "") if operator == "MatMul" else input_at(node, 2)
        is_scaled = attribute(node, "alpha", 1.0) != 1 or attribute(node, "beta", 1.0) != 1
        if bias in constants and reads[bias] == 1 and not is_scaled:
            shape, dims = constants[weight].dims, constants[bias].dims
            outputs = shape[:1] if operator == "Conv" or attribute(node, "transB") else shape[-1:]
            if outputs == dims[-1:] == [math.prod(dims)]:
                biases[weight] = bias
    return biases
