"""The tensors of a live module."""

from collections.abc import Hashable

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from weightsmith.core.errors import InputError, UsageError


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Every parameter, then every buffer. One that is tied appears under each of its names."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    tensors: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
    tensors.update(model.named_buffers(remove_duplicate=False))
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise InputError(f"{name!r} is lazy and has no shape yet. Run the model once first.")
    return tensors


def storage_of(tensor: torch.Tensor) -> StorageWeakRef | None:
    """What identifies a tensor's memory, even on the meta device, where every address is 0."""
    return StorageWeakRef(tensor.untyped_storage()) if tensor.layout == torch.strided else None


def identity_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tied tensors, even two objects over the same memory, as `a.data = b.data` makes."""
    storage = storage_of(tensor) if tensor.numel() else None
    return id(tensor) if storage is None else (storage, tensor.storage_offset(), tensor.numel())
