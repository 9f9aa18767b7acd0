"""Writing tensors from Python."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import is_supported
from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.tensor import ArrayTensor, Tensor
from weightsmith.jobs.destination import Destination
from weightsmith.jobs.torch_values import is_torch, without_torch
from weightsmith.storage.locations import Location


def save(
    tensors: Mapping[str, Any],
    dst: Location,
    *,
    metadata: Mapping[str, str] | None = None,
    format: str | None = None,
    max_shard_size: int | str | None = None,
    force: bool = False,
    threads: int | None = None,
) -> None:
    """Write NumPy arrays, torch tensors or a `Checkpoint` in the format that the suffix of `dst` names.

    One array under two names is a tie, and so are torch tensors that view the same memory alike.
    """
    if not isinstance(tensors, Mapping):
        raise UsageError(f"save takes a mapping from names to tensors, not a {type(tensors).__name__}.")
    destination = Destination.of(dst, format, max_shard_size, force)
    if metadata and destination.format.name != "safetensors":
        raise UsageError(f"{destination.format.name} files hold no metadata. Write safetensors to keep it.")
    for key, value in (metadata or {}).items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise UsageError(f"Metadata maps strings to strings, so it cannot hold {key!r}: {value!r}.")
    if isinstance(tensors, Checkpoint):
        checkpoint = Checkpoint(tensors, tensors.metadata if metadata is None else metadata, tensors.aliases)
    else:
        checkpoint = checkpoint_of(tensors, metadata)
    destination.write(checkpoint, threads)


def checkpoint_of(values: Mapping[str, Any], metadata: Mapping[str, str] | None) -> Checkpoint:
    """A checkpoint in which the names of one and the same value are tied."""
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
    if is_torch(value) and str(value.layout) == "torch.strided" and value.numel() and not value.is_quantized:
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
