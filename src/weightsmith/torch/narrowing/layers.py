"""Replacing a module's tensors with narrower ones, and keeping its layers' sizes in step."""

from collections.abc import Mapping
from contextlib import ExitStack
from unittest.mock import patch

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from weightsmith.torch.live import named_tensors, swap_tensor


def resize(model: nn.Module, values: Mapping[str, torch.Tensor], undo: ExitStack) -> None:
    """Give each named tensor new values, under all of its names, until `undo` closes."""
    old = named_tensors(model)
    new = {id(old[name]): _like(old[name], each) for name, each in values.items()}
    for module in model.modules():
        tables = module._parameters, module._buffers
        own = [(table, name) for table in tables for name, each in table.items() if id(each) in new]
        for table, name in own:
            swap_tensor(table, name, new[id(table[name])], undo)
        for name, size in _sizes(module).items() if own else ():
            undo.enter_context(patch.object(module, name, size))


def _like(old: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    values = values.to(old.device, old.dtype, copy=True).contiguous()
    if old.ndim == 4 and not old.is_contiguous():
        values = values.contiguous(memory_format=torch.channels_last)
    return nn.Parameter(values, old.requires_grad) if isinstance(old, nn.Parameter) else values


def _sizes(module: nn.Module) -> Mapping[str, object]:
    """Return the attributes that a layer of torch's would have, if it were made for its new tensors."""
    weight = module._parameters.get("weight")
    if isinstance(module, _NormBase):
        vectors = (each for each in (weight, module.running_mean) if each is not None)
        return {"num_features": len(next(vectors))}
    if weight is None:
        return {}
    if isinstance(module, _ConvNd):
        whole, each = weight.shape[:2]
        groups = module.groups
        if 1 < groups == module.in_channels:  # a depthwise layer loses whole groups
            groups = whole if module.transposed else whole * groups // module.out_channels
        inputs, outputs = (whole, each * groups) if module.transposed else (each * groups, whole)
        return {"in_channels": inputs, "out_channels": outputs, "groups": groups}
    if isinstance(module, nn.Linear):
        return {"out_features": weight.shape[0], "in_features": weight.shape[1]}
    if hasattr(module, "nf"):  # transformers' Conv1D
        return {"nf": weight.shape[1]}
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return {"normalized_shape": tuple(weight.shape)}
    if isinstance(module, nn.GroupNorm):
        return {"num_channels": len(weight)}
    return {"num_parameters": len(weight)} if isinstance(module, nn.PReLU) else {}
