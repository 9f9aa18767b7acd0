"""What `quantize --precision` asks of a graph, and what it gets back."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import onnx

from weightsmith.evaluation.budget import Budget
from weightsmith.evaluation.outputs import Run
from weightsmith.onnx.precision.report import Float32Node
from weightsmith.quant.allocate import LayerChoice
from weightsmith.quant.statistics import LayerStatistics
from weightsmith.sources.generators import under
from weightsmith.sources.inputs import Inputs


@dataclass(frozen=True, kw_only=True)
class Request:
    precision: str  # "float16", "int8" or "int4"
    symmetric: bool
    npu: bool  # symmetric, with no operator fused into a layer
    shapes: Mapping[str, tuple[int, ...]]  # to fix the inputs to
    exact: Mapping[str, str]  # the reason for each weight that is to stay as it is
    exact_nodes: Mapping[str, str]  # likewise, by their names in a report
    inputs: Inputs | None
    statistics: Mapping[str, LayerStatistics]  # from `calibrate`; `inputs` make up for any that are missing
    budget: Budget | None
    threads: int

    def under(self, prefix: str) -> "Request":
        """Return the request for one graph of a pair."""
        return replace(
            self,
            exact=under(prefix, self.exact),
            exact_nodes=under(prefix, self.exact_nodes),
            statistics=under(prefix, self.statistics),
        )


@dataclass(frozen=True)
class Lowered:
    model: onnx.ModelProto
    layers: list[LayerChoice]
    float32_nodes: list[Float32Node] = field(default_factory=list)
    uncalibrated: list[str] = field(default_factory=list)  # the weights that were rounded with no statistics
    run: Run | None = None  # without inputs, only its times and any overflow mean anything
