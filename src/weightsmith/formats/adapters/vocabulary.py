"""A vocabulary that an adapter has resized."""

from collections.abc import Mapping

import numpy as np

from weightsmith.core.errors import InputError
from weightsmith.core.joined import JoinedTensor
from weightsmith.core.roles import role_of
from weightsmith.core.strided import contiguous_view
from weightsmith.core.tensor import ArrayTensor, Role, Tensor
from weightsmith.formats.adapters.heads import is_language_head
from weightsmith.formats.adapters.settings import AdapterConfig

_LOGITS_BIAS = "final_logits_bias"  # of BART and its like: a buffer, which PEFT does not save


def resized_vocabulary(
    before: Mapping[str, Tensor], after: Mapping[str, Tensor], size: int | None, settings: AdapterConfig
) -> int | None:
    """Return the new size of the vocabulary, if it has one. Raises unless all its tables have that."""
    sizes = {name: after[name].shape[0] for name, each in before.items() if each.shape[:1] == (size,)}
    new = next((rows for rows in sizes.values() if rows != size), None)
    for name, rows in sizes.items() if new else ():
        if rows != new and (role_of(name, before[name]) is Role.EMBEDDING or is_language_head(name)):
            raise InputError(
                f"The adapter of {settings.label} is for {new:,} tokens, and has no rows for the new ones "
                f"in {name!r}. Save it again, with save_embedding_layers=True."
            )
    return new


def resized_buffers(tensors: Mapping[str, Tensor], size: int) -> dict[str, Tensor]:
    """Return those that transformers cuts, or fills with zeros, as it resizes a vocabulary."""
    if (bias := tensors.get(_LOGITS_BIAS)) is None:
        return {}
    padded = JoinedTensor([bias, ArrayTensor(np.zeros((1, size), bias.dtype))], 1)
    return {_LOGITS_BIAS: contiguous_view(padded, (1, size))}
