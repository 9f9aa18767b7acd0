"""Running a module on batches, with a random push on its outputs sent backwards through it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from weightsmith.core.errors import InputError
from weightsmith.shrink.statistics import LayerStatistics
from weightsmith.torch.calibration.watching import Watcher
from weightsmith.torch.live import moved_to, named_tensors
from weightsmith.torch.retelling import explained

_BATCH_FORMS = (
    "A batch is the model's input, a tuple of its arguments or a dict of its keywords, with no labels."
)


def gather_statistics(
    model: nn.Module, batches: Iterable[Any], *, logits: bool = False, remedy: str = _BATCH_FORMS
) -> dict[str, LayerStatistics]:
    """The statistics of each weight that the batches reach, under its first name."""
    generator = torch.Generator().manual_seed(0)
    predictions = 0
    with _evaluating(model), torch.inference_mode(False), torch.enable_grad():
        watcher = Watcher(named_tensors(model))
        for number, batch in enumerate(batches, 1):
            with explained(f"{type(model).__name__} failed on batch {number}", remedy):
                with watcher:
                    output, is_logits = _main_output(_call(model, batch))
                if output.requires_grad:
                    push = _push(output.detach().float(), logits or is_logits, generator)
                    torch.autograd.grad(output, watcher.anchor, push.to(output.dtype), allow_unused=True)
            predictions += max(1, math.prod(output.shape[:-1]))
    if not predictions:
        raise InputError("There are no batches to calibrate on. A generator can be used only once.")
    return watcher.statistics(predictions)


def _call(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**moved_to(model, dict(batch)))
    return model(*moved_to(model, tuple(batch) if isinstance(batch, tuple | list) else (batch,)))


def _main_output(result: Any) -> tuple[torch.Tensor, bool]:
    """The logits if the result names any, else its first float tensor that is not a scalar, as a loss is."""
    if isinstance(result, Mapping) and isinstance(result.get("logits"), torch.Tensor):
        return result["logits"], True
    return next(_float_tensors(result), torch.zeros(1)), False


def _float_tensors(result: Any) -> Iterator[torch.Tensor]:
    if isinstance(result, torch.Tensor) and result.is_floating_point() and result.ndim:
        yield result
    elif isinstance(result, Mapping | tuple | list):
        for part in result.values() if isinstance(result, Mapping) else result:
            yield from _float_tensors(part)


def _push(output: torch.Tensor, is_logits: bool, generator: torch.Generator) -> torch.Tensor:
    """A random gradient whose covariance is the loss's curvature: that of KL, or else of squared error.

    For KL that is `diag(p) - p pᵀ`. Sampled labels would give the same, but with a far larger variance.
    """
    signs = torch.empty(output.shape, device="cpu").bernoulli_(generator=generator)  # alike on any device
    signs = signs.mul_(2).sub_(1).to(output.device)
    if not is_logits or output.shape[-1] == 1:
        return signs
    chances = output.softmax(-1)
    push = signs.mul_(chances.sqrt())
    return push.sub_(chances.mul_(push.sum(-1, keepdim=True)))


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    uses_cudnn = torch.backends.cudnn.enabled
    model.eval()
    try:
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            torch.backends.cudnn.enabled = False  # its recurrent layers have no backward pass in eval mode
        yield
    finally:
        torch.backends.cudnn.enabled = uses_cudnn
        for module, training in modes:
            module.training = training
