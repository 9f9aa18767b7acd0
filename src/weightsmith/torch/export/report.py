"""What an export wrote, and how closely it matched torch."""

from dataclasses import dataclass

from weightsmith.core.report import TimedReport


@dataclass(frozen=True, kw_only=True)
class ExportedPort:
    """An input or output of the graph. A dynamic axis has a name in place of a size."""

    file: str
    name: str
    dtype: str
    shape: list[int | str]


@dataclass(frozen=True, kw_only=True)
class Check:
    """One run of onnxruntime against torch."""

    shapes: dict[str, list[int]]  # by input
    errors: dict[str, float]  # the largest absolute difference, by output
    reordered: int  # places of a TopK that onnxruntime gave to another, tied, candidate
    generated: int = 0  # tokens, a step each, after a prompt of those shapes


@dataclass(frozen=True, kw_only=True)
class ExportReport(TimedReport):
    source: str
    output: str
    output_bytes: int
    target: str
    opset: int
    nodes: int
    custom_nodes: dict[str, int]
    inputs: list[ExportedPort]
    outputs: list[ExportedPort]
    checks: list[Check]
    max_error: float
    passed: bool  # always true: a mismatch raises, as it leaves no file to report on
