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
