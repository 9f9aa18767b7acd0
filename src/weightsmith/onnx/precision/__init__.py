"""Lowering a graph's layers to int8 or int4, with every choice made by measuring."""

from weightsmith.onnx.precision.lowering import Lowering, lower_precision
from weightsmith.onnx.precision.rounding import Form

__all__ = ["Form", "Lowering", "lower_precision"]
