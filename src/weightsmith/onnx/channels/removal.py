"""Removing a share of the channels from each group of coupled layers."""

from dataclasses import dataclass

import onnx

from weightsmith.core.patterns import Patterns


@dataclass(frozen=True, kw_only=True)
class ChannelGroup:
    """Layers that must lose the same channels. If they lost none, `reason` says why."""

    layers: list[str]  # the nodes that make, scale or read the channels, in the graph's order
    width_before: int
    width_after: int
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class ChannelRemoval:
    """The weights counted are those of Conv, ConvTranspose, Gemm and MatMul, a shared one once."""

    groups: list[ChannelGroup]
    weights_before: int
    weights_after: int


def remove_channels(
    model: onnx.ModelProto, share: float, *, include: Patterns | None = None, exclude: Patterns | None = None
) -> ChannelRemoval:
    """Remove about `share` of each group's channels, in place."""
    raise NotImplementedError
