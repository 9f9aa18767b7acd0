"""One block of a tensor to bytes and back, by the tensor's codec."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from weightsmith.archive.bases import Reference
from weightsmith.archive.index import Codec, CodedTensor
from weightsmith.codecs.blocks import block_layout, coded_as
from weightsmith.codecs.grid import Snapped, encode_snapped, read_snapped
from weightsmith.codecs.gridded import GridTensor
from weightsmith.codecs.guided import Guided, GuidedTensor, encode_guided, read_guided
from weightsmith.codecs.lossless import decode_any, encode_smallest, packing_of
from weightsmith.codecs.records import Record
from weightsmith.core.blob import Blob
from weightsmith.core.dtypes import Array, DType
from weightsmith.core.tensor import ComputedTensor, StoredTensor, Tensor

Held: TypeAlias = Array | Snapped | Guided  # what a block of each codec holds


class RecordTensor(StoredTensor):
    """A stored tensor, and the records that its rows are made of, if its format says."""

    def __init__(
        self, blob: Blob, offset: int, dtype: DType, shape: Iterable[int], record: Record | None
    ) -> None:
        super().__init__(blob, offset, dtype, shape)
        self.record = record


def record_of(tensor: Tensor) -> Record | None:
    return (tensor.record if isinstance(tensor, RecordTensor) else None) or packing_of(tensor)


def as_real(tensor: Tensor) -> Tensor:
    """Return the tensor as it is coded: a complex number is a pair of floats."""
    dtype, shape = coded_as(tensor.dtype, tensor.shape)
    if dtype == tensor.dtype:
        return tensor

    def read(start: int, stop: int) -> Array:
        return tensor.read(start // 2, (stop + 1) // 2).view(dtype)[start % 2 :][: stop - start]

    return ComputedTensor(dtype, shape, read)


def block_ranges(tensor: Tensor) -> list[tuple[int, int]]:
    step = block_layout(tensor.shape)[0]
    return [(start, min(start + step, tensor.size)) for start in range(0, tensor.size, step)]


def codec_of(tensor: Tensor) -> Codec:
    if isinstance(tensor, GuidedTensor):
        return Codec.GUIDED
    return Codec.GRID if isinstance(tensor, GridTensor) else Codec.LOSSLESS


def encode_range(
    tensor: Tensor,
    start: int,
    stop: int,
    base: Reference | None,
    use_golomb: bool,
    record: Record | None = None,
) -> tuple[bytes, Held]:
    """Return a block of a real tensor, and what it holds."""
    predictor = base.read(tensor.dtype, start, stop) if base else None
    if isinstance(tensor, GuidedTensor):
        guided = tensor.guided(start, stop)
        return encode_guided(guided, predictor, use_golomb=use_golomb), guided
    if isinstance(tensor, GridTensor):
        snapped = tensor.snapped(start, stop)
        return encode_snapped(snapped, predictor, use_golomb=use_golomb), snapped
    values = tensor.read(start, stop)
    return encode_smallest(values, block_layout(tensor.shape)[1], predictor, record), values


def decode_range(
    data: Array,
    entry: CodedTensor,
    start: int,
    stop: int,
    base: Reference | None,
    guide: Array | None,
    room: Array | None,
) -> Held:
    """Decode a block. A lossless one goes into the first bytes of `room`, if there is one."""
    predictor = base.read(entry.dtype, start, stop) if base else None
    row_length = block_layout(entry.shape)[1]
    if guide is not None:
        return read_guided(data, guide, row_length, predictor)
    if entry.codec is Codec.GRID:
        return read_snapped(data, entry.dtype, stop - start, row_length, predictor)
    size = (stop - start) * entry.dtype.itemsize
    values = (np.empty(size, np.uint8) if room is None else room[:size]).view(entry.dtype)
    return decode_any(values, data, row_length, predictor, entry.record)


def values_of(held: Held) -> Array:
    return held.values() if isinstance(held, Snapped | Guided) else held
