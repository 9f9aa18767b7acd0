"""What a release holds."""

from dataclasses import dataclass

from weightsmith.core.report import LossyReport


@dataclass(frozen=True, kw_only=True)
class ReleasedSize:
    name: str  # such as Q4_K_M
    files: list[str]  # one, or the parts in order
    bytes: int
    bits_per_weight: float
    is_calibrated: bool
    kl: float | None
    top1_agreement: float | None
    measured_on: str | None  # which names no file
    unusable: list[str]


@dataclass(frozen=True, kw_only=True)
class ReleaseReport(LossyReport):
    source: str
    adapter: str | None
    output: str
    sizes: list[ReleasedSize]  # the largest first, with those of earlier runs
    made: list[str]  # by this run
    context: int | None
    context_bytes: int | None  # the memory that llama.cpp takes for that, beside a file
    written: list[str]  # the other files
    upload: str | None  # the command, if any size is usable
