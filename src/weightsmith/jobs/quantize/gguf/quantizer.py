"""A model's matrices, from their profiles to their blocks. One is in memory at a time, for each thread."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from weightsmith.core.dtypes import Array, as_float32
from weightsmith.core.errors import InputError
from weightsmith.core.parallel import matrix_map, ordered_map
from weightsmith.core.progress import progress
from weightsmith.core.tensor import ArrayTensor, ComputedTensor, Tensor
from weightsmith.formats.gguf.blocks import BlockType
from weightsmith.formats.gguf.conversion import Conversion
from weightsmith.shrink.allocation import Ladder, Rung
from weightsmith.shrink.blocks import round_blocks
from weightsmith.shrink.data_free_grid import relative_steps
from weightsmith.shrink.profile import Profile
from weightsmith.shrink.statistics import LayerStatistics
from weightsmith.storage.spill import Spill

T = TypeVar("T")

_LARGEST_WEIGHT = 60_000  # so that any block's scale and offset are float16


@dataclass(frozen=True)
class Matrix:
    """A tensor, or one expert of a stack."""

    name: str
    expert: int
    outputs: int
    inputs: int


class Quantizer:
    """Rounds the tensors `names`."""

    def __init__(
        self,
        conversion: Conversion,
        names: Sequence[str],
        statistics: Mapping[str, LayerStatistics],
        threads: int,
    ) -> None:
        self.conversion, self._statistics, self._threads = conversion, statistics, threads
        tensors = {name: conversion.tensors[name].tensor for name in names}
        self.matrices = {
            name: [
                Matrix(name, expert, *tensor.shape[-2:]) for expert in range(int(np.prod(tensor.shape[:-2])))
            ]
            for name, tensor in tensors.items()
        }
        self._blocks: dict[tuple[Matrix, str], Tensor] = {}
        self._spill = Spill()
        steps = dict(zip(names, relative_steps(list(tensors.items())), strict=True))
        self._profiles = dict(
            self._map(
                "Measuring",
                lambda matrix: Profile.of(*self._read(matrix), steps[matrix.name] ** -2),
                [matrix for each in self.matrices.values() for matrix in each],
            )
        )

    def ladders(self, types: Mapping[str, Sequence[BlockType]]) -> dict[str, Ladder[BlockType]]:
        """The harm that is expected of each tensor in each of its types."""

        def ladder(name: str) -> Ladder[BlockType]:
            profiles = [self._profiles[each] for each in self.matrices[name]]
            rungs = [Rung(t, t.bits, sum(each.harm(t.format) for each in profiles)) for t in types[name]]
            return Ladder(rungs, self.conversion.tensors[name].tensor.size)

        return dict(zip(types, ordered_map(ladder, types, self._threads), strict=True))

    def round(self, types: Mapping[str, BlockType]) -> None:
        """Blocks are kept on disk, so a second choice of types rounds only what differs."""

        def blocks_of(matrix: Matrix) -> Tensor:
            (weights, statistics), type = self._read(matrix), types[matrix.name]
            codes = round_blocks(weights[None], type.format, statistics)
            return self._spill.keep(type.pack(codes).reshape(matrix.outputs, -1))

        todo = [
            each
            for name, type in types.items()
            for each in self.matrices[name]
            if (each, type.name) not in self._blocks
        ]
        for matrix, blocks in self._map("Rounding", blocks_of, todo):
            self._blocks[matrix, types[matrix.name].name] = blocks

    def blocks(self, matrix: Matrix, type: BlockType) -> Tensor:
        """uint8 [outputs, bytes], once they have been rounded."""
        return self._blocks[matrix, type.name]

    def _read(self, matrix: Matrix) -> tuple[Array, LayerStatistics | None]:
        converted, size = self.conversion.tensors[matrix.name], matrix.outputs * matrix.inputs
        whole, first = converted.tensor, matrix.expert * size
        part = ComputedTensor(
            whole.dtype, (matrix.outputs, matrix.inputs), lambda a, b: whole.read(first + a, first + b)
        )
        part.chunk_bytes = whole.chunk_bytes
        weights = part.numpy()
        source, group = converted.source_of(matrix.expert)
        if not all(
            np.abs(as_float32(each)).max() <= _LARGEST_WEIGHT for each in ArrayTensor(weights).chunks()
        ):
            raise InputError(
                f"Tensor {source!r} holds NaN, or a weight beyond ±{_LARGEST_WEIGHT:,}, which GGUF's "
                "float16 scales may not reach. Repair it, or leave it in floats with --exclude."
            )
        if source not in self._statistics:
            return weights, None
        rows = np.arange(matrix.outputs) if converted.rows is None else converted.rows
        return weights, self._statistics[source].of_rows(group, rows)

    def _map(
        self, activity: str, work: Callable[[Matrix], T], matrices: Sequence[Matrix]
    ) -> Iterator[tuple[Matrix, T]]:
        sizes = [matrix.outputs * matrix.inputs for matrix in matrices]
        largest = max((4 * each.outputs * each.inputs + 12 * each.inputs**2 for each in matrices), default=0)
        results = matrix_map(work, matrices, self._threads, largest)
        with progress(activity, sum(sizes)) as advance:
            for matrix, size, result in zip(matrices, sizes, results, strict=True):
                advance(size)
                yield matrix, result
