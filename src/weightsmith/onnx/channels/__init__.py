"""Removing whole channels from a graph, which makes it smaller and faster as it stands."""

from weightsmith.onnx.channels.removal import ChannelGroup, ChannelRemoval, remove_channels

__all__ = ["ChannelGroup", "ChannelRemoval", "remove_channels"]
