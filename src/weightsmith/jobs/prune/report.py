"""What pruning reports."""

from dataclasses import dataclass, field

from weightsmith.core.report import LossyReport
from weightsmith.evaluation.outputs import Run
from weightsmith.shrink.channel_costs import ChannelGroup


@dataclass(frozen=True, kw_only=True)
class PrunedTensor:
    name: str
    shape: list[int]
    weights: int
    zeroed: int  # by this job
    zeros: int  # in the result
    threshold: float | None  # if the magnitudes below one were zeroed
    relative_error: float  # of the change, over the RMS of the original


@dataclass(frozen=True, kw_only=True)
class PruneReport(LossyReport):
    source: str
    output: str
    source_bytes: int
    output_bytes: int
    method: str  # "global", "tensor", "pattern" or "channels"
    sparsity: float  # as asked for, or as a budget allowed
    pattern: str | None = None
    threshold: float | None = None  # of the global rule
    weights: int  # that the job chose
    weights_removed: int  # zeroed, or gone with their channels
    tensors: list[PrunedTensor] = field(default_factory=list)  # the worst error first
    left: dict[str, str] = field(default_factory=dict)  # why each other tensor is exact
    hurt: dict[str, str] = field(default_factory=dict)  # what happened to each tensor that was badly hurt
    groups: list[ChannelGroup] = field(default_factory=list)
    calibration: str | None = None
    uncalibrated: dict[str, str] = field(default_factory=dict)  # why each of these could not be refitted
    corrected_biases: list[str] = field(default_factory=list)
    budget: str | None = None
    run: Run | None = None  # on held-out inputs
