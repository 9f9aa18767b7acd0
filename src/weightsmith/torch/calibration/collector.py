"""Collecting statistics from the operators that a model calls on its weights.

It hooks operators rather than modules, because a module's type does not say what it computes: a head may
call `linear` on the embedding's weight, and many subclasses pad, shift or scale before they call.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from weightsmith.quant.merging import merge_tied
from weightsmith.quant.statistics import LayerStatistics, Layout
from weightsmith.shrink.patches import ConvWindow
from weightsmith.torch.calibration.sums import (
    EmbeddingSums,
    ExpertSums,
    InputSums,
    LayerSums,
    float32_copy,
)

_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_PARAMETERS: dict[Any, tuple[str, ...]] = {
    functional.linear: ("input", "weight"),
    functional.embedding: ("input", "weight"),
    torch.addmm: ("", "input", "weight"),  # transformers' Conv1D
    **dict.fromkeys((torch.matmul, torch.Tensor.matmul), ("input", "weight")),
    **dict.fromkeys(_CONVOLUTIONS, ("input", "weight", "", "stride", "padding", "dilation", "groups")),
}


class StatisticsCollector(TorchFunctionMode):
    """While it is active, it sums the inputs and output gradients of every use of the weights.

    Every output is made to depend on `anchor`. So the gradient for `anchor` passes through all of them, and
    no gradient for a weight is ever computed.
    """

    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.anchor = torch.zeros((), requires_grad=True)
        self.is_paused = False
        self.used: set[str] = set()
        self.has_gradients = False
        self._weights = weights
        self.names = {id(weight): name for name, weight in reversed(list(weights.items()))}
        # Slices of stacked experts, by their ids. Holding them keeps those ids from being reused.
        self._experts: dict[int, tuple[str, int, torch.Tensor]] = {}
        self._products: dict[str, LayerSums] = {}
        self._stacks: dict[str, ExpertSums] = {}
        self._tables: dict[str, EmbeddingSums] = {}
        self._rng = np.random.default_rng(0)

    def __exit__(self, *exception: object) -> None:
        self._experts.clear()
        super().__exit__(*exception)  # type: ignore[no-untyped-call]

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        is_slice = func is torch.Tensor.__getitem__ and id(args[0]) in self.names
        if is_slice and (args[0].ndim, output.ndim) == (3, 2) and not isinstance(args[1], tuple):
            self._experts[id(output)] = self.names[id(args[0])], int(args[1]), output
        if func not in _PARAMETERS or self.is_paused:
            return output
        call = dict(zip(_PARAMETERS[func], args, strict=False)) | (kwargs or {})
        weight = id(call.get("weight"))
        name, expert, _ = self._experts.get(weight, (self.names.get(weight), None, None))
        if name is None or not output.numel() or not output.is_floating_point():
            return output
        if func is functional.embedding:
            accumulate = self._look_up(name, call)
        elif expert is not None:
            accumulate = self._route(name, expert, func, call)
        else:
            accumulate = self._multiply(name, func, call)
        if accumulate is not None:
            self.used.add(name)
            output = output + self.anchor
            if output.requires_grad:  # a model may turn gradients off for a part of itself
                output.register_hook(partial(self._on_gradient, accumulate))
        return output

    def take(self, names: Iterable[str], predictions: int) -> dict[str, LayerStatistics]:
        """Return the statistics of those named weights that saw finite values, and free their sums."""
        layers = {}
        for name in names:
            sums = self._stacks.pop(name, None) or self._products.pop(name, None)
            layer = sums.statistics(predictions) if sums else None
            if layer and layer.sensitivity is None and self.has_gradients:
                layer = None  # it feeds another output, as a pooler does, so its sensitivity is unknown
            if name in self._tables:
                table = self._tables.pop(name).statistics(predictions)
                if layer is None:
                    layer = table
                elif layer.layout == table.layout:
                    layer = merge_tied(layer, table)
            if layer and layer.count and layer.is_finite:
                layers[name] = layer
        return layers

    def _on_gradient(self, accumulate: Callable[[torch.Tensor], None], gradient: torch.Tensor) -> None:
        self.has_gradients = self.has_gradients or bool(gradient.isfinite().all() and gradient.any())
        accumulate(gradient.detach().float())

    def _look_up(self, name: str, call: dict[str, Any]) -> Callable[[torch.Tensor], None] | None:
        if name not in self._tables:
            self._tables[name] = EmbeddingSums(Layout(tuple(call["weight"].shape)))
        return partial(self._tables[name].add, call["input"].cpu().numpy().copy())

    def _route(
        self, name: str, expert: int, func: Any, call: dict[str, Any]
    ) -> Callable[[torch.Tensor], None]:
        if name not in self._stacks:
            shape = tuple(self._weights[name].shape)
            self._stacks[name] = ExpertSums(
                Layout(shape, shape[0], func is not functional.linear, stacked=True)
            )
        self._stacks[name].add(expert, call["input"])
        return partial(self._stacks[name].add_gradients, expert)

    def _multiply(self, name: str, func: Any, call: dict[str, Any]) -> Callable[[torch.Tensor], None] | None:
        given, shape = call["input"], tuple(call["weight"].shape)
        if func in _CONVOLUTIONS:
            window, pads = _geometry(call, shape[2:])
            layout = Layout(shape, window.groups)
        elif len(shape) == 2:
            window, pads, layout = None, [], Layout(shape, transposed=func is not functional.linear)
        else:
            return None
        if name not in self._products:
            known = (product.inputs for product in self._products.values())
            shared = (each for each in known if each.just_saw(given) and each.geometry == (window, pads))
            inputs = next(shared, None) or InputSums(layout, (window, pads))
            self._products[name] = LayerSums(layout, inputs)
        product = self._products[name]
        if product.layout != layout:
            return None
        if not product.inputs.just_saw(given):
            values = float32_copy(given)
            if window is None:
                product.inputs.add(given, values.reshape(1, -1, layout.inputs))
            else:
                batched = values.reshape(-1, *values.shape[1 - len(shape) :]).cpu().numpy()
                patches = window.patches(np.pad(batched, pads), self._rng)
                product.inputs.add(given, torch.from_numpy(patches).to(values.device))
        channels = 1 - len(shape)  # the outputs' axis, counted from the end
        outputs = layout.groups * layout.outputs
        return lambda gradients: product.add_gradients(gradients.movedim(channels, -1).reshape(-1, outputs))


def _geometry(call: Mapping[str, Any], kernel: tuple[int, ...]) -> tuple[ConvWindow, list[tuple[int, int]]]:
    """Return a convolution's window, and the padding of each axis of its batched input."""

    def each_axis(value: int | Sequence[int]) -> tuple[int, ...]:
        return tuple(np.broadcast_to(value, len(kernel)).tolist())

    strides, dilations = each_axis(call.get("stride", 1)), each_axis(call.get("dilation", 1))
    window = ConvWindow(kernel, strides, dilations, call.get("groups", 1))
    padding = call.get("padding", 0)
    if padding == "same":
        pads = [((span - 1) // 2, span // 2) for span in window.spans]
    else:
        pads = [(size, size) for size in each_axis(0 if padding == "valid" else padding)]
    return window, [(0, 0), (0, 0), *pads]
