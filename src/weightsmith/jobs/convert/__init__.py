"""Writing a checkpoint's tensors in another format, under other names or in another dtype."""

from weightsmith.jobs.convert.job import ConvertReport, convert

__all__ = ["ConvertReport", "convert"]
