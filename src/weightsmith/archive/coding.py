"""One block of a tensor to bytes and back, by the tensor's codec."""

from collections.abc import Callable

from weightsmith.archive.bases import Reference
from weightsmith.archive.index import Codec, TensorEntry
from weightsmith.codecs.blocks import block_layout, coded_as, decode_block, encode_block
from weightsmith.codecs.grid import decode_snapped, encode_snapped
from weightsmith.codecs.gridded import GridTensor
from weightsmith.core.dtypes import Array
from weightsmith.core.tensor import ComputedTensor, Tensor


def as_real(tensor: Tensor) -> Tensor:
    """The tensor as it is coded: a complex number is a pair of floats."""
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
    return Codec.GRID if isinstance(tensor, GridTensor) else Codec.LOSSLESS


def encode_range(
    tensor: Tensor, start: int, stop: int, base: Reference | None, use_golomb: bool
) -> tuple[bytes, Callable[[], Array]]:
    """A block of a real tensor, and a way to get the values that it decodes to."""
    predictor = base.read(tensor.dtype, start, stop) if base else None
    if isinstance(tensor, GridTensor):
        snapped = tensor.snapped(start, stop)
        return encode_snapped(snapped, predictor, use_golomb=use_golomb), snapped.values
    values = tensor.read(start, stop)
    return encode_block(values, block_layout(tensor.shape)[1], predictor), lambda: values


def decode_range(data: Array, entry: TensorEntry, start: int, stop: int, base: Reference | None) -> Array:
    predictor = base.read(entry.dtype, start, stop) if base else None
    decode = decode_snapped if entry.codec is Codec.GRID else decode_block
    return decode(data, entry.dtype, stop - start, block_layout(entry.shape)[1], predictor)
