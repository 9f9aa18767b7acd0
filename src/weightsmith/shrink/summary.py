"""What inspecting finds: the range, spread and special values of a tensor, and the cost of a layer."""

import math
from dataclasses import dataclass

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.strided import stored_order, transpose
from weightsmith.core.tensor import Tensor

_BLOCK = 1 << 16  # the float64 temporaries of a block stay in the cache


@dataclass(frozen=True, kw_only=True)
class ValueSummary:
    """The first four are of the finite values, if there are any. Complex values count by magnitude."""

    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    zeros: int
    nans: int
    infinities: int


@dataclass(frozen=True, kw_only=True)
class Port:
    """An input or an output of a graph."""

    name: str
    dtype: str
    shape: list[int | str] | None  # a free axis has its name, or "?"


@dataclass(frozen=True, kw_only=True)
class Interface:
    inputs: list[Port]
    outputs: list[Port]
    opsets: dict[str, int]  # by domain


@dataclass(frozen=True, kw_only=True)
class LayerCost:
    """The multiply-accumulates of one node of a graph."""

    name: str
    operator: str
    output_shape: list[int | None] | None
    macs: int | None  # None if it depends on a length that is unknown, or on a branch or loop


def summarise(tensor: Tensor) -> ValueSummary:
    low, high = math.inf, -math.inf
    mean = std = 0.0
    count = zeros = nans = 0
    chunks = transpose(tensor, stored_order(tensor)).chunks()
    blocks = (chunk[n : n + _BLOCK] for chunk in chunks for n in range(0, chunk.size, _BLOCK))
    with np.errstate(all="ignore"):
        for block in blocks:
            values = (np.abs(block) if block.dtype.kind == "c" else block).astype(np.float64)
            zeros += int(np.count_nonzero(values == 0))
            if not (finite := np.isfinite(values)).all():
                nans += int(np.count_nonzero(np.isnan(values)))
                values = values[finite]
            if values.size:
                exact = block if block.dtype.kind in "iu" else values  # float64 cannot hold every int64
                least, most = exact.min().item(), exact.max().item()
                low, high = min(low, least), max(high, most)
                count += values.size
                mean, std = _pool((mean, std), _moments(values, max(-least, most)), values.size / count)
    return ValueSummary(
        min=low if count else None,
        max=high if count else None,
        mean=mean if count else None,
        std=std if count else None,
        zeros=zeros,
        nans=nans,
        infinities=tensor.size - count - nans,
    )


def _moments(values: Array, largest: float) -> tuple[float, float]:
    """Return the mean and standard deviation, scaled on the way so that no sum overflows."""
    scale = math.ldexp(0.5, math.frexp(largest)[1])
    scaled = values / scale
    return scale * float(scaled.mean()), scale * float(scaled.std())


def _pool(old: tuple[float, float], new: tuple[float, float], share: float) -> tuple[float, float]:
    """Return the moments of two groups together, of which the new one is this `share`."""
    rest = 1 - share
    weight = math.sqrt(rest * share)
    between = weight * new[0] - weight * old[0]
    return rest * old[0] + share * new[0], math.hypot(
        math.sqrt(rest) * old[1], math.sqrt(share) * new[1], between
    )
