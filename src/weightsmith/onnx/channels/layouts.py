"""How channels pass through operators that only move values about."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
from onnx import NodeProto

from weightsmith.core.dtypes import Array
from weightsmith.onnx.channels.coupling import Channels, Coupling, Literal, NotFollowedError, Outputs
from weightsmith.onnx.channels.lengths import lengths_of, pin_lengths
from weightsmith.onnx.graph.nodes import attribute, input_at
from weightsmith.onnx.graph.shapes import fixed_lengths


def concat(coupling: Coupling, node: NodeProto) -> Outputs:
    first = next(coupling.channels[name] for name in node.input if name in coupling.channels)
    parts = [_ids_along(coupling, name, first.axis) for name in node.input]
    if attribute(node, "axis", 1) % first.rank == first.axis:
        return [replace(first, ids=np.concatenate(parts))]
    for part in parts:
        coupling.tie(first.ids, part)
    return [first]


def split(coupling: Coupling, node: NodeProto) -> Outputs:
    channels = coupling.first_input(node)
    if attribute(node, "axis", 0) % channels.rank != channels.axis:
        return [channels] * len(node.output)
    if sizes := coupling.parameter(node, "split", 1):
        if input_at(node, 1) and coupling.static.constant(node.input[1]) is None:
            raise NotFollowedError("computes its split while it runs")
        parts = [channels.ids[start:stop] for start, stop in pairwise(np.cumsum([0, *sizes]))]
        place = 1 if input_at(node, 1) else "split"
        coupling.counts += [(Literal(node, place, index), part) for index, part in enumerate(parts)]
    else:  # into equal parts, which must stay equal
        parts = np.array_split(channels.ids, len(node.output))
        for part in parts:
            coupling.tie(parts[0], part)
    coupling.spans += [part for part in parts if len(part)]
    return [replace(channels, ids=part) for part in parts]


def transpose(coupling: Coupling, node: NodeProto) -> Outputs:
    channels = coupling.first_input(node)
    order = attribute(node, "perm", range(channels.rank)[::-1])
    return [replace(channels, axis=order.index(channels.axis))]


def squeeze(coupling: Coupling, node: NodeProto) -> Outputs:
    channels = coupling.first_input(node)
    axes = {axis % channels.rank for axis in coupling.parameter(node, "axes", 1) or ()}
    if not axes or channels.axis in axes:
        raise NotFollowedError("may drop the channels' axis")
    kept = [axis for axis in range(channels.rank) if axis not in axes]
    return [Channels(channels.ids, kept.index(channels.axis), len(kept))]


def unsqueeze(coupling: Coupling, node: NodeProto) -> Outputs:
    channels = coupling.first_input(node)
    added = coupling.parameter(node, "axes", 1) or []
    rank = channels.rank + len(added)
    old_axes = [axis for axis in range(rank) if axis not in added and axis - rank not in added]
    return [Channels(channels.ids, old_axes[channels.axis], rank)]


def pad(coupling: Coupling, node: NodeProto) -> Outputs:
    channels = coupling.first_input(node)
    pads = coupling.parameter(node, "pads", 1) or []
    axes = coupling.parameter(node, "axes", 3) or list(range(channels.rank))
    if any(
        amount for axis, amount in zip(axes * 2, pads, strict=True) if axis % channels.rank == channels.axis
    ):
        raise NotFollowedError("pads the channels")
    return [channels]


def slice_(coupling: Coupling, node: NodeProto) -> Outputs:
    channels = coupling.first_input(node)
    axes = coupling.parameter(node, "axes", 3) or range(len(coupling.parameter(node, "starts", 1) or ()))
    if any(axis % channels.rank == channels.axis for axis in axes):
        raise NotFollowedError("picks channels by their place")
    return [channels]


def flatten(coupling: Coupling, node: NodeProto) -> Outputs:
    channels = coupling.first_input(node)
    if attribute(node, "axis", 1) not in (channels.axis, channels.axis - channels.rank):
        raise NotFollowedError("merges the channels with an earlier axis")
    return [Channels(np.repeat(channels.ids, _channel_size(coupling, node, channels)), 1, 2)]


def reshape(coupling: Coupling, node: NodeProto) -> Outputs:
    """Follow channels that come to lead an axis of the result, alone or merged with later axes."""
    channels = coupling.first_input(node)
    width = len(channels.ids)
    total = width * _channel_size(coupling, node, channels)
    shape = coupling.static.shapes.get(node.output[0], ())
    for axis in range(len(shape)):
        tail = fixed_lengths(shape[axis:])
        if tail and math.prod(tail) == total and tail[0] % width == 0:
            ids = np.repeat(channels.ids, tail[0] // width)
            _track_width(coupling, node, 1, axis, ids, copies=axis == channels.axis and tail[0] == width)
            return [Channels(ids, axis, len(shape))]
    raise NotFollowedError("splits the channels' axis, or has a shape that is unknown")


def resize(coupling: Coupling, node: NodeProto) -> Outputs:
    """Follow Resize, or Upsample as it was once called."""
    channels = coupling.first_input(node)
    axes = [axis % channels.rank for axis in attribute(node, "axes", range(channels.rank))]
    if channels.axis not in axes:
        pin_lengths(coupling, node, node.input)
        return [channels]
    crops = attribute(node, "coordinate_transformation_mode") == b"tf_crop_and_resize"
    if crops or attribute(node, "keep_aspect_ratio_policy", b"stretch") != b"stretch":
        raise NotFollowedError("may resample the channels")
    index = axes.index(channels.axis)
    if input_at(node, 3):
        _track_width(coupling, node, 3, index, channels.ids)
        return [channels]
    pin_lengths(coupling, node, node.input)
    scales = attribute(node, "scales", coupling.static.value(input_at(node, 2) or input_at(node, 1)))
    if scales is None or scales[index] != 1:
        raise NotFollowedError("may resample the channels")
    return [channels]


def _ids_along(coupling: Coupling, name: str, axis: int) -> Array:
    if (channels := coupling.channels.get(name)) and channels.axis == axis:
        return channels.ids
    shape = coupling.static.shapes.get(name)
    if channels or not shape or not (width := shape[axis]):
        raise NotFollowedError(f"takes {name!r}, whose width is unknown")
    return coupling.fixed_ids(name, width)


def _channel_size(coupling: Coupling, node: NodeProto, channels: Channels) -> int:
    """Return the number of elements that follow one place on the channels' axis."""
    shape = coupling.static.shapes.get(node.input[0], (None,) * channels.rank)
    if not (lengths := fixed_lengths((1, *shape[channels.axis + 1 :]))) or 0 in lengths:
        raise NotFollowedError("merges the channels with an axis of unknown length")
    return math.prod(lengths)


def _track_width(
    coupling: Coupling, node: NodeProto, position: int, index: int, ids: Array, *, copies: bool = False
) -> None:
    """Make sure that entry `index` of the shape that a node is given will count the `ids` that remain.

    In a Reshape, -1 stands for what is left over, and 0 for the input's own length, which fits if `copies`.
    """
    lengths = lengths_of(coupling, node, position)
    if lengths is None or any(each.ids is not None for each in lengths[:index] + lengths[index + 1 :]):
        raise NotFollowedError("computes its shape in a way that is not understood")
    length = lengths[index]
    if length.ids is not None:
        coupling.tie(ids, length.ids)
    elif length.literal and length.value == len(ids):
        coupling.counts.append((length.literal, ids))
    elif length.value != -1 and not (length.value == 0 and copies):
        raise NotFollowedError("is given a width that cannot be changed")
