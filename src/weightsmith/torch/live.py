"""The tensors of a live module."""

import copy
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_all_only, tree_map_only

from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.parallel import core_count


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return every parameter, then every buffer. One that is tied appears under each of its names."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    tensors: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
    tensors.update(model.named_buffers(remove_duplicate=False))
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise InputError(f"{name!r} is lazy and has no shape yet. Run the model once first.")
    return tensors


def storage_of(tensor: torch.Tensor) -> StorageWeakRef | None:
    """Return what identifies a tensor's memory, even on the meta device, where every address is 0."""
    return StorageWeakRef(tensor.untyped_storage()) if tensor.layout == torch.strided else None


def identity_of(tensor: torch.Tensor) -> Hashable:
    """Return a key that tied tensors share, even two objects over one memory, as `a.data = b.data` makes."""
    storage = storage_of(tensor) if tensor.numel() else None
    return id(tensor) if storage is None else (storage, tensor.storage_offset(), tensor.numel())


def moved_to(model: nn.Module, inputs: Any) -> Any:
    """Move inputs to the device of the model's first tensor, if they are all on the CPU.

    Any others were placed on purpose: the lengths of padded sequences, for one, must stay on the CPU.
    """
    first = next(chain(model.parameters(), model.buffers()), None)
    if first is None or first.is_cpu or not tree_all_only(torch.Tensor, lambda each: each.is_cpu, inputs):
        return inputs
    move = cache(lambda value: value.to(first.device))  # one tensor given twice stays one
    return tree_map_only(
        (torch.Tensor, PackedSequence), move, inputs, is_leaf=lambda value: isinstance(value, PackedSequence)
    )


def isolate_attributes(module: nn.Module, undo: ExitStack) -> None:
    """Give the module copies of its containers, its tables of hooks among them, until `undo` closes."""
    state = vars(module)
    copies = {key: copy.copy(v) for key, v in state.items() if isinstance(v, dict | list | set)}
    undo.enter_context(patch.dict(state, copies))


def swap_tensor(table: Any, name: str, tensor: torch.Tensor, undo: ExitStack) -> None:
    """Replace one of a module's tensors. A scripted module's tables are not among those that are copied."""
    undo.callback(table.__setitem__, name, table[name])
    table[name] = tensor


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in evaluation mode, and afterwards restore each module's own mode."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def using_threads(threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(core_count(threads))
    try:
        yield
    finally:
        torch.set_num_threads(before)
