"""What the quantiser takes and gives: named matrices with the schemes that they may take, and their codes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DTYPES, Array
from weightsmith.core.tensor import Tensor
from weightsmith.quant.schemes.scheme import Quantized, Scheme


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight as its runtime multiplies by it, and where in the checkpoint it comes from."""

    weights: Tensor  # [outputs, inputs]
    source: str  # the tensor's name, which is also that of its statistics
    expert: int = 0  # its place, if that tensor is a stack
    rows: Array | None = None  # row i is the source's output rows[i]; None if they are the same
    is_transposed: bool = False  # the source is [inputs, outputs]
    importance: float = 1.0  # what its relative error counts for, if it has no statistics
    input_power: Array | None = None  # [inputs]: the diagonal of its Hessian, if that is all that is known
    columns: Array | None = None  # as `rows`, for the inputs

    @property
    def source_rows(self) -> Array:
        return np.arange(self.weights.shape[0]) if self.rows is None else self.rows


@dataclass(frozen=True)
class MatrixSet:
    """Matrices that must take the same scheme, as a stack of experts must, and the schemes that they may."""

    matrices: Sequence[Matrix]
    schemes: Sequence[Scheme]  # from the fewest bits
    is_unmeasured: bool = False  # data reached others and not these, so their loss cannot be estimated

    @property
    def size(self) -> int:
        return sum(matrix.weights.size for matrix in self.matrices)


@dataclass(frozen=True)
class QuantizedModel:
    """The scheme of each set of matrices, and for each matrix a function that reads its codes from disk."""

    schemes: Mapping[str, Scheme]
    codes: Mapping[Matrix, Callable[[], Quantized]]
    bits: float  # for each weight that was rounded
    refitted: Collection[str] = ()  # the sets whose weights were corrected before they were rounded

    def dequantized(self, original: Checkpoint) -> Checkpoint:
        """Return the checkpoint with the rounded weights in their places, for an engine to run."""
        parts: defaultdict[str, dict[Matrix, Callable[[], Quantized]]] = defaultdict(dict)
        for matrix, codes in self.codes.items():
            parts[original.aliases.get(matrix.source, matrix.source)][matrix] = codes
        tensors = original.distinct() | {
            name: _Dequantized(original[name], own) for name, own in parts.items()
        }
        named = {name: tensors[original.aliases.get(name, name)] for name in original}
        return Checkpoint(named, original.metadata, original.aliases)


class _Dequantized(Tensor):
    """A tensor of which some matrices or rows were rounded. It is made whole each time that it is read."""

    def __init__(self, source: Tensor, codes: Mapping[Matrix, Callable[[], Quantized]]) -> None:
        super().__init__(DTYPES["float32"], source.shape)
        self._source, self._codes = source, codes

    def read(self, start: int, stop: int) -> Array:
        return self.numpy().reshape(-1)[start:stop] if start < stop else np.empty(0, self.dtype)

    def numpy(self) -> Array:
        values = np.empty(self.size, self.dtype)
        for start, stop in self._source.ranges():
            values[start:stop] = self._source.read(start, stop)
        stack = values.reshape(-1, *self.shape[-2:])
        for matrix, codes in self._codes.items():
            target = stack[matrix.expert].T if matrix.is_transposed else stack[matrix.expert]
            back = slice(None) if matrix.columns is None else np.argsort(matrix.columns)
            for rows, part in codes().in_bands():
                target[matrix.source_rows[rows]] = part.values()[0][:, back]
        return values.reshape(self.shape)
