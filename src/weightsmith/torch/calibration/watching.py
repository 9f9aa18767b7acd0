"""Watching the operators that a model calls on its weights.

Operators are watched rather than modules, because a module's type does not say what it computes: a head may
call `linear` on the embedding's weight, and many subclasses pad, shift or scale before they call.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from weightsmith.core.dtypes import Array
from weightsmith.shrink.patches import Window
from weightsmith.shrink.statistics import LayerStatistics, Layout
from weightsmith.torch.calibration.sums import Inputs, Product, Table, floats_of, merge_tied

_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_PARAMETERS: dict[Any, tuple[str, ...]] = {
    functional.linear: ("input", "weight"),
    functional.embedding: ("input", "weight"),
    torch.addmm: ("", "input", "weight"),  # transformers' Conv1D
    **dict.fromkeys((torch.matmul, torch.Tensor.matmul), ("input", "weight")),
    **dict.fromkeys(_CONVOLUTIONS, ("input", "weight", "", "stride", "padding", "dilation", "groups")),
}


class Watcher(TorchFunctionMode):
    """While it is active, it sums up what the weights are given.

    Every output is made to depend on `anchor`. So the gradient for `anchor` passes through all of them, and
    no gradient for a weight is ever computed.
    """

    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.anchor = torch.zeros((), requires_grad=True)
        self._names = {id(weight): name for name, weight in reversed(list(weights.items()))}
        self._products: dict[str, Product] = {}
        self._tables: dict[str, Table] = {}
        self._rng = np.random.default_rng(0)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if func not in _PARAMETERS:
            return output
        call = dict(zip(_PARAMETERS[func], args, strict=False)) | (kwargs or {})
        name = self._names.get(id(call.get("weight")))
        if name is None or not output.numel() or not output.is_floating_point():
            return output
        watch = self._look_up if func is functional.embedding else self._multiply
        if (on_gradient := watch(name, func, call)) is not None:
            output = output + self.anchor
            if output.requires_grad:  # a model may turn gradients off for a part of itself
                output.register_hook(lambda gradient: on_gradient(floats_of(gradient)))
        return output

    def statistics(self, predictions: int) -> dict[str, LayerStatistics]:
        """Those of every weight that was reached with finite values. Call this once, at the end."""
        layers = {name: product.statistics(predictions) for name, product in self._products.items()}
        if any(layer.sensitivity is not None for layer in layers.values()):
            # The rest feed some other output, as a pooler does, so nothing says how much they matter.
            layers = {name: layer for name, layer in layers.items() if layer.sensitivity is not None}
        for name, table in self._tables.items():
            layer = table.statistics(predictions)
            if name not in layers:
                layers[name] = layer
            elif layers[name].layout == layer.layout:
                layers[name] = merge_tied(layers[name], layer)
        return {
            name: layer
            for name, layer in layers.items()
            if layer.count and np.isfinite(layer.covariance).all()
        }

    def _look_up(self, name: str, func: Any, call: dict[str, Any]) -> Callable[[Array], None]:
        if name not in self._tables:
            self._tables[name] = Table(Layout(tuple(call["weight"].shape)))
        rows = call["input"].cpu().numpy().copy()
        return lambda gradients: self._tables[name].add(rows, gradients)

    def _multiply(self, name: str, func: Any, call: dict[str, Any]) -> Callable[[Array], None] | None:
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
            shared = (each for each in known if each.just_saw(given) and each.cut == (window, pads))
            self._products[name] = Product(layout, next(shared, None) or Inputs(layout, (window, pads)))
        product = self._products[name]
        if product.layout != layout:
            return None
        if not product.inputs.just_saw(given):
            values = floats_of(given)
            if window is None:
                product.inputs.add(given, values.reshape(1, -1, layout.inputs))
            else:
                batched = values.reshape(-1, *values.shape[1 - len(shape) :])
                product.inputs.add(given, window.patches(np.pad(batched, pads), self._rng))
        channels = 1 - len(shape)  # the outputs' axis, counted from the end
        outputs = layout.groups * layout.outputs
        return lambda gradients: product.add_gradients(
            np.moveaxis(gradients, channels, -1).reshape(-1, outputs)
        )


def _geometry(call: Mapping[str, Any], kernel: tuple[int, ...]) -> tuple[Window, list[tuple[int, int]]]:
    """A convolution's window, and the padding of each axis of its batched input."""

    def each_axis(value: int | Sequence[int]) -> tuple[int, ...]:
        return tuple(np.broadcast_to(value, len(kernel)).tolist())

    strides, dilations = each_axis(call.get("stride", 1)), each_axis(call.get("dilation", 1))
    window = Window(kernel, strides, dilations, call.get("groups", 1))
    padding = call.get("padding", 0)
    if padding == "same":
        pads = [((span - 1) // 2, span // 2) for span in window.spans]
    else:
        pads = [(size, size) for size in each_axis(0 if padding == "valid" else padding)]
    return window, [(0, 0), (0, 0), *pads]
