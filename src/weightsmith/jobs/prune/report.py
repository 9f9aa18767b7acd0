"""What pruning reports."""

from dataclasses import dataclass, field

from weightsmith.core.errors import InputError
from weightsmith.core.report import Failure, Report


class NothingToPruneError(InputError):
    """The model is sound, but has no weight that the options choose."""

    def __init__(self, label: str, cause: str) -> None:
        super().__init__(f"{label} has nothing to prune: {cause}")
        self.cause = cause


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
class ChannelGroup:
    layers: list[str]
    width_before: int
    width_after: int
    reason: str | None  # why it was left whole, if it was


@dataclass(frozen=True, kw_only=True)
class PruneReport(Report):
    source: str
    output: str
    source_bytes: int
    output_bytes: int
    seconds: float
    method: str  # "global", "tensor", "pattern" or "channels"
    sparsity: float  # as asked for
    pattern: str | None = None
    threshold: float | None = None  # of the global rule
    weights: int  # that the job chose
    weights_removed: int  # zeroed, or gone with their channels
    tensors: list[PrunedTensor] = field(default_factory=list)  # the worst error first
    left: dict[str, str] = field(default_factory=dict)  # why each other tensor is exact
    groups: list[ChannelGroup] = field(default_factory=list)
    calibration: str | None = None
    uncalibrated: dict[str, str] = field(default_factory=dict)  # why each of these went by magnitude alone
    corrected_biases: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Skipped:
    source: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class PruneFolderReport(Report):
    source: str
    seconds: float
    models: list[PruneReport]
    skipped: list[Skipped]
    failures: list[Failure]
