"""The running sums that are kept for each use of a weight, and the statistics that they come to."""

import weakref
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from weightsmith.core.dtypes import Array
from weightsmith.quant.stacks import StackSums, with_unseen
from weightsmith.quant.statistics import LayerStatistics, Layout, Moments

# The correlations of a layer's gradients take the square of its outputs in memory.
MOST_COUPLED_OUTPUTS = 4096
# They are shrunk towards none: a little in any case, and more where there are few gradients for each output.
_LEAST_SHRINKAGE = 0.1
_SHRINKAGE_PER_OUTPUT = 0.5


def float32_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy even of a float32 tensor, since the model may go on to change it in place."""
    return tensor.detach().to(torch.float32, copy=True)


class InputSums:
    """The moments of an input, shared by the layers that read one tensor with the same `geometry`."""

    def __init__(self, layout: Layout, geometry: object) -> None:
        self.moments = Moments(layout.groups, layout.inputs, torch, caps=True)
        self.geometry = geometry
        self._last: tuple[weakref.ref[torch.Tensor], int] | None = None

    def just_saw(self, tensor: torch.Tensor) -> bool:
        return self._last is not None and self._last[0]() is tensor and self._last[1] == tensor._version

    def add(self, tensor: torch.Tensor, vectors: torch.Tensor) -> None:
        self._last = weakref.ref(tensor), tensor._version
        self.moments.add(vectors)

    @cached_property
    def averages(self) -> tuple[Array, Array]:
        return self.moments.averages()


class LayerSums:
    """The sums of inputs and output gradients for a linear or convolutional layer."""

    def __init__(self, layout: Layout, inputs: InputSums) -> None:
        self.layout = layout
        is_coupled = layout.groups == 1 and layout.outputs <= MOST_COUPLED_OUTPUTS
        self.inputs = inputs
        self._squares: Any = 0  # on the device of the gradients
        self._directions = Moments(1, layout.outputs, torch) if is_coupled else None
        self._lengths: Any = 0

    def add_gradients(self, gradients: torch.Tensor) -> None:
        """Add output gradients of the shape [count, outputs]."""
        self._squares += torch.linalg.vector_norm(gradients, dim=0).double().square()
        if self._directions is not None:
            # A few gradients are far longer than the rest, and would decide the correlations by themselves.
            lengths = torch.linalg.vector_norm(gradients, dim=1)
            self._lengths += lengths.sum().double()
            self._directions.add((gradients / torch.where(lengths > 0, lengths, 1).sqrt()[:, None])[None])

    def statistics(self, predictions: int) -> LayerStatistics:
        layer = LayerStatistics(self.layout, *self.inputs.averages, self.inputs.moments.count)
        squares = torch.as_tensor(self._squares).cpu().numpy()
        if not 0 < squares.sum() < np.inf:
            return layer
        sensitivity = (squares / predictions).reshape(self.layout.groups, -1).astype(np.float32)
        return replace(layer, sensitivity=sensitivity, coupling=self._coupling(float(squares.sum())))

    def _coupling(self, squares: float) -> Array | None:
        if self._directions is None:
            return None
        products, self._directions = self._directions.averages()[0][0], None
        effective_count = float(self._lengths) ** 2 / squares
        shrinkage = _LEAST_SHRINKAGE + _SHRINKAGE_PER_OUTPUT * len(products) / effective_count
        scales = np.sqrt(products.diagonal() * np.float32(1 + shrinkage))
        scales[scales == 0] = 1
        products /= scales
        products /= scales[:, None]
        np.fill_diagonal(products, 1)
        return np.asarray(products, np.float16)


class ExpertSums:
    """The sums of inputs and output gradients for a stack of experts."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self._inputs = layout, StackSums(layout, torch)
        self._squares, self._gradients = torch.zeros((layout.groups, layout.outputs), dtype=torch.float64), 0

    def add(self, expert: int, given: torch.Tensor) -> None:
        vectors = float32_copy(given).reshape(-1, self.layout.inputs)
        self._inputs.add(vectors, np.full((len(vectors), 1), expert))

    def add_gradients(self, expert: int, gradients: torch.Tensor) -> None:
        gradients = gradients.reshape(-1, self.layout.outputs)
        self._squares = self._squares.to(gradients.device)
        self._squares[expert] += torch.linalg.vector_norm(gradients, dim=0).double().square()
        self._gradients += len(gradients)

    def statistics(self, predictions: int) -> LayerStatistics:
        layer, squares = self._inputs.statistics(), self._squares.cpu().numpy()
        if not 0 < squares.sum() < np.inf:
            return layer
        return replace(layer, sensitivity=with_unseen(squares / predictions, self._gradients))


class EmbeddingSums:
    """The counts of lookups and the sums of gradients for an embedding."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._lookups = np.zeros(layout.outputs)
        self._gradients = Moments(1, layout.inputs, torch)

    def add(self, rows: Array, gradients: torch.Tensor) -> None:
        self._lookups += np.bincount(rows.reshape(-1), minlength=len(self._lookups))
        self._gradients.add(float32_copy(gradients).reshape(1, -1, self.layout.inputs))

    def statistics(self, predictions: int) -> LayerStatistics:
        hessian, mean = self._gradients.averages()
        # As Good and Turing found, unseen rows together turn up about as often as those that were seen once.
        lookups = self._lookups + np.mean(self._lookups == 1)
        sensitivity = (lookups[None] / predictions).astype(np.float32)
        return LayerStatistics(self.layout, hessian, 0 * mean, self._gradients.count, sensitivity)
