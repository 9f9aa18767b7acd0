"""Quantised releases of transformers models, read as the floats that their codes stand for."""

from weightsmith.formats.quantized.release import Dequantized, dequantize
from weightsmith.formats.quantized.settings import SIDECAR, SIDECARS, settings_in

__all__ = ["SIDECAR", "SIDECARS", "Dequantized", "dequantize", "settings_in"]
