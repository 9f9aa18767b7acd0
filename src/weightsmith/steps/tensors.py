"""A caller's arrays and torch tensors as ours, without importing torch for a caller who has none."""

import sys
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import is_supported
from weightsmith.core.errors import InputError
from weightsmith.core.tensor import ArrayTensor, Tensor


def _is_torch(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def without_torch(name: str, value: Any) -> Any:
    """Return a torch tensor as a NumPy array, and anything else as it is."""
    if not _is_torch(value):
        return value
    from weightsmith.torch.tensors import to_numpy

    return to_numpy(name, value)


def checkpoint_of(values: Mapping[str, Any], metadata: Mapping[str, str] | None) -> Checkpoint:
    """Return a checkpoint in which the names of one and the same value are tied."""
    tensors: dict[str, Tensor] = {}
    aliases: dict[str, str] = {}
    first_names: dict[Hashable, str] = {}
    for name, value in list(values.items()):  # the list keeps each value alive, and so its id its own
        if not isinstance(name, str):
            raise InputError(f"A tensor's name must be a string, and {name!r} is not.")
        first = first_names.setdefault(_identity(value), name)
        if first == name:
            tensors[name] = _as_tensor(name, value)
        else:
            tensors[name], aliases[name] = tensors[first], first
    return Checkpoint(tensors, metadata, aliases)


def _identity(value: Any) -> Hashable:
    """`state_dict` gives each name of a tied weight its own object, so torch's ties show only in memory."""
    if _is_torch(value) and str(value.layout) == "torch.strided" and value.numel() and not value.is_quantized:
        view = value.dtype, value.shape, value.stride(), value.is_conj(), value.is_neg()
        return value.device, value.data_ptr() or id(value), view
    return id(value)


def _as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    value = without_torch(name, value)
    if not isinstance(value, np.ndarray | np.generic):
        raise InputError(f"{name!r} is a {type(value).__name__}. Give a NumPy array or a torch tensor.")
    tensor = ArrayTensor(np.asarray(value))
    if not is_supported(tensor.dtype):
        raise InputError(
            f"{name!r} has the dtype {value.dtype}, which no weight format holds. Cast it first."
        )
    return tensor
