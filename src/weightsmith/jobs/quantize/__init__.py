"""Rounding a model's values."""

from weightsmith.jobs.quantize.job import quantize

__all__ = ["quantize"]
