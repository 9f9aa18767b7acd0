"""Making a decoder project the encoder's states at its first step only."""

from collections import defaultdict

import onnx_ir as ir

from weightsmith.sources.generators import CROSS, USES_CACHE


def reuse_cross_attention(graph: ir.Graph) -> None:
    """Give each layer an If that returns the cached keys and values, or else computes them.

    The trace was of a first step, and so has a Concat that appends each projection to an empty cache.
    """
    flag = next(value for value in graph.inputs if value.name == USES_CACHE)
    joins: defaultdict[str, list[ir.Node]] = defaultdict(list)
    for value in graph.outputs:
        if CROSS in (value.name or "") and (node := value.producer()) and node.op_type == "Concat":
            joins[(value.name or "").rpartition(".")[0]].append(node)
    for layer, nodes in joins.items():
        _branch_on(flag, graph, layer, nodes)
    graph.sort()


def _branch_on(flag: ir.Value, graph: ir.Graph, layer: str, joins: list[ir.Node]) -> None:
    presents = [node.outputs[0] for node in joins]
    cached, fresh = ([ir.node("Identity", [node.inputs[side]]) for node in joins] for side in (0, -1))
    for node in joins:
        for position in range(len(node.inputs)):
            node.replace_input_with(position, None)
    projections = _needed_only_by(fresh, graph)
    graph.remove(projections)

    def branch(name: str, nodes: list[ir.Node], ends: list[ir.Node]) -> ir.Graph:
        outputs = [node.outputs[0] for node in ends]
        for output, present in zip(outputs, presents, strict=True):
            output.name, output.type = f"{present.name}/{name}", present.type
        return ir.Graph([], outputs, nodes=[*nodes, *ends], name=f"{layer}/{name}")

    branches = {
        "then_branch": branch("cached", [], cached),
        "else_branch": branch("fresh", projections, fresh),
    }
    choice = ir.node("If", [flag], branches, num_outputs=len(joins), name=f"/{layer}/If")
    ir.convenience.replace_nodes_and_values(graph, joins[0], joins, [choice], presents, choice.outputs)


def _needed_only_by(ends: list[ir.Node], graph: ir.Graph) -> list[ir.Node]:
    """Return the graph's nodes, in order, that nothing needs but the `ends`."""
    found = set(ends)
    for node in reversed(graph):
        readers = {reader for value in node.outputs for reader in value.consumers()}
        if readers and readers <= found and not any(value.is_graph_output() for value in node.outputs):
            found.add(node)
    return [node for node in graph if node in found]
