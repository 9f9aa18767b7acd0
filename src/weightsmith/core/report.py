"""The base of every job's report."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Failure:
    """An input that failed while the others went on."""

    source: str
    error: str


@dataclass(frozen=True, kw_only=True)
class Report:
    """Plain data: each field is a JSON field, and so part of the public interface.

    Two optional fields set the exit status: `failures`, a list of `Failure`, and
    `passed`, the outcome of a check.
    """

    notes: list[str] = field(default_factory=list)  # what the user should know, a sentence each

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True, kw_only=True)
class LossyReport(Report):
    """The report of a job that gives up accuracy. A result that is unusable never passes."""

    unusable: list[str] = field(default_factory=list)  # why the result is unfit to use, a sentence each
    passed: bool | None = None  # None if it is not known to be unusable, and there was no budget to meet

    def __post_init__(self) -> None:
        if self.unusable:
            object.__setattr__(self, "passed", False)
