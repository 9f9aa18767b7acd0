"""The parts of a model: where each tensor lies in a checkpoint, and how llama.cpp wants it changed."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from gguf import MODEL_TENSOR, GGMLQuantizationType, quant_shape_to_byte_shape

from weightsmith.core.dtypes import DTYPES, Array, as_float32
from weightsmith.core.joined import split
from weightsmith.core.strided import contiguous_view
from weightsmith.core.tensor import RowTensor, Tensor, map_values, rows_of


@dataclass(frozen=True)
class Stored:
    """A tensor as it lies in a file."""

    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in weights, in NumPy's order
    chunks: Callable[[], Iterable[bytes | Array]]

    @property
    def nbytes(self) -> int:
        return math.prod(quant_shape_to_byte_shape(self.shape or (1,), self.type))


@dataclass(frozen=True)
class Converted:
    """A tensor as llama.cpp wants it: a matrix is [outputs, inputs], and experts add a first axis."""

    tensor: Tensor
    sources: tuple[str, ...]  # its names in the checkpoint: one, one for each expert, or none
    is_matrix: bool = False  # llama.cpp can run it quantised
    rows: Array | None = None  # row i is the source's output rows[i]; None if they are the same
    is_transposed: bool = False  # the source is [inputs, outputs]
    stored: Stored | None = None  # as it was, if the source is a GGUF file
    columns: Array | None = None  # as `rows`, for the inputs


# One that moves a matrix's values records how, so that its statistics can follow them.
Transform = Callable[[Converted], Converted]


@dataclass(frozen=True)
class Part:
    """One tensor of a GGUF file, and its source in the checkpoint."""

    source: str  # with {} for the number, if each of `experts` has a tensor of its own
    target: MODEL_TENSOR
    shape: tuple[int, ...]  # in the checkpoint
    transform: Transform | None = None
    suffix: str = ".weight"  # of the name in the GGUF file
    experts: int = 0
    otherwise: "Part | None" = None  # stands in if the checkpoint lacks `source`

    def within(self, prefix: str) -> "Part":
        return replace(
            self, source=prefix + self.source, otherwise=self.otherwise and self.otherwise.within(prefix)
        )


def layer(
    module: str, target: MODEL_TENSOR, *shape: int, bias: bool = False, transform: Transform | None = None
) -> list[Part]:
    """Return the parts of a linear layer or a norm: its weight, and its bias if it has one."""
    weight = Part(f"{module}.weight", target, shape, transform)
    return [weight, Part(f"{module}.bias", target, shape[:1], transform, ".bias")] if bias else [weight]


def either(parts: Iterable[Part], older: Iterable[Part]) -> Iterator[Part]:
    """Yield parts that checkpoints hold in one of two forms."""
    return (replace(part, otherwise=other) for part, other in zip(parts, older, strict=True))


def halves(source: str, targets: Iterable[MODEL_TENSOR], *shape: int) -> list[Part]:
    """Return the parts of a matrix, or a stack of them, that has the rows of one and then of the other."""
    return [Part(source, target, shape, partial(_half, half)) for half, target in enumerate(targets)]


def _half(half: int, joined: Converted) -> Converted:
    height = joined.tensor.shape[-2] // 2
    tensor = split(joined.tensor, [height, height], joined.tensor.ndim - 2)[half]
    return replace(joined, tensor=tensor, rows=half * height + np.arange(height))


def mapped(vector: Converted, function: Callable[[Array], Array]) -> Converted:
    return replace(
        vector, tensor=map_values(vector.tensor, lambda x: function(as_float32(x)), DTYPES["float32"])
    )


def plus_one(norm: Converted) -> Converted:
    """Add the 1 that transformers adds to some norms' weights as it runs."""
    return mapped(norm, lambda x: x + 1)


def squeezed(converted: Converted) -> Converted:
    shape = tuple(length for length in converted.tensor.shape if length > 1)
    return replace(converted, tensor=contiguous_view(converted.tensor, shape))


def block_of(name: str) -> int:
    """Return the number of the block that a GGUF tensor lies in, or -1."""
    return int(found[1]) if (found := re.match(r"blk\.(\d{1,9})\.", name)) else -1


def kind_of(name: str) -> str:
    """Return what a GGUF tensor's name shares with those of its like in other blocks."""
    return re.sub(r"blk\.\d+\.", "blk.", name)


def permute_rows(converted: Converted, rows: Array) -> Converted:
    """Return a matrix or a bias whose row i is its old row `rows[i]`."""
    return replace(converted, tensor=_PermutedRows(converted.tensor, rows), rows=rows)


def permute_columns(converted: Converted, columns: Array) -> Converted:
    return replace(converted, tensor=_PermutedColumns(converted.tensor, columns), columns=columns)


class _PermutedRows(RowTensor):
    _AT_ONCE = 1 << 22  # many heads, since each read also takes the rows between those that it needs

    def __init__(self, source: Tensor, order: Array) -> None:
        super().__init__(source.dtype, source.shape)
        self._source, self._order = source, order

    def rows(self, first: int, last: int) -> Array:
        wanted = self._order[first:last]
        lowest = int(wanted.min())
        return rows_of(self._source, lowest, int(wanted.max()) + 1).take(wanted - lowest, axis=0)


class _PermutedColumns(_PermutedRows):
    def rows(self, first: int, last: int) -> Array:
        return rows_of(self._source, first, last).take(self._order, axis=1)
