"""Pruning: zeroing a model's smallest weights, or removing whole channels from an ONNX graph."""

from weightsmith.jobs.prune.folder import prune_folder
from weightsmith.jobs.prune.job import prune
from weightsmith.jobs.prune.options import check_options
from weightsmith.jobs.prune.report import PruneFolderReport, PruneReport

__all__ = ["PruneFolderReport", "PruneReport", "check_options", "prune", "prune_folder"]
