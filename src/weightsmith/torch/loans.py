"""Freezing buffers in modules that write to them as they run, such as observers and EMA codebooks.

A frozen model saved whole with `torch.save` refers by name to this module, to `Loan` with its methods and
attributes, and to `_LENT`. Renaming any of them would keep such files from loading.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

# By a buffer's name, how many modules above its owner the lender is, and the original.
_Lent: TypeAlias = dict[str, tuple[int, torch.Tensor]]

_LENT = "_weightsmith_lent"
_MOST_CODES = 1 << 16  # more integers or 8-bit floats are a mask or a quantised weight, and too dear to copy


def lend_copies(model: nn.Module, buffers: Iterable[str]) -> list["Loan"]:
    """Make each call of the model work on copies of these buffers, until the returned hooks are ended.

    Evaluation mode would not do: observers ignore it, and in it many codebooks pass no gradient.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    tensors = dict(model.named_buffers(remove_duplicate=False))
    below: defaultdict[str, list[list[str]]] = defaultdict(list)
    for name in buffers:
        path = name.split(".")
        if _may_be_written(modules[".".join(path[:-1])], tensors[name]):
            # A module may write to its child's buffers without calling it, as a fused observer does.
            for depth in {0, max(0, len(path) - 2), len(path) - 1}:
                below[".".join(path[:depth])].append(path[depth:])
    # A scripted module takes no hooks.
    return [
        Loan(modules[name], paths)
        for name, paths in below.items()
        if not isinstance(modules[name], torch.jit.ScriptModule)
    ]


def _may_be_written(owner: nn.Module, buffer: torch.Tensor) -> bool:
    """Return whether a call may write to the buffer. In evaluation mode, torch's own layers do not."""
    if isinstance(owner, _NormBase) or type(owner).__module__.startswith("torch.nn."):
        return False
    return (buffer.is_floating_point() and buffer.element_size() > 1) or buffer.numel() <= _MOST_CODES


class Loan:
    """A pair of hooks that swap a module's buffers for copies during each call.

    Restoring the values instead would break backward, which may still need them. The outermost module that is
    called makes the swap, so what an observer writes lasts until its caller has read it. The originals are
    kept on their owners, as the replicas of DataParallel share these hooks.
    """

    def __init__(self, module: nn.Module, paths: list[list[str]]) -> None:
        self.module = module
        self.paths = paths
        self.handles = [
            module.register_forward_pre_hook(self.lend),
            module.register_forward_hook(self.take_back, prepend=True, always_call=True),
        ]

    def lend(self, module: nn.Module, inputs: object) -> None:
        for owner, name, depth, lent in self._held(module):
            # A loan of our own is still out only if Ctrl-C ended the last call, which skips the other hook.
            lender, original = lent.get(name, (depth, owner._buffers[name]))
            if lender == depth and original is not None:
                setattr(owner, _LENT, {**lent, name: (depth, original)})
                owner._buffers[name] = original.clone()

    def take_back(self, module: nn.Module, inputs: object, output: object) -> None:
        for owner, name, depth, lent in self._held(module):
            if name in lent and lent[name][0] == depth:
                owner._buffers[name] = lent[name][1]
                setattr(owner, _LENT, {other: loan for other, loan in lent.items() if other != name})

    def end(self) -> None:
        self.take_back(self.module, None, None)
        for handle in self.handles:
            handle.remove()

    def _held(self, module: nn.Module) -> Iterator[tuple[nn.Module, str, int, _Lent]]:
        for *owners, name in self.paths:
            owner: nn.Module | None = module
            for part in owners:
                owner = getattr(owner, part, None)  # it is gone once a model has been converted
            if owner is not None and name in owner._buffers:
                yield owner, name, len(owners), getattr(owner, _LENT, {})
