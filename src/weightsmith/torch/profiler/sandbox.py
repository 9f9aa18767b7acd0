"""Running a model in a way that leaves no trace on it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from weightsmith.torch.live import isolate_attributes, storage_of, swap_tensor


@contextmanager
def sandboxed(model: nn.Module) -> Iterator[None]:
    """Restore the model's tensors, attributes and hooks, and torch's random state, on leaving."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=gpus))
        for module in model.modules():
            isolate_attributes(module, undo)
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                swap_tensor(module._buffers, name, buffer.clone(), undo)
        undo.enter_context(_WeightGuard(model, undo))
        yield


class _WeightGuard(TorchDispatchMode):
    """Copies a weight only if it is about to be written to, as by an Embedding with `max_norm`."""

    def __init__(self, model: nn.Module, undo: ExitStack) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._untouched = {storage_of(parameter) for parameter in model.parameters()} - {None}
        self._undo = undo

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for index, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                target = args[index] if index < len(args) else kwargs.get(argument.name)
                if isinstance(target, torch.Tensor) and storage_of(target) in self._untouched:
                    self._untouched.remove(storage_of(target))
                    storage = target.untyped_storage()
                    self._undo.callback(storage.copy_, storage.clone())
        return func(*args, **kwargs)
