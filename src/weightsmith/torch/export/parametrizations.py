"""Weights that a model works out on each run, as under weight norm, traced as stored ones."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from weightsmith.torch.export.adjustments import replaced

# What a parametrised weight's name gains while it is folded.
FOLDED = "parametrizations.folded_"


@contextmanager
def folded(model: torch.nn.Module, unloaded: Collection[str]) -> Iterator[None]:
    """Replace computed weights by their values in eval mode, except in modules with an `unloaded` weight."""
    with ExitStack() as stack:
        for path, module in list(model.named_modules()):
            if any(f"{path}.{name}".lstrip(".") in unloaded for name, _ in module.named_parameters()):
                continue
            if parametrize.is_parametrized(module):
                _fold_parametrizations(module, stack)
            for key, hook in list(module._forward_pre_hooks.items()):
                if isinstance(hook, WeightNorm | SpectralNorm):
                    _fold_hook(module, key, hook, stack)
        yield


def _fold_parametrizations(module: torch.nn.Module, stack: ExitStack) -> None:
    owner = module.get_submodule("parametrizations")
    for name, steps in owner.named_children():
        weight = torch.nn.Parameter(steps().clone(), requires_grad=False)
        stack.enter_context(replaced(owner, "_parameters", {**owner._parameters, f"folded_{name}": weight}))
        stack.enter_context(replaced(steps, "forward", lambda weight=weight: weight))


def _fold_hook(module: torch.nn.Module, key: int, hook: WeightNorm | SpectralNorm, stack: ExitStack) -> None:
    """Fold a hook-based weight norm or spectral norm, which sets a plain attribute before each call."""
    stack.enter_context(replaced(module, hook.name, None))
    hook(module, ())
    weight = vars(module)[hook.name] = torch.nn.Parameter(
        vars(module)[hook.name].clone(), requires_grad=False
    )
    hooks = type(module._forward_pre_hooks)(
        each for each in module._forward_pre_hooks.items() if each[0] != key
    )
    stack.enter_context(replaced(module, "_parameters", {**module._parameters, hook.name: weight}))
    stack.enter_context(replaced(module, "_forward_pre_hooks", hooks))
