"""What every lossy report says: the error of each tensor, worst first, and what was left exact."""

from collections.abc import Mapping
from dataclasses import dataclass

from weightsmith.core.dtypes import name_of
from weightsmith.core.tensor import Tensor
from weightsmith.shrink.error import Error


@dataclass(frozen=True, kw_only=True)
class Loss:
    """How far some values moved. `relative_error` is the RMS error over the RMS of the values."""

    values: int
    max_error: float
    rms_error: float
    relative_error: float

    @staticmethod
    def of(error: Error) -> "Loss":
        return Loss(
            values=error.count,
            max_error=error.max_abs,
            rms_error=error.rms,
            relative_error=error.relative_error,
        )


@dataclass(frozen=True, kw_only=True)
class TensorLoss(Loss):
    name: str
    dtype: str
    shape: list[int]


def tensor_losses(tensors: Mapping[str, Tensor], errors: Mapping[str, Error]) -> list[TensorLoss]:
    """Return a row for each of `errors`, the largest relative error first."""
    rows = [
        TensorLoss(
            name=name,
            dtype=name_of(tensors[name].dtype),
            shape=list(tensors[name].shape),
            **vars(Loss.of(error)),
        )
        for name, error in errors.items()
    ]
    return sorted(rows, key=lambda row: (-row.relative_error, -row.max_error))


def total_loss(errors: Mapping[str, Error]) -> Loss:
    return Loss.of(sum(errors.values(), Error()))
