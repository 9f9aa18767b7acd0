"""ONNX models, read and patched in protobuf's wire format: no library is needed, and nothing is rebuilt."""

from weightsmith.formats.onnx.model import read
from weightsmith.formats.onnx.signature import recognises

__all__ = ["read", "recognises"]
