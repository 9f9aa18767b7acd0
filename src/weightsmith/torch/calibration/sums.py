"""The running sums that are kept for each use of a weight, and the statistics that they come to."""

import weakref
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from weightsmith.core.dtypes import Array
from weightsmith.shrink.statistics import LayerStatistics, Layout, Moments

# The correlations of a layer's gradients take the square of its outputs in memory.
_MOST_COUPLED_OUTPUTS = 4096
# They are shrunk towards none: a little in any case, and more where there are few gradients for each output.
_LEAST_SHRINKAGE = 0.1
_SHRINKAGE_PER_OUTPUT = 0.5


def floats_of(tensor: torch.Tensor) -> Array:
    """A copy, since the model may go on to change the tensor in place."""
    values: Array = tensor.detach().to("cpu", torch.float32, copy=True).numpy()
    return values


class Inputs:
    """The inputs of one layer, or of several that are given the same tensor and `cut` it the same way."""

    def __init__(self, layout: Layout, cut: object) -> None:
        self.moments = Moments(layout.groups, layout.inputs)
        self.cut = cut
        self._last: tuple[weakref.ref[torch.Tensor], int] | None = None

    def just_saw(self, tensor: torch.Tensor) -> bool:
        return self._last is not None and self._last[0]() is tensor and self._last[1] == tensor._version

    def add(self, tensor: torch.Tensor, vectors: Array) -> None:
        self._last = weakref.ref(tensor), tensor._version
        self.moments.add(vectors)

    @cached_property
    def averages(self) -> tuple[Array, Array]:
        return self.moments.averages()


class Product:
    """A weight that multiplies inputs."""

    def __init__(self, layout: Layout, inputs: Inputs) -> None:
        self.layout = layout
        self.inputs = inputs
        self._squares = np.zeros(layout.groups * layout.outputs)
        is_coupled = layout.groups == 1 and layout.outputs <= _MOST_COUPLED_OUTPUTS
        self._directions = Moments(1, layout.outputs) if is_coupled else None
        self._lengths = 0.0

    def add_gradients(self, gradients: Array) -> None:
        """Take in [count, outputs]."""
        self._squares += np.einsum("to,to->o", gradients, gradients)
        if self._directions is not None:
            # A few gradients are far longer than the rest, and would decide the correlations by themselves.
            lengths = np.sqrt(np.einsum("to,to->t", gradients, gradients))
            self._lengths += float(lengths.sum())
            self._directions.add((gradients / np.sqrt(np.where(lengths > 0, lengths, 1))[:, None])[None])

    def statistics(self, predictions: int) -> LayerStatistics:
        layer = LayerStatistics(self.layout, *self.inputs.averages, self.inputs.moments.count)
        if not 0 < self._squares.sum() < np.inf:
            return layer
        sensitivity = (self._squares / predictions).reshape(self.layout.groups, -1).astype(np.float32)
        return replace(layer, sensitivity=sensitivity, coupling=self._coupling())

    def _coupling(self) -> Array | None:
        if self._directions is None:
            return None
        products, self._directions = self._directions.averages()[0][0], None
        effective_count = self._lengths**2 / self._squares.sum()
        shrinkage = _LEAST_SHRINKAGE + _SHRINKAGE_PER_OUTPUT * len(products) / effective_count
        scales = np.sqrt(products.diagonal() * np.float32(1 + shrinkage))
        scales[scales == 0] = 1
        products /= scales
        products /= scales[:, None]
        np.fill_diagonal(products, 1)
        return np.asarray(products, np.float16)


class Table:
    """A weight whose rows are looked up."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._lookups = np.zeros(layout.outputs)
        self._gradients = Moments(1, layout.inputs)

    def add(self, rows: Array, gradients: Array) -> None:
        self._lookups += np.bincount(rows.reshape(-1), minlength=len(self._lookups))
        self._gradients.add(gradients.reshape(1, -1, self.layout.inputs))

    def statistics(self, predictions: int) -> LayerStatistics:
        covariance, mean = self._gradients.averages()
        # As Good and Turing found, unseen rows together turn up about as often as those that were seen once.
        lookups = self._lookups + np.mean(self._lookups == 1)
        sensitivity = (lookups[None] / predictions).astype(np.float32)
        return LayerStatistics(self.layout, covariance, 0 * mean, self._gradients.count, sensitivity)


def merge_tied(head: LayerStatistics, table: LayerStatistics) -> LayerStatistics:
    """One set of statistics for an embedding that is also the head.

    The two costs differ in their covariances and in their sensitivities. But a token is predicted about as
    often as it is read, so little is lost by blending each, in proportion to how much each use matters.
    """
    if head.sensitivity is None or table.sensitivity is None or not table.count:
        return head
    ratio = float(table.sensitivity.sum() / head.sensitivity.sum())
    as_head, as_table = (float(np.median(each.covariance[0].diagonal())) for each in (head, table))
    share = ratio * as_table / (as_head + ratio * as_table or 1)
    return replace(
        head,
        covariance=head.covariance + ratio * table.covariance,
        sensitivity=(1 - share) * head.sensitivity + share / ratio * table.sensitivity,
        coupling=None,
    )
