"""From the chunks that ranks saved to a whole tensor, and back."""

from collections.abc import Sequence

import numpy as np

from weightsmith.core.dtypes import DType
from weightsmith.core.joined import Chunk, MisfitError, Window, assemble
from weightsmith.core.tensor import ArrayTensor, Tensor
from weightsmith.formats.model import UnreadableTensor


def joined(
    label: str, name: str, dtype: DType, shape: tuple[int, ...], chunks: Sequence[Chunk], flaws: list[str]
) -> Tensor:
    """Join chunks into one tensor, taking the first of any replicas. If they do not fit, add to `flaws`."""
    distinct = {(chunk.offsets, chunk.tensor.shape): chunk for chunk in reversed(chunks) if chunk.tensor.size}
    try:
        if any(chunk.tensor.dtype != dtype for chunk in distinct.values()):
            raise MisfitError("differ in their dtypes")
        return ArrayTensor(np.empty(shape, dtype)) if 0 in shape else assemble(shape, [*distinct.values()])
    except MisfitError as error:
        flaws.append(
            f"{label}: the chunks of {name!r} {error}. A rank's file is missing, or is from another save."
        )
        return UnreadableTensor(dtype, shape, flaws[-1])


def share_of(change: Tensor, chunk: Chunk) -> Tensor:
    """Return the part of a changed tensor that belongs in a chunk."""
    return change if chunk.tensor.shape == change.shape else Window(change, chunk.offsets, chunk.tensor.shape)
