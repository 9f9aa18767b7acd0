"""What calibration learns about a layer: what goes into it, and how much each of its outputs matters.

An error `e` in the weights of output `i` adds about `sensitivity[i] * (e @ covariance @ e) / 2` to the KL
divergence of the model's output.
"""

from dataclasses import dataclass, replace

import numpy as np

from weightsmith.core.dtypes import Array

# An average counts as if this many typical vectors had been seen too. That matters only if there were few.
UNSEEN_VECTORS = 4
_SENSITIVITY_FLOOR = 0.1  # a share of the mean in the layer


@dataclass(frozen=True)
class Layout:
    """How a stored weight maps to matrices of shape [groups, outputs, inputs].

    Linear layers and convolutions store outputs first, and all their other axes are inputs. A `transposed`
    weight, as in ONNX's MatMul and transformers' Conv1D, is stored as [inputs, outputs].
    """

    shape: tuple[int, ...]
    groups: int = 1
    transposed: bool = False

    @property
    def outputs(self) -> int:
        """The outputs of one group."""
        return self.shape[-1] if self.transposed else self.shape[0] // self.groups

    @property
    def inputs(self) -> int:
        """The inputs of one group."""
        return self.shape[0] if self.transposed else int(np.prod(self.shape[1:]))

    def to_matrices(self, weight: Array) -> Array:
        stored = weight.reshape(self.shape)
        return (stored.T if self.transposed else stored).reshape(self.groups, self.outputs, self.inputs)

    def from_matrices(self, matrices: Array) -> Array:
        return np.ascontiguousarray(matrices[0].T if self.transposed else matrices).reshape(self.shape)


@dataclass(frozen=True)
class LayerStatistics:
    """The statistics of one weight. Layers that read the same input share their arrays.

    An embedding fits the same mould with the roles swapped: its rows are the outputs, their sensitivity is
    how often they are looked up, and the covariance is that of the gradient that reaches them.
    """

    layout: Layout
    covariance: Array  # [groups, inputs, inputs]: the mean of x xᵀ, with the mean of x left in
    mean: Array  # [groups, inputs]
    count: int  # the input vectors that were averaged
    sensitivity: Array | None = None  # [groups, outputs]
    coupling: Array | None = None  # [outputs, outputs]: the correlation of the outputs' gradients

    @property
    def dead_inputs(self) -> int:
        """How many inputs were zero throughout."""
        return int(np.count_nonzero(np.einsum("gii->gi", self.covariance) <= 0))

    def as_stored(self, axes: tuple[int, ...]) -> "LayerStatistics | None":
        """The statistics of the weight with its axes in another order, if a layout can describe that."""
        layout = self.layout
        stored = replace(layout, shape=tuple(layout.shape[axis] for axis in axes))
        if axes == (1, 0):
            return replace(self, layout=replace(stored, transposed=not layout.transposed))
        if axes[0] or layout.transposed:
            return None
        order = np.arange(layout.inputs).reshape(1, *layout.shape[1:]).transpose(axes).reshape(-1)
        covariance = self.covariance[:, order][:, :, order]
        return replace(self, layout=stored, covariance=covariance, mean=self.mean[:, order])

    def output_variance(self, matrices: Array) -> Array:
        """The variance of each output, as [groups, outputs]."""
        power = np.einsum("goi,goi->go", matrices @ self.covariance, matrices)
        # Rounding can take the difference below zero where an output is all but constant.
        variance: Array = np.maximum(power - np.einsum("goi,gi->go", matrices, self.mean) ** 2, 1e-4 * power)
        return variance

    def importance(self, matrices: Array) -> Array:
        """A positive sensitivity for each output: the measured one, or else a guess from the weights."""
        if self.sensitivity is None:
            # Every layer is taken to bear the same noise relative to its signal.
            variance = np.maximum(self.output_variance(matrices), 0).astype(np.float64)
            guess: Array = 1 / (variance.size * (variance + (variance.mean() or 1)))
            return guess
        # An output that mattered little to this data may matter to other data.
        measured = self.sensitivity.astype(np.float64)
        floor = (_SENSITIVITY_FLOOR + UNSEEN_VECTORS / self.count) * float(measured.mean())
        return measured + (floor or 1e-30)


class Moments:
    """Running sums of vectors and of their outer products, in memory that does not grow with their number."""

    def __init__(self, groups: int, inputs: int) -> None:
        self.count = 0
        self._sum = np.zeros((groups, inputs), np.float64)
        self._products = np.zeros((groups, inputs, inputs), np.float32)
        self._pending: list[Array] = []

    def add(self, vectors: Array) -> None:
        """Take in [groups, count, inputs]."""
        self.count += vectors.shape[1]
        self._pending.append(vectors.astype(np.float32, copy=False))
        # A product of a few vectors costs as much memory traffic as one of many.
        if 4 * sum(each.shape[1] for each in self._pending) >= self._sum.shape[1]:
            self._flush()

    def averages(self) -> tuple[Array, Array]:
        """The covariance and the mean. Nothing may be added afterwards."""
        self._flush()
        self._products /= max(self.count, 1)
        return self._products, (self._sum / max(self.count, 1)).astype(np.float32)

    def _flush(self) -> None:
        if self._pending:
            vectors = np.concatenate(self._pending, axis=1)
            self._pending = []
            with np.errstate(over="ignore", invalid="ignore"):
                self._sum += vectors.sum(axis=1)
                self._products += vectors.transpose(0, 2, 1) @ vectors
