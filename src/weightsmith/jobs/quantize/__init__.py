"""Rounding a model's values."""

from weightsmith.jobs.quantize.choosing import choose_tensors
from weightsmith.jobs.quantize.job import QuantizeReport, quantize
from weightsmith.jobs.quantize.precision import PrecisionReport

__all__ = ["PrecisionReport", "QuantizeReport", "choose_tensors", "quantize"]
