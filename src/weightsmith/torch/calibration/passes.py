"""Running a module on batches, with a random push on its outputs sent backwards through it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from weightsmith.core.errors import InputError
from weightsmith.quant.statistics import LayerStatistics
from weightsmith.torch.calibration.watcher import Watcher
from weightsmith.torch.errors import explained
from weightsmith.torch.live import evaluating, moved_to, named_tensors

_BATCH_FORMS = (
    "A batch is the model's input, a tuple of its arguments or a dict of its keywords, with no labels."
)


def gather_statistics(
    model: nn.Module, batches: Iterable[Any], *, logits: bool = False
) -> dict[str, LayerStatistics]:
    """The statistics of each weight that the batches reach, under its first name."""
    weights, generator = named_tensors(model), torch.Generator().manual_seed(0)
    predictions = 0
    with evaluating(model), differentiable(model):
        watcher = Watcher(weights)
        for number, batch in enumerate(batches, 1):
            with explained(f"{type(model).__name__} failed on batch {number}", _BATCH_FORMS):
                with watcher:
                    output, push = pushed_output(_call(model, batch), generator, logits)
                if output.requires_grad:
                    torch.autograd.grad(output, watcher.anchor, push, allow_unused=True)
            predictions += predictions_in(output)
    if not predictions:
        raise InputError("There are no batches to calibrate on. A generator can be used only once.")
    return watcher.take(weights, predictions)


def pushed_output(
    result: Any, generator: torch.Generator, logits: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """A model's main output, and the gradient to send back from it."""
    output, is_logits = _main_output(result)
    return output, _push(output.detach().float(), logits or is_logits, generator).to(output.dtype)


def predictions_in(output: torch.Tensor) -> int:
    return max(1, math.prod(output.shape[:-1]))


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
    """A random gradient whose hessian is the loss's curvature: that of KL, or else of squared error.

    For KL that is `diag(p) - p pᵀ`. Sampled labels would give the same, but with a far larger variance.
    """
    signs = torch.empty(output.shape, device="cpu").bernoulli_(generator=generator)  # alike on any device
    signs = signs.mul_(2).sub_(1).to(output.device)
    if not is_logits or output.shape[-1] == 1:
        return signs
    roots = output.softmax(-1).sqrt_()
    push = signs.mul_(roots)
    return push.sub_(roots.square_().mul_(push.sum(-1, keepdim=True)))


@contextmanager
def differentiable(model: nn.Module) -> Iterator[None]:
    """cuDNN's recurrent layers have no backward pass in eval mode."""
    uses_cudnn = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled &= not any(isinstance(module, nn.RNNBase) for module in model.modules())
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.backends.cudnn.enabled = uses_cudnn
