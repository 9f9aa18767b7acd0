"""The record of how a graph's channels are coupled.

Each channel that a layer makes gets an id. A value that carries channels has one id for each place along one
of its axes, so Concat joins ids and Flatten repeats them. Ids that must go together are tied, and ids that
must stay are pinned. A value that carries no ids never changes its shape.
"""

import enum
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import onnx

from weightsmith.core.dtypes import Array
from weightsmith.onnx.channels.static import StaticInfo
from weightsmith.onnx.graph.nodes import attribute, input_at


class NotFollowedError(Exception):
    """A node's channels cannot be followed, so they stay. The message goes on from the node's name."""


@dataclass(frozen=True)
class Channels:
    ids: Array
    axis: int
    rank: int


class AxisUse(enum.Enum):
    """What an axis of a constant does with the channels along it."""

    MAKES = enum.auto()  # a layer's filters
    READS = enum.auto()  # a layer's inputs: zeroing these is the same as removing the channels
    SCALES = enum.auto()  # a normalisation's gain
    FOLLOWS = enum.auto()  # a bias, a statistic or a slope


@dataclass(frozen=True)
class Cut:
    """An axis of a node's constant input that has one slice for each of `ids`."""

    node: onnx.NodeProto
    position: int
    source: str  # the constant's own name, behind any Identity nodes
    axis: int
    ids: Array
    use: AxisUse

    @property
    def is_weight(self) -> bool:
        return self.use in (AxisUse.MAKES, AxisUse.READS)


@dataclass(frozen=True)
class Literal:
    """An integer written in a node: in the constant input at a position, or in the attribute of a name."""

    node: onnx.NodeProto
    place: int | str
    index: int


@dataclass(frozen=True)
class Length:
    """One entry of a shape that the graph computes. With no field set, it is some length that stays."""

    value: int | None = None
    literal: Literal | None = None  # where it is written, if nothing else depends on that
    ids: Array | None = None  # the channels that it counts, if it was read from a value's shape


Outputs: TypeAlias = list[Channels]  # what a node's outputs carry, in order


@dataclass
class Coupling:
    static: StaticInfo
    size: int = 0  # ids run from zero to this
    channels: dict[str, Channels] = field(default_factory=dict)  # by value
    lengths: dict[str, list[Length]] = field(default_factory=dict)  # by value, for those that are shapes
    spans: list[Array] = field(default_factory=list)  # runs of ids that each keep a fast, non-zero width
    ties: list[tuple[Array, Array]] = field(default_factory=list)
    pins: list[tuple[Array, str]] = field(default_factory=list)  # each with its reason
    cuts: list[Cut] = field(default_factory=list)
    counts: list[tuple[Literal, Array]] = field(default_factory=list)  # integers that count these ids

    def new_ids(self, width: int) -> Array:
        ids = np.arange(self.size, self.size + width)
        self.size += width
        self.spans.append(ids)
        return ids

    def fixed_ids(self, name: str, width: int) -> Array:
        """Return pinned ids for an axis of a value that carries none there."""
        ids = self.new_ids(width)
        self.pin(ids, f"it is coupled to {name!r}, whose width is fixed")
        return ids

    def tie(self, first: Array, second: Array) -> None:
        if len(first) != len(second):
            raise NotFollowedError("joins different widths")
        self.ties.append((first, second))

    def pin(self, ids: Array, reason: str) -> None:
        self.pins.append((ids, reason))

    def cut(self, node: onnx.NodeProto, position: int, axis: int, ids: Array, use: AxisUse) -> None:
        name = input_at(node, position)
        stored = self.static.stored(name)
        shape = tuple(stored.dims) if stored else getattr(self.static.constant(name), "shape", None)
        if shape is None:
            raise NotFollowedError(f"takes {name!r}, which is computed or quantised")
        if shape[axis : axis + 1] != (len(ids),):
            raise NotFollowedError(f"takes {name!r}, which does not match its channels")
        self.cuts.append(Cut(node, position, self.static.origin(name), axis, ids, use))

    def first_input(self, node: onnx.NodeProto) -> Channels:
        """Return the channels of the node's first input. Raise if it has none, or another input has any."""
        if node.input[0] not in self.channels or any(name in self.channels for name in node.input[1:]):
            raise NotFollowedError("takes channels as a parameter")
        return self.channels[node.input[0]]

    def parameter(self, node: onnx.NodeProto, name: str, position: int) -> list[int] | None:
        """Return the integers that are an attribute in old opsets and an input in new ones, if given."""
        if not (source := input_at(node, position)):
            found: list[int] | None = attribute(node, name)
            return found
        if (value := self.static.value(source)) is None:
            raise NotFollowedError(f"computes its {name} while it runs")
        return [int(each) for each in value.reshape(-1)]
