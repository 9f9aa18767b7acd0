"""What packing reports."""

from dataclasses import dataclass, field

from weightsmith.core.report import LossyReport
from weightsmith.evaluation.outputs import Run
from weightsmith.steps.losses import Loss, TensorLoss


@dataclass(frozen=True, kw_only=True)
class PackedFile:
    path: str
    format: str | None  # None for a file that holds no weights, and went through zstd
    source_bytes: int
    stored_bytes: int


@dataclass(frozen=True, kw_only=True)
class PackedTensor:
    file: str
    name: str
    source_bytes: int
    stored_bytes: int  # 0 for a repeat of another


@dataclass(frozen=True, kw_only=True)
class BaseUse:
    location: str
    depth: int  # the links in the chain, 1 if the base has no base
    matched: int
    unmatched: int  # tensors that were coded alone


@dataclass(frozen=True, kw_only=True)
class LossyPacking:
    values: int  # the model's floating-point values, ties once, without optimiser state
    bits_per_value: float  # of `model_bytes`
    model_bytes: int  # all of the archive but the next two
    optimizer_bytes: int
    companion_bytes: int
    error: Loss  # over all the tensors that were rounded
    tensors: list[TensorLoss]
    left: dict[str, str]  # why each other tensor is exact
    hurt: dict[str, str] = field(default_factory=dict)  # what happened to each tensor that was badly hurt


@dataclass(frozen=True, kw_only=True)
class OptimizerPacking:
    values: int  # of the moments that were rounded
    bits_per_value: float
    stored_bytes: int
    second_moment_error: float  # relative, at most
    first_moment_step: float  # over the root of the second moment
    rounded: list[str]
    left: dict[str, str]  # why each other tensor of the state is exact


@dataclass(frozen=True, kw_only=True)
class BudgetTry:
    output_bytes: int
    bits_per_value: float
    spent: float


@dataclass(frozen=True, kw_only=True)
class BudgetSearch:
    spent: float  # the share of the budget that the archive uses
    run: Run  # the source as A, and the archive as B
    tried: list[BudgetTry]


@dataclass(frozen=True, kw_only=True)
class PackReport(LossyReport):
    source: str
    output: str
    lossy: bool
    source_bytes: int
    output_bytes: int
    files: list[PackedFile]
    tensors: list[PackedTensor]
    repeats: int
    base: BaseUse | None
    rounding: LossyPacking | None
    optimizer: OptimizerPacking | None = None
    calibration: str | None
    uncalibrated: dict[str, str]  # why each of these was rounded without the statistics
    budget: str | None
    search: BudgetSearch | None
