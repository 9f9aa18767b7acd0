"""Running a model as onnxruntime will run its graph: on the CPU, and not in bfloat16.

A GPU will not do. TF32 puts it further from the graph than the check allows, and a run at a size past a
table of positions fails an assertion there, after which the process cannot use CUDA again.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_any_only, tree_map_only

from weightsmith.core.notes import note
from weightsmith.torch.export.recipe import Recipe, Tensors
from weightsmith.torch.live import isolate_attributes, swap_tensor


@contextmanager
def on_the_cpu(recipe: Recipe) -> Iterator[Recipe]:
    """Give the model CPU copies of its tensors meanwhile. Moving it and back would change their addresses."""
    model, example = recipe.model, recipe.example or {}
    tensors = [*model.parameters(), *model.buffers(), *example.values()]
    if any(tensor.dtype == torch.bfloat16 for tensor in tensors):
        note("onnxruntime cannot run bfloat16 on a CPU, so the graph has float32 in its place.")
    elif not any(map(_is_off_cpu, tensors)):
        yield recipe
        return

    def placed(inputs: Tensors) -> Tensors:
        return {name: _cpu_copy(tensor) for name, tensor in inputs.items()}

    cpu_copy = cache(_cpu_copy)  # so that ties hold
    with ExitStack() as undo:
        for module in model.modules():
            isolate_attributes(module, undo)
            for table in (module._parameters, module._buffers, vars(module)):
                for name, value in list(table.items()):
                    if isinstance(value, torch.Tensor):
                        swap_tensor(table, name, cpu_copy(value), undo)
        undo.enter_context(torch.device("cpu"))
        undo.enter_context(_StayingOnTheCpu())
        yield replace(
            recipe,
            example=placed(example) or None,
            checks=[placed(inputs) for inputs in recipe.checks],
            sample=lambda shapes, generator: placed(recipe.sample(shapes, generator)),
        )


def _is_off_cpu(tensor: torch.Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)


def _cpu_copy(tensor: torch.Tensor) -> torch.Tensor:
    copy = _to_cpu(tensor.detach())
    copy = copy.float() if copy.dtype == torch.bfloat16 else copy
    return torch.nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else copy


def _to_cpu(value: Any) -> Any:
    if not tree_any_only(torch.Tensor, _is_off_cpu, value):
        return value
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, value)


class _StayingOnTheCpu(TorchFunctionMode):
    """Moves to the CPU what code puts on a GPU, as `.cuda()` does, or keeps outside its modules."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _to_cpu(func(*_to_cpu(args), **_to_cpu(kwargs or {})))
