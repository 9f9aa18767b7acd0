"""Splitting and joining lazy tensors along an axis, in bounded memory."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from weightsmith.core.dtypes import DTYPES, Array, as_float32
from weightsmith.core.strided import StridedTensor, contiguous_strides, contiguous_view
from weightsmith.core.tensor import Tensor, Usage, map_values


class Chunk(NamedTuple):
    """A box of a larger tensor, and where it starts along each axis."""

    offsets: tuple[int, ...]
    tensor: Tensor


class MisfitError(ValueError):
    """Chunks do not make up a whole. The message says how, and can follow the words "its chunks"."""


class Window(StridedTensor):
    """The box of `source` that starts at `offsets`."""

    def __init__(self, source: Tensor, offsets: tuple[int, ...], shape: tuple[int, ...]) -> None:
        strides = contiguous_strides(source.shape)
        super().__init__(source, sum(n * s for n, s in zip(offsets, strides, strict=True)), shape, strides)
        self.source, self.offsets = source, offsets


def assemble(shape: tuple[int, ...], chunks: Sequence[Chunk]) -> Tensor:
    """Return the tensor that the chunks tile. They agree in dtype, and at least one is not empty."""
    for offsets, tensor in chunks:
        spans = zip(offsets, tensor.shape, shape, strict=False)
        is_alike = len(offsets) == tensor.ndim == len(shape)
        if not is_alike or (tensor.size and any(start + n > most for start, n, most in spans)):
            raise MisfitError(f"reach outside its shape, {list(shape)}")
    if (size := sum(chunk.tensor.size for chunk in chunks)) != math.prod(shape):
        fault = "overlap" if size > math.prod(shape) else "leave a gap"
        raise MisfitError(f"{fault}: they hold {size:,} values, and it has {math.prod(shape):,}")
    return _assembled(shape, [chunk for chunk in chunks if chunk.tensor.size], 0)


def _assembled(shape: tuple[int, ...], chunks: list[Chunk], axis: int) -> Tensor:
    """Join chunks that have one extent along the axes before `axis`."""
    if not chunks or (axis == len(shape) and len(chunks) > 1):
        raise MisfitError("overlap, and leave a gap")
    if axis == len(shape):
        return chunks[0].tensor
    spans = [(offsets[axis], offsets[axis] + tensor.shape[axis]) for offsets, tensor in chunks]
    edges = sorted({0, shape[axis], *(edge for span in spans for edge in span)})
    places = {edge: place for place, edge in enumerate(edges)}
    slabs: list[list[Chunk]] = [[] for _ in edges[1:]]
    for (offsets, tensor), (first, last) in zip(chunks, spans, strict=True):
        cuts = edges[places[first] : places[last] + 1]
        parts = split(tensor, [b - a for a, b in pairwise(cuts)], axis) if len(cuts) > 2 else [tensor]
        for place, part in enumerate(parts, places[first]):
            slabs[place].append(Chunk(offsets, part))
    parts = [_assembled(shape, slab, axis + 1) for slab in slabs]
    return parts[0] if len(parts) == 1 else JoinedTensor(parts, axis)


def split(tensor: Tensor, lengths: Sequence[int], axis: int) -> list[Tensor]:
    """Return consecutive parts of `tensor`. Their `lengths` must add up to that of the axis."""
    return [
        Window(tensor, _resized((0,) * tensor.ndim, axis, start), _resized(tensor.shape, axis, length))
        for start, length in zip(accumulate(lengths, initial=0), lengths, strict=False)
    ]


class JoinedTensor(Tensor):
    """As `numpy.concatenate`. The parts must agree in dtype, and in shape but for `axis`."""

    def __init__(self, parts: Sequence[Tensor], axis: int) -> None:
        length = sum(part.shape[axis] for part in parts)
        super().__init__(parts[0].dtype, _resized(parts[0].shape, axis, length))
        self.chunk_bytes = max(part.chunk_bytes for part in parts)
        self.usage = Usage(next(filter(None, (part.usage.role for part in parts)), None))
        # With the axes before `axis` taken as rows, each part supplies a band of columns.
        self._bands = [(part, math.prod(part.shape[axis:])) for part in parts if part.size]
        self._width = math.prod(self.shape[axis:])

    def read(self, start: int, stop: int) -> Array:
        runs = []
        while start < stop:
            row, column = divmod(start, self._width)
            if rows := 0 if column else (stop - start) // self._width:
                bands = [part.read(row * n, (row + rows) * n).reshape(rows, n) for part, n in self._bands]
                runs.append(np.concatenate(bands, axis=1).reshape(-1))
                start += rows * self._width
            else:
                end = min(self._width, column + stop - start)
                runs.extend(self._within_row(row, column, end))
                start += end - column
        return runs[0] if len(runs) == 1 else np.concatenate([np.empty(0, self.dtype), *runs])

    def _within_row(self, row: int, start: int, stop: int) -> Iterator[Array]:
        for part, width in self._bands:
            if start < width and stop > 0:
                yield part.read(row * width + max(start, 0), row * width + min(stop, width))
            start, stop = start - width, stop - width


def stack(tensors: Sequence[Tensor]) -> Tensor:
    """As `numpy.stack`. Floats of several types become float32."""
    if len({each.dtype for each in tensors}) > 1:
        tensors = [map_values(each, as_float32, DTYPES["float32"]) for each in tensors]
    return contiguous_view(JoinedTensor(tensors, 0), (len(tensors), *tensors[0].shape))


def _resized(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])
