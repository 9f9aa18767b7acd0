"""Removing a share of the channels from each group of coupled layers."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from weightsmith.core.dtypes import Array
from weightsmith.onnx.channels.calibrated import CalibratedPruner
from weightsmith.onnx.channels.coupling import AxisUse, Coupling
from weightsmith.onnx.channels.edits import cut_channels
from weightsmith.onnx.channels.groups import Group, Grouping, find_groups
from weightsmith.onnx.channels.scores import magnitude_scores
from weightsmith.onnx.channels.static import RESHAPES
from weightsmith.onnx.channels.tracer import LAYER_OPERATORS, trace
from weightsmith.onnx.graph.nodes import input_at, name_of, nested_nodes, operator_of, subgraphs
from weightsmith.quant.statistics import LayerStatistics
from weightsmith.shrink.channel_costs import ChannelGroup


@dataclass(frozen=True, kw_only=True)
class ChannelRemoval:
    """The weights counted are those of Conv, ConvTranspose, Gemm and MatMul, a shared one once."""

    groups: list[ChannelGroup]
    weights_before: int
    weights_after: int
    uncalibrated: list[str]  # weights whose groups were left whole, for want of statistics
    enclosing: str | None  # a node that has layers in its subgraphs
    corrected_biases: list[str]


def remove_channels(
    model: onnx.ModelProto,
    share: float,
    *,
    excluded: Collection[str] = (),
    unchosen: Collection[str] = (),
    statistics: Mapping[str, LayerStatistics] | None = None,
) -> ChannelRemoval:
    """Remove about `share` of each group's channels, in place. Inputs and outputs keep their shapes.

    The result computes what the original would if the layers that read those channels ignored them. A group
    is left whole if narrowing it would change an `excluded` tensor, or an `unchosen` weight.
    With `statistics`, the groups share the loss by their sensitivity, and the readers are refitted. A group
    with a reader that has none is left whole.
    """
    coupling = trace(model)
    _pin_unchosen(coupling, excluded, unchosen)
    pruner = None if statistics is None else CalibratedPruner(coupling, statistics, spared=excluded)
    uncalibrated = pruner.pin_unknown(find_groups(coupling)) if pruner else []
    grouping = find_groups(coupling)
    kept = grouping.choose(magnitude_scores(coupling, grouping.unit_of), share)
    kept = pruner.choose(grouping, share, kept) if pruner else kept
    corrected = pruner.refit(kept) if pruner else []
    groups = [_describe(group, coupling, grouping, kept) for group in grouping.groups]

    # A layer's weight is always changed where it lies, so the same tensors can be counted again.
    layers = [node for node in model.graph.node if operator_of(node) in LAYER_OPERATORS]
    names = {coupling.static.origin(input_at(node, 1)) for node in layers}
    weights = [tensor for name, tensor in coupling.static.tensors.items() if name in names]
    before = sum(math.prod(weight.dims) for weight in weights)
    cut_channels(model, coupling, kept)
    after = sum(math.prod(weight.dims) for weight in weights)
    enclosing = (f"the {node.op_type} {name_of(node)!r}" for node in model.graph.node if _has_layers(node))
    return ChannelRemoval(
        groups=groups,
        weights_before=before,
        weights_after=after,
        uncalibrated=uncalibrated,
        enclosing=next(enclosing, None),
        corrected_biases=corrected,
    )


def _has_layers(node: onnx.NodeProto) -> bool:
    inner = (each for body in subgraphs(node) for each in nested_nodes(body.node))
    return any(operator_of(each) in LAYER_OPERATORS for each in inner)


def _pin_unchosen(coupling: Coupling, excluded: Collection[str], unchosen: Collection[str]) -> None:
    for cut in coupling.cuts:
        if (name := coupling.static.origin(cut.source, *RESHAPES)) in excluded:
            coupling.pin(cut.ids, f"{name!r} is excluded")
        elif cut.is_weight and name in unchosen:
            coupling.pin(cut.ids, f"{name!r} is not included")


def _describe(group: Group, coupling: Coupling, grouping: Grouping, kept: Array) -> ChannelGroup:
    units = np.concatenate(group.pools)
    makers = [cut for cut in group.cuts if cut.use is AxisUse.MAKES]
    made = [coupling.channels.get(cut.node.output[0], cut).ids for cut in makers]
    # A depthwise layer after a Concat makes the channels of several groups.
    widest = max((ids[np.isin(grouping.unit_of[ids], units)] for ids in made), key=len)
    unchanged = "its share rounds to no channels at a width that runs fast" if kept[units].all() else None
    return ChannelGroup(
        layers=list(dict.fromkeys(name_of(cut.node) for cut in group.cuts if cut.use is not AxisUse.FOLLOWS)),
        width_before=len(widest),
        width_after=int(kept[widest].sum()),
        reason=group.reason or unchanged,
    )
