"""Freezing parameters and buffers: no gradients, no stale ones, and no running statistics."""

import re
from collections.abc import Mapping
from typing import Self

import torch
import xxhash
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from weightsmith.core.dtypes import as_bytes
from weightsmith.core.errors import CheckError, InputError, UsageError
from weightsmith.core.patterns import Patterns, as_patterns, select
from weightsmith.core.units import plural, some_of
from weightsmith.torch.live import identity_of, named_tensors
from weightsmith.torch.loans import lend_copies
from weightsmith.torch.tensors import to_numpy

# The buffers that a forward pass updates in training mode: those of batch and instance normalisation and
# their imitations, and the singular vectors of spectral normalisation.
_STATISTIC = re.compile(r"(^|\.)((running|live)_\w+|num_batches_tracked|(weight\w*)?_[uv])$")

# How many freezes hold each parameter, so that overlapping ones can end in any order.
_freeze_counts = WeakIdKeyDictionary()


def freeze(model: nn.Module, patterns: Patterns | None = None, *, train: Patterns | None = None) -> "Frozen":
    """Freeze the parameters and buffers that `patterns` match, or all but those that `train` matches.

    With both, `train` makes exceptions to `patterns`. Gradients are never turned on. If this raises, the
    model is unchanged.
    """
    tensors = named_tensors(model)
    patterns = None if patterns is None else as_patterns(patterns)
    if not patterns and train is None:
        raise UsageError("Say what to freeze: freeze(model, patterns) or freeze(model, train=patterns).")
    if isinstance(model, nn.parallel.DistributedDataParallel) and not model.find_unused_parameters:
        raise UsageError("DistributedDataParallel would wait for the frozen gradients. Freeze, then wrap.")
    names = set(tensors) if patterns is None else select(patterns, tensors)
    for pattern in as_patterns(train):
        trained = select(pattern, tensors)
        has_parameters = any(isinstance(tensors[name], nn.Parameter) for name in trained)
        if has_parameters and not any(_can_change(name, tensors[name]) for name in trained):
            raise InputError(
                f"Nothing that {pattern!r} matches can train, as its gradients are off already. "
                "Unfreeze it first, or call requires_grad_() on it."
            )
        names -= trained
    if isinstance(model, torch.jit.ScriptModule) and (
        loose := sorted(n for n, _ in model.named_buffers() if n in names and not _STATISTIC.search(n))
    ):
        raise UsageError(
            f"A scripted model takes no hooks, so nothing would keep it from writing to {loose[0]!r}. "
            "Wrap it in a module that calls it, such as nn.Sequential(model), and freeze that."
        )
    return Frozen(model, _with_whole_ties(tensors, names))


class Frozen:
    """The frozen part of `model`, whose parameters and buffers are `names`. Leaving a `with` unfreezes it."""

    def __init__(self, model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
        self.model = model
        self.names = tuple(tensors)
        # A buffer that is not saved is a cache, which a model may refill.
        saved = model.state_dict(keep_vars=True)
        self._digests = {
            name: _digest(name, tensor)
            for name, tensor in tensors.items()
            if name in saved or isinstance(tensor, nn.Parameter) or _STATISTIC.search(name)
        }
        parameters = dict.fromkeys(tensor for tensor in tensors.values() if isinstance(tensor, nn.Parameter))
        self._claimed = [p for p in parameters if p.requires_grad or p in _freeze_counts]
        for parameter in parameters:
            parameter.requires_grad_(False)
            parameter.grad = None  # an optimiser steps, and decays, whatever has a gradient
        for parameter in self._claimed:
            _freeze_counts[parameter] = _freeze_counts.get(parameter, 0) + 1
        owners = (name.rpartition(".")[0] for name in tensors if _STATISTIC.search(name))
        modules = dict(model.named_modules(remove_duplicate=False))
        self._holds = [_Hold.take(module) for module in dict.fromkeys(modules[name] for name in owners)]
        buffers = [name for name in self._digests if not isinstance(tensors[name], nn.Parameter)]
        self._loans = lend_copies(model, buffers)

    def trainable_parameters(self) -> list[nn.Parameter]:
        """Return the parameters to give the optimiser, with each tied one once."""
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def verify(self) -> None:
        """Raise unless every frozen tensor has the bits that it had when it was frozen."""
        now = named_tensors(self.model)
        changed = [
            name for name, was in self._digests.items() if name not in now or _digest(name, now[name]) != was
        ]
        if changed:
            raise CheckError(
                f"{plural(len(changed), 'frozen tensor')} changed: {some_of(changed, 5)}. "
                "Load and cast weights before freezing, and look for code that writes to them."
            )

    def unfreeze(self) -> None:
        """Undo this freeze. What was frozen before it, or is held by another, stays frozen."""
        while self._claimed:
            parameter = self._claimed.pop()
            if others := _freeze_counts.pop(parameter, 1) - 1:
                _freeze_counts[parameter] = others
            else:
                parameter.requires_grad_(True)
        while self._holds:
            self._holds.pop().release()
        while self._loans:
            self._loans.pop().end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.unfreeze()

    def __repr__(self) -> str:
        trainable = sum(parameter.numel() for parameter in self.trainable_parameters())
        total = sum(parameter.numel() for parameter in self.model.parameters())
        return f"Frozen({type(self.model).__name__}: {trainable:,} of {total:,} parameters train)"


class _Hold:
    """Stands in for one module's `train` method, and keeps that module alone in evaluation mode.

    It is an object rather than a closure so that a copied or pickled model gets one of its own.
    Saved models refer to this class and its attributes by name, so those names must stay.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.wanted = module.training
        self.claims = 0

    @classmethod
    def take(cls, module: nn.Module) -> "_Hold":
        hold = vars(module).get("train")
        if not isinstance(hold, cls):
            hold = vars(module)["train"] = cls(module)
        hold.claims += 1
        module.training = False
        return hold

    def release(self) -> None:
        self.claims -= 1
        if not self.claims:
            del vars(self.module)["train"]
            self.module.training = self.wanted

    def __call__(self, mode: bool = True) -> nn.Module:
        type(self.module).train(self.module, mode)
        self.wanted, self.module.training = mode, False
        return self.module


def _can_change(name: str, tensor: torch.Tensor) -> bool:
    return tensor.requires_grad or _STATISTIC.search(name) is not None


def _with_whole_ties(tensors: Mapping[str, torch.Tensor], frozen: set[str]) -> dict[str, torch.Tensor]:
    """Return the frozen tensors in order. Raise if one would still train under another name."""
    live = {
        identity_of(t): name for name, t in tensors.items() if name not in frozen and _can_change(name, t)
    }
    chosen = {name: tensor for name, tensor in tensors.items() if name in frozen}
    for name, tensor in chosen.items():
        if other := live.get(identity_of(tensor)):
            raise InputError(
                f"{name!r} would be frozen and {other!r} trained, but they are one tied tensor. "
                "Freeze both or train both."
            )
    return chosen


def _digest(name: str, tensor: torch.Tensor) -> tuple[object, ...]:
    """Return a tensor's dtype, shape and hash. Keeping a copy instead would undo the memory saved."""
    if not isinstance(tensor, nn.Parameter):
        tensor = tensor.clone()  # memory that NumPy has seen can never be resized, as observers' must be
    bits = None if tensor.is_meta else xxhash.xxh3_128_digest(as_bytes(to_numpy(name, tensor)).data)
    return tensor.dtype, tuple(tensor.shape), bits
