"""What a batch reports."""

from dataclasses import dataclass

from weightsmith.core.report import Failure, Report, TimedReport


@dataclass(frozen=True, kw_only=True)
class BatchItem:
    source: str
    output: str | None
    skipped: bool  # its receipt showed that the output was up to date
    passed: bool | None  # None if the job checks nothing
    unusable: list[str]  # why its result is unfit to use, also if it was skipped
    source_bytes: int
    output_bytes: int
    report: Report | None  # the job's own; None if skipped


@dataclass(frozen=True, kw_only=True)
class BatchReport(TimedReport):
    verb: str
    output: str | None  # the output folder
    done: int
    skipped: int
    passed: bool | None
    source_bytes: int
    output_bytes: int
    items: list[BatchItem]  # in the order in which they were found
    failures: list[Failure]
    differences: dict[str, str]  # for `verify`: why each of these files of the folder `against` must stay
