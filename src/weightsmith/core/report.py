"""The base of every job's report."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from weightsmith.core.notes import collecting

P = ParamSpec("P")
R = TypeVar("R", bound="Report")


@dataclass(frozen=True)
class Failure:
    """An input that failed while the others went on."""

    source: str
    error: str


@dataclass(frozen=True, kw_only=True)
class Report:
    """Plain data: each field is a JSON field. docs/json.md lists those that are stable.

    Two optional fields set the exit status: `failures`, a list of `Failure`, and
    `passed`, the outcome of a check.
    """

    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True, kw_only=True)
class TimedReport(Report):
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class LossyReport(TimedReport):
    """The report of a job that gives up accuracy. A result that is unusable never passes."""

    unusable: list[str] = field(default_factory=list)  # why the result is unfit to use, a sentence each
    passed: bool | None = None  # None if it is not known to be unusable, and there was no budget to meet

    def __post_init__(self) -> None:
        if self.unusable:
            object.__setattr__(self, "passed", False)


def reporting(job: Callable[P, R]) -> Callable[P, R]:
    """Decorate a job, whose report then gets the notes that were made while it ran, and its time."""

    @wraps(job)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        started = time.perf_counter()
        with collecting() as notes:
            report = job(*args, **kwargs)
        timing = {"seconds": time.perf_counter() - started} if isinstance(report, TimedReport) else {}
        return replace(report, notes=list(notes), **timing)

    return run


def strict_json(value: Any) -> Any:
    """Return plain data in which NaN and infinity are the strings "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
