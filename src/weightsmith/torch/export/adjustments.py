"""Stand-ins, used only while tracing, for code that would freeze a size into the graph.

The check runs the model without them, so a stand-in that differs from the original fails the export.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.nn import functional
from torch.nn.functional import linear, pad
from torch.overrides import TorchFunctionMode


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of an instance or a Python module for the length of the block."""
    attributes = vars(owner)
    original = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(original)


@contextmanager
def traceable(model: torch.nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_TraceableCalls())
        stack.enter_context(replaced(functional, "_in_projection_packed", _project))
        for module in model.modules():
            kind = type(module)
            if kind.__module__.startswith("transformers.") and kind.__name__ in _SWIN_PADDING:
                stand_in = partial(_SWIN_PADDING[kind.__name__], module)
                stack.enter_context(replaced(module, "maybe_pad", stand_in))
            if hasattr(module, "max_seq_len_cached") and "dynamic" in str(getattr(module, "rope_type", "")):
                stack.enter_context(_rescaling(module))
        yield


def _rescaling(rope: torch.nn.Module) -> AbstractContextManager[object]:
    """Make dynamic RoPE forget its longest text, so that it computes its frequencies again.

    The formula that is then traced gives the usual frequencies up to the trained length.
    """
    lengths = {name: 0 for name in vars(rope) if name.endswith("max_seq_len_cached")}
    return patch.dict(vars(rope), lengths, _buffers=dict(rope._buffers))


class _TraceableCalls(TorchFunctionMode):
    """Replaces calls that the exporter lacks, or that would read a traced size as a constant."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.as_tensor, torch.tensor) and len(args) == 1 and _lists_tensors(args[0]):
            return _stacked(args[0]).to(dtype=kwargs.get("dtype"), device=kwargs.get("device"))
        if func is torch.linspace and len(args) == 3 and isinstance(args[2], torch.Tensor):
            start, end, steps = args
            line = start + torch.arange(steps) * ((end - start) / (steps - 1).clamp(min=1))
            return line.to(dtype=kwargs.get("dtype"), device=kwargs.get("device"))
        if func is functional.scaled_dot_product_attention:
            result = func(*args, **kwargs)  # the exporter's mask turns float16 into float32
            return result.to(torch.float16) if result.dtype == torch.float16 else result
        if func is torch.special.logit:  # the exporter knows it only by its other name
            func = torch.logit
        elif func in (torch.diff, torch.Tensor.diff):
            func = _diff
        elif func in (torch.unflatten, torch.Tensor.unflatten):
            func = _unflatten
        elif func is functional.adaptive_avg_pool2d and args[1:] not in ((1,), ((1, 1),), ([1, 1],)):
            func = _average_pool
        elif func in (torch.cumsum, torch.Tensor.cumsum) and args and args[0].dtype == torch.bool:
            args = (args[0].long(), *args[1:])  # as torch does unasked, and ONNX does not
        return func(*args, **kwargs)


def _diff(
    input: torch.Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: torch.Tensor | None = None,
    append: torch.Tensor | None = None,
) -> torch.Tensor:
    """Replace `torch.diff`, which transformers' causal masks use and the exporter lacks."""
    line = torch.cat([part for part in (prepend, input, append) if part is not None], dim).transpose(0, dim)
    for _ in range(n):
        line = line[1:] ^ line[:-1] if line.dtype == torch.bool else line[1:] - line[:-1]
    return line.transpose(0, dim)


def _unflatten(input: torch.Tensor, dim: int, sizes: tuple[int, ...]) -> torch.Tensor:
    """Replace `unflatten`, for which the exporter would freeze every size."""
    shape = list(input.shape)
    shape[dim : dim + 1 or None] = sizes
    return input.reshape(shape)


def _project(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, w: torch.Tensor, b: torch.Tensor | None = None
) -> list[torch.Tensor]:
    """Replace the input projection of `nn.MultiheadAttention`, whose `unflatten` no function mode sees."""
    if q is k is v:
        return [part.contiguous() for part in linear(q, w, b).chunk(3, -1)]
    return list(map(linear, (q, k, v), w.chunk(3), (None,) * 3 if b is None else b.chunk(3)))


def _average_pool(input: torch.Tensor, output_size: Any) -> torch.Tensor:
    """Replace adaptive pooling, which ONNX lacks, by a product with an averaging matrix on each axis."""
    for count in reversed(output_size if isinstance(output_size, list | tuple) else [output_size] * 2):
        if count is not None:
            size = input.size(input.ndim - 1)
            places = torch.arange(size, device=input.device)[:, None]
            bins = torch.arange(count, device=input.device)
            inside = ((places + 1) * count > bins * size) & (places * count < (bins + 1) * size)
            weights = inside.to(input.dtype)
            input = input @ (weights / weights.sum(0))
        input = input.transpose(-1, -2)
    return input


def _lists_tensors(data: object) -> bool:
    return isinstance(data, list | tuple) and any(
        isinstance(item, torch.Tensor) or _lists_tensors(item) for item in data
    )


def _stacked(data: Any) -> torch.Tensor:
    if isinstance(data, list | tuple):
        return torch.stack([_stacked(item) for item in data])
    return data.reshape(()) if isinstance(data, torch.Tensor) else torch.tensor(data)


# Swin pads and crops only if a size calls for it, and a trace keeps just the branch that it took.
# These always pad, by nothing if need be.


def _pad_patches(module: Any, image: torch.Tensor, height: int, width: int) -> torch.Tensor:
    rows, columns = module.patch_size
    return pad(image, (0, (columns - width % columns) % columns, 0, (rows - height % rows) % rows))


def _pad_pairs(module: Any, features: torch.Tensor, height: int, width: int) -> torch.Tensor:
    return pad(features, (0, 0, 0, width % 2, 0, height % 2))


def _pad_windows(module: Any, *arguments: Any) -> tuple[torch.Tensor, tuple[int, ...]]:
    padded, amounts = type(module).maybe_pad(module, *arguments)
    return padded, (1,) * len(amounts)  # read only to decide whether to crop


_SWIN_PADDING: dict[str, Callable[..., Any]] = {
    "SwinPatchEmbeddings": _pad_patches,
    "SwinPatchMerging": _pad_pairs,
    "SwinLayer": _pad_windows,
}
