"""What quantising to GGUF reports."""

from dataclasses import dataclass

from weightsmith.core.report import LossyReport
from weightsmith.quant.allocate import LayerChoice
from weightsmith.shrink.drift import Run


@dataclass(frozen=True, kw_only=True)
class GgufReport(LossyReport):
    source: str
    adapter: str | None  # that was merged into it
    output: str
    precision: str | None
    budget: str | None
    calibration: str | None  # the statistics file, or the text that they were gathered from
    uncalibrated: dict[str, str]  # why each of these was rounded without the statistics
    source_bytes: int
    output_bytes: int
    bits_per_weight: float  # all the tensors' bytes, over all the weights
    layers: list[LayerChoice]  # the matrices, by llama.cpp's names, with GGUF's types as their forms
    evaluated_on: str | None
    run: Run | None  # None if the model was not run
    hurt: dict[str, str]  # without a run, what happened to each tensor that was badly hurt
    seconds: float
