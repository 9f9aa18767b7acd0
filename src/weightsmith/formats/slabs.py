"""Writing a large transposed view in C order, at a cost in proportion to its size."""

from collections.abc import Iterator

from weightsmith.core.dtypes import Array, bits_of
from weightsmith.core.errors import OutputError
from weightsmith.core.joined import JoinedTensor
from weightsmith.core.strided import StridedTensor, extent, stored_order
from weightsmith.core.tensor import MappedTensor, StoredTensor, Tensor
from weightsmith.storage.spill import Spill

_MOST_PASSES = 2  # as cheap as going by way of a temporary file


def ordered_chunks(tensor: Tensor) -> Iterator[Array]:
    """Yield all the elements, in flat arrays that fill whole bytes.

    Each chunk of a transposed view passes over all that lies beneath it. So a large one is cut into slabs
    that lie together in its file, and each is transposed once, into a temporary file.
    """
    if isinstance(tensor, MappedTensor) and bits_of(tensor.dtype) >= 8:
        yield from map(tensor.function, ordered_chunks(tensor.source))
    elif isinstance(tensor, StridedTensor) and _is_costly(tensor):
        axis = next(axis for axis in stored_order(tensor) if tensor.shape[axis] > 1)
        step = max(1, tensor.shape[axis] * tensor.chunk_bytes // tensor.nbytes)
        slabs = [tensor.narrowed(axis, start, step) for start in range(0, tensor.shape[axis], step)]
        if all(length == 1 for length in tensor.shape[:axis]):
            for slab in slabs:
                yield from ordered_chunks(slab)
        else:
            yield from _reordered(tensor, slabs, axis).chunks()
    else:
        yield from tensor.chunks(multiple_of=8)


def _is_costly(tensor: StridedTensor) -> bool:
    size = min(tensor.size, extent(tensor.shape, tensor.strides))  # a view may repeat its values
    is_large = size * tensor.dtype.itemsize > _MOST_PASSES * tensor.chunk_bytes
    is_transposed = stored_order(tensor) != list(range(tensor.ndim))
    return is_transposed and bits_of(tensor.dtype) >= 8 and is_large


def _reordered(tensor: Tensor, slabs: list[StridedTensor], axis: int) -> Tensor:
    spill, kept = Spill(), []
    try:
        for slab in slabs:
            offset = spill.size
            for chunk in ordered_chunks(slab):
                spill.keep(chunk)
            kept.append(StoredTensor(spill, offset, slab.dtype, slab.shape))
    except OutputError:
        return tensor  # with no room, the slow way still serves
    joined = JoinedTensor(kept, axis)
    joined.chunk_bytes = tensor.chunk_bytes // 4  # each read touches every slab, and is copied twice
    return joined
