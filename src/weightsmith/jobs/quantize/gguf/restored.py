"""The rounded weights back in the source's own names and layouts, so that transformers can run them."""

from collections import defaultdict
from collections.abc import Mapping

import gguf
import numpy as np

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DTYPES, Array
from weightsmith.core.tensor import Tensor
from weightsmith.formats.gguf.blocks import BlockType
from weightsmith.jobs.quantize.gguf.quantizer import Matrix, Quantizer


def restored(original: Checkpoint, quantizer: Quantizer, types: Mapping[str, BlockType]) -> Checkpoint:
    """The blocks are decoded by the gguf package."""
    parts: dict[str, list[Matrix]] = defaultdict(list)
    for name in types:
        for matrix in quantizer.matrices[name]:
            source, _ = quantizer.conversion.tensors[name].source_of(matrix.expert)
            parts[original.aliases.get(source, source)].append(matrix)
    tensors = original.distinct() | {
        source: _Restored(original[source], matrices, quantizer, types) for source, matrices in parts.items()
    }
    return Checkpoint(
        {name: tensors[original.aliases.get(name, name)] for name in original},
        original.metadata,
        original.aliases,
    )


class _Restored(Tensor):
    """It is made whole each time, as a model reads it."""

    def __init__(
        self, source: Tensor, matrices: list[Matrix], quantizer: Quantizer, types: Mapping[str, BlockType]
    ) -> None:
        super().__init__(DTYPES["float32"], source.shape)
        self._source, self._matrices, self._quantizer, self._types = source, matrices, quantizer, types

    def read(self, start: int, stop: int) -> Array:
        return self.numpy().reshape(-1)[start:stop] if start < stop else np.empty(0, self.dtype)

    def numpy(self) -> Array:
        values = np.empty(self.size, self.dtype)
        for start, stop in self._source.ranges():  # for any rows that are left out, or stay floats
            values[start:stop] = self._source.read(start, stop)
        stack = values.reshape(-1, *self.shape[-2:])
        for matrix in self._matrices:
            quantizer, type = self._quantizer, self._types[matrix.name]
            converted, blocks = quantizer.conversion.tensors[matrix.name], quantizer.blocks(matrix, type)
            target = stack[converted.source_of(matrix.expert)[1]]
            target = target.T if converted.is_transposed else target
            places = np.arange(matrix.outputs) if converted.rows is None else converted.rows
            width = blocks.shape[1]
            for start, stop in blocks.ranges(width):
                rows = slice(start // width, stop // width)
                target[places[rows]] = gguf.dequantize(blocks.read(start, stop).reshape(-1, width), type.id)
        return values.reshape(self.shape)
