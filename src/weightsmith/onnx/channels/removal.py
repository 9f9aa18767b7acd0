"""Removing a share of the channels from each group of coupled layers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import UsageError
from weightsmith.core.patterns import Patterns, as_patterns, narrow, select
from weightsmith.onnx.channels.calibrated import Readers
from weightsmith.onnx.channels.coupling import Coupling, Role
from weightsmith.onnx.channels.cutting import cut_channels
from weightsmith.onnx.channels.groups import Group, Grouping, find_groups
from weightsmith.onnx.channels.scoring import magnitude_scores
from weightsmith.onnx.channels.tracing import LAYER_OPERATORS, trace
from weightsmith.onnx.graphs import input_at, name_of, operator_of
from weightsmith.shrink.statistics import LayerStatistics


@dataclass(frozen=True, kw_only=True)
class ChannelGroup:
    """Layers that must lose the same channels. If they lost none, `reason` says why."""

    layers: list[str]  # the nodes that make, normalise or read the channels, in the graph's order
    width_before: int  # of the widest layer that makes them
    width_after: int
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class ChannelRemoval:
    """The weights counted are those of Conv, ConvTranspose, Gemm and MatMul, a shared one once."""

    groups: list[ChannelGroup]
    weights_before: int
    weights_after: int
    uncalibrated: list[str]  # weights that lost inputs with no statistics to refit them by
    corrected_biases: list[str]


def remove_channels(
    model: onnx.ModelProto,
    share: float,
    *,
    include: Patterns | None = None,
    exclude: Patterns | None = None,
    statistics: Mapping[str, LayerStatistics] | None = None,
) -> ChannelRemoval:
    """Remove about `share` of each group's channels, in place. Inputs and outputs keep their shapes.

    The result computes what the original would if the layers that read those channels ignored them. A group
    is left whole if narrowing it would change a tensor that `exclude` matches, or a weight that `include`
    does not. With `statistics`, the groups share the loss by their sensitivity, and the readers are refitted.
    """
    if not 0 <= share < 1:
        raise UsageError(f"The share of channels to remove must be at least 0 and below 1, not {share}.")
    coupling = trace(model)
    _pin_unchosen(coupling, include, exclude)
    grouping = find_groups(coupling)
    kept = grouping.choose(magnitude_scores(coupling, grouping.unit_of), share)
    uncalibrated, corrected = [], []
    if statistics is not None:
        readers = Readers(coupling, statistics, spared=select(as_patterns(exclude), coupling.facts.tensors))
        kept = readers.choose(grouping, share, kept)
        uncalibrated, corrected = readers.unknown(kept), readers.refit(kept)
    groups = [_describe(group, coupling, grouping, kept) for group in grouping.groups]

    # A layer's weight is always changed where it lies, so the same tensors can be counted again.
    layers = [node for node in model.graph.node if operator_of(node) in LAYER_OPERATORS]
    names = {coupling.facts.origin(input_at(node, 1)) for node in layers}
    weights = [tensor for name, tensor in coupling.facts.tensors.items() if name in names]
    before = sum(math.prod(weight.dims) for weight in weights)
    cut_channels(model, coupling, kept)
    after = sum(math.prod(weight.dims) for weight in weights)
    return ChannelRemoval(
        groups=groups,
        weights_before=before,
        weights_after=after,
        uncalibrated=uncalibrated,
        corrected_biases=corrected,
    )


def _pin_unchosen(coupling: Coupling, include: Patterns | None, exclude: Patterns | None) -> None:
    facts = coupling.facts
    excluded = select(as_patterns(exclude), facts.tensors)
    included = set(narrow(facts.tensors, include, None))
    for cut in coupling.cuts:
        if (name := facts.tensor_behind(cut.source)) in excluded:
            coupling.pin(cut.ids, f"{name!r} is excluded")
        elif cut.is_weight and name not in included:
            coupling.pin(cut.ids, f"{name!r} is not included")


def _describe(group: Group, coupling: Coupling, grouping: Grouping, kept: Array) -> ChannelGroup:
    units = np.concatenate(group.pools)
    makers = [cut for cut in group.cuts if cut.role is Role.MAKES]
    made = [coupling.channels.get(cut.node.output[0], cut).ids for cut in makers]
    # A depthwise layer after a Concat makes the channels of several groups.
    widest = max((ids[np.isin(grouping.unit_of[ids], units)] for ids in made), key=len)
    unchanged = "its share rounds to no channels at a width that runs fast" if kept[units].all() else None
    return ChannelGroup(
        layers=list(dict.fromkeys(name_of(cut.node) for cut in group.cuts if cut.role is not Role.FOLLOWS)),
        width_before=len(widest),
        width_after=int(kept[widest].sum()),
        reason=group.reason or unchanged,
    )
