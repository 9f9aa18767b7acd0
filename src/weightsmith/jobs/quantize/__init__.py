"""Rounding a model's values."""

from weightsmith.jobs.quantize.choosing import choose_tensors
from weightsmith.jobs.quantize.job import QuantizeReport, quantize

__all__ = ["QuantizeReport", "choose_tensors", "quantize"]
