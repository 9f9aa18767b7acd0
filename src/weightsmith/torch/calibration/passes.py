"""Running a module on batches, and backpropagating a random probe vector from its output."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from weightsmith.core.errors import InputError
from weightsmith.quant.statistics import LayerStatistics
from weightsmith.torch.calibration.collector import StatisticsCollector
from weightsmith.torch.errors import explained
from weightsmith.torch.live import evaluating, moved_to, named_tensors

_BATCH_FORMS = (
    "A batch is the model's input, a tuple of its arguments or a dict of its keywords, with no labels."
)


def gather_statistics(
    model: nn.Module, batches: Iterable[Any], *, logits: bool = False
) -> dict[str, LayerStatistics]:
    """Return the statistics of each weight that the batches reach, under its first name."""
    weights, generator = named_tensors(model), torch.Generator().manual_seed(0)
    predictions = 0
    with evaluating(model), differentiable(model):
        collector = StatisticsCollector(weights)
        for number, batch in enumerate(batches, 1):
            with explained(f"{type(model).__name__} failed on batch {number}", _BATCH_FORMS):
                args, kwargs = moved_to(model, arguments_of(batch))
                with collector:
                    output, probe = output_and_probe(model(*args, **kwargs), generator, logits)
                if output.requires_grad:
                    torch.autograd.grad(output, collector.anchor, probe, allow_unused=True)
            predictions += predictions_in(output)
    if not predictions:
        raise InputError("There are no batches to calibrate on. A generator can be used only once.")
    return collector.take(weights, predictions)


def output_and_probe(
    result: Any, generator: torch.Generator, logits: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a model's main output, and the random gradient to backpropagate from it.

    The main output is the logits, if the result names any, or else its first float tensor that is no scalar.
    """
    if isinstance(result, Mapping) and isinstance(result.get("logits"), torch.Tensor):
        output, logits = result["logits"], True
    else:
        output = next(_float_tensors(result), torch.zeros(1))
    return output, _probe(output.detach().float(), logits, generator).to(output.dtype)


def predictions_in(output: torch.Tensor) -> int:
    return max(1, math.prod(output.shape[:-1]))


def arguments_of(batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(batch, Mapping):
        return (), dict(batch)
    return tuple(batch) if isinstance(batch, tuple | list) else (batch,), {}


def _float_tensors(result: Any) -> Iterator[torch.Tensor]:
    if isinstance(result, torch.Tensor) and result.is_floating_point() and result.ndim:
        yield result
    elif isinstance(result, Mapping | tuple | list):
        for part in result.values() if isinstance(result, Mapping) else result:
            yield from _float_tensors(part)


def _probe(output: torch.Tensor, is_logits: bool, generator: torch.Generator) -> torch.Tensor:
    """Return a random gradient whose covariance is the Hessian of the loss: KL, or else squared error.

    For KL that is `diag(p) - p pᵀ`. Sampled labels would give the same, but with a far larger variance.
    """
    signs = torch.empty(output.shape, device="cpu").bernoulli_(generator=generator)  # alike on any device
    signs = signs.mul_(2).sub_(1).to(output.device)
    if not is_logits or output.shape[-1] == 1:
        return signs
    roots = output.softmax(-1).sqrt_()
    probe = signs.mul_(roots)
    return probe.sub_(roots.square_().mul_(probe.sum(-1, keepdim=True)))


@contextmanager
def differentiable(model: nn.Module) -> Iterator[None]:
    """Enable gradients, without cuDNN for recurrent layers, where it has no backward pass in eval mode."""
    uses_cudnn = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled &= not any(isinstance(module, nn.RNNBase) for module in model.modules())
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.backends.cudnn.enabled = uses_cudnn
