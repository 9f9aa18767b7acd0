"""Blocks that follow one another in both a file and its archive, and so decode in one read and one call."""

import bisect
from collections.abc import Iterable

import numpy as np

from weightsmith.archive.index import Codec, CodedTensor
from weightsmith.codecs.blocks import block_layout
from weightsmith.core.blob import CHUNK_BYTES
from weightsmith.core.dtypes import Array


class Stretches:
    """Of the tensors that the native coder decodes by itself: lossless, with no base and no records."""

    def __init__(self, tensors: Iterable[CodedTensor]) -> None:
        self._starts: list[int] = []  # of each block, in the file
        self._stops: list[int] = []
        self._breaks: list[int] = []  # where in those lists each stretch begins
        self._blocks: list[int] = []
        shapes: list[tuple[int, int, int]] = []  # bytes, width and row length
        for tensor in tensors:
            if tensor.codec is not Codec.LOSSLESS or tensor.base or tensor.record:
                continue
            if not shapes or (self._stops[-1], self._blocks[-1] + 1) != (tensor.offset, tensor.first_block):
                self._breaks.append(len(shapes))
            width, (values, row_length) = tensor.dtype.itemsize, block_layout(tensor.shape)
            end = tensor.offset + tensor.size
            for block, start in enumerate(range(tensor.offset, end, values * width), tensor.first_block):
                self._starts.append(start)
                self._stops.append(stop := min(end, start + values * width))
                self._blocks.append(block)
                shapes.append((stop - start, width, row_length))
        self._breaks.append(len(shapes))
        self._shapes = np.array(shapes, np.uint32)

    def within(self, start: int, stop: int) -> tuple[int, Array, int] | None:
        """Return the first number, the shapes and the size of the whole blocks from exactly `start`."""
        first = bisect.bisect_left(self._starts, start)
        if first == len(self._starts) or self._starts[first] != start or self._stops[first] > stop:
            return None
        end = self._breaks[bisect.bisect_right(self._breaks, first)]
        last = bisect.bisect_right(self._stops, min(stop, start + CHUNK_BYTES), first + 1, end)
        return self._blocks[first], self._shapes[first:last], self._stops[last - 1] - start
