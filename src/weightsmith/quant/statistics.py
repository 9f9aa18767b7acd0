"""What calibration learns about a layer: what goes into it, and how much each of its outputs matters.

An error `e` in the weights of output `i` adds about `sensitivity[i] * (e @ hessian @ e) / 2` to the KL
divergence of the model's output.
"""

import math
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from weightsmith.core.dtypes import Array

# An average counts as if this many typical vectors had been seen too. That matters only if there were few.
UNSEEN_VECTORS = 4
_SENSITIVITY_FLOOR = 0.1  # a share of the mean in the layer
_LONGEST = 5  # times the usual lengths
_PEAKED = 6  # a vector's largest value over its RMS
RARE = 0.02
CAPPED_TOGETHER = 512  # vectors at least, so that it shows which are rare
_LEAST_BAND, _MOST_PENDING = 192, 1024


@dataclass(frozen=True)
class Layout:
    """How a stored weight maps to matrices of shape [groups, outputs, inputs].

    Linear layers and convolutions store outputs first, and all their other axes are inputs. A `transposed`
    weight, as in ONNX's MatMul and transformers' Conv1D, is stored as [inputs, outputs]. A transposed
    convolution is such a one, whose outputs are each channel at each place of the kernel.
    """

    shape: tuple[int, ...]
    groups: int = 1
    transposed: bool = False
    stacked: bool = False  # the groups have an axis of their own in front, as the experts of a mixture do

    @property
    def outputs(self) -> int:
        """The outputs of one group."""
        if self.transposed:
            return math.prod(self.shape[1 + self.stacked :])
        return self.shape[1] if self.stacked else self.shape[0] // self.groups

    @property
    def inputs(self) -> int:
        """The inputs of one group."""
        if self.transposed:
            return self.shape[1] if self.stacked else self.shape[0] // self.groups
        return math.prod(self.shape[1 + self.stacked :])

    def transpose(self) -> "Layout":
        """Return the layout of a matrix that is stored the other way round."""
        return replace(self, shape=self.shape[::-1], transposed=not self.transposed)

    def to_matrices(self, weight: Array) -> Array:
        if self.transposed:
            return weight.reshape(self.groups, self.inputs, self.outputs).mT
        return weight.reshape(self.groups, self.outputs, self.inputs)

    def from_matrices(self, matrices: Array) -> Array:
        return np.ascontiguousarray(matrices.mT if self.transposed else matrices).reshape(self.shape)


@dataclass(frozen=True)
class LayerStatistics:
    """The statistics of one weight. Layers that read the same input share their arrays.

    An embedding fits the same mould with the roles swapped: its rows are the outputs, their sensitivity is
    how often they are looked up, and the Hessian is that of the gradient that reaches them.
    """

    layout: Layout
    hessian: Array  # [groups, inputs, inputs]: the mean of x xᵀ, with the mean of x left in
    mean: Array  # [groups, inputs]
    count: int  # the input vectors that were averaged
    sensitivity: Array | None = None  # [groups, outputs]
    coupling: Array | None = None  # [outputs, outputs]: the correlation of the outputs' gradients

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(np.einsum("gii->gi", self.hessian)).all())

    @property
    def dead_inputs(self) -> int:
        """How many inputs were zero throughout."""
        return int(np.count_nonzero(np.einsum("gii->gi", self.hessian) <= 0))

    def as_stored(self, axes: tuple[int, ...]) -> "LayerStatistics | None":
        """Return the statistics of the weight with its axes reordered, if a layout can describe that."""
        layout = self.layout
        stored = replace(layout, shape=tuple(layout.shape[axis] for axis in axes))
        if axes == (1, 0):
            return replace(self, layout=layout.transpose())
        if axes[0] or layout.transposed or layout.stacked:
            return None
        order = np.arange(layout.inputs).reshape(1, *layout.shape[1:]).transpose(axes).reshape(-1)
        return replace(self.of_inputs(order), layout=stored)

    def of_inputs(self, order: Array) -> "LayerStatistics":
        """Return the statistics of the weight with its inputs in this order."""
        return replace(self, hessian=self.hessian[:, order][:, :, order], mean=self.mean[:, order])

    def of_rows(self, group: int, rows: Array) -> "LayerStatistics":
        """Return the statistics of a matrix [outputs, inputs] that holds these outputs of one group."""
        alone = len(self.hessian) == 1
        return LayerStatistics(
            Layout((len(rows), self.layout.inputs)),
            self.hessian if alone else self.hessian[group, None],
            self.mean if alone else self.mean[group, None],
            self.count,
            None if self.sensitivity is None else self.sensitivity[group, None][:, rows],
            None if self.coupling is None else self.coupling.take(rows, axis=0).take(rows, axis=1),
        )

    def with_outputs_scaled(self, factors: Array) -> "LayerStatistics":
        """Return the statistics once factors that scaled the outputs are folded into the layer."""
        if self.sensitivity is None:
            return self
        squares = np.repeat(np.square(factors), self.sensitivity.size // factors.size)
        squares = squares.reshape(self.sensitivity.shape)
        sensitivity = np.divide(self.sensitivity, squares, out=np.zeros(squares.shape), where=squares > 0)
        return replace(self, sensitivity=sensitivity, coupling=None)

    def output_variance(self, matrices: Array) -> Array:
        """Return the variance of each output, as [groups, outputs]."""
        power = np.einsum("goi,goi->go", matrices @ self.hessian, matrices)
        # Rounding can take the difference below zero where an output is all but constant.
        variance: Array = np.maximum(power - np.einsum("goi,gi->go", matrices, self.mean) ** 2, 1e-4 * power)
        return variance

    def loss(self, matrices: Array, rounded: Array) -> float:
        """Return the loss that is expected of using `rounded` in place of the matrices."""
        errors = rounded - matrices
        power = np.einsum("goi,goi->go", errors @ self.hessian, errors, dtype=np.float64)
        return float((self.importance(matrices) * power).sum()) / 2

    def importance(self, matrices: Array) -> Array:
        """Return a positive sensitivity for each output: as measured, or else guessed from the weights."""
        if self.sensitivity is None:
            # Every layer is taken to bear the same noise relative to its signal.
            variance = np.maximum(self.output_variance(matrices.astype(np.float32, copy=False)), 0).astype(
                np.float64
            )
            guess: Array = 1 / (variance.size * (variance + (variance.mean() or 1)))
            return guess
        # An output that mattered little to this data may matter to other data.
        measured = self.sensitivity.astype(np.float64)
        floor = (_SENSITIVITY_FLOOR + UNSEEN_VECTORS / self.count) * float(measured.mean())
        return measured + (floor or 1e-30)


class ModelStatistics(Protocol):
    """The statistics of a model's weights, by name."""

    def __contains__(self, name: object) -> bool: ...

    def of_group(self, name: str, group: int) -> LayerStatistics:
        """Return those of one matrix of a weight, without reading the others'."""


def capped(vectors: Any, library: ModuleType = np, rare: float = RARE) -> Any:
    """Return a batch of inputs, [groups, count, inputs], with its massive activations shortened.

    A token that attention rests on can be thousands of times as long as the others, all in a few channels.
    Left whole, it would be all that a Hessian shows, and error feedback would wreck the layer for every other
    token. A norm follows, so its errors count only in proportion, but they reach all the later tokens. Noise
    on such a token costs about as much as if its length were the geometric mean of its own and the limit.
    Long vectors that are not `rare`, or are spread over many channels, are a signal, and stay.
    """
    with np.errstate(all="ignore"):
        squares = (vectors * vectors).sum((0, 2)), library.amax(abs(vectors), (0, 2)) ** 2
        lengths, peaks = (np.sqrt(np.asarray(library.asarray(each, device="cpu"))) for each in squares)
        live = lengths[lengths > 0]
        most = _LONGEST * np.quantile(live, 1 - rare) if live.size else np.inf
        is_peaked = peaks * math.sqrt(vectors.shape[0] * vectors.shape[2]) > _PEAKED * lengths
        if not (is_massive := is_peaked & (lengths > most)).any():
            return vectors
        factors = np.where(is_massive, np.sqrt(most / lengths), 1).astype(np.float32)
        return vectors * library.asarray(factors[:, None], device=vectors.device)


class Moments:
    """Running sums of vectors and of their outer products, in memory that does not grow with their number.

    `library` is NumPy or torch. The sums stay on the device of the vectors. With `caps`, those are `capped`.
    """

    def __init__(self, groups: int, inputs: int, library: ModuleType = np, *, caps: bool = False) -> None:
        self.count, self.inputs, self._caps = 0, inputs, caps
        self._shape, self._library = (groups, inputs), library
        self._sums: tuple[Any, Any] | None = None
        self._pending: list[Any] = []
        # A product of a few vectors costs as much memory traffic as one of many.
        self._summed, self._batch = 0, max(min(inputs // 4, _MOST_PENDING), CAPPED_TOGETHER * caps)
        # The products are symmetric, so each band of rows is summed only from its diagonal on.
        self._band = max(_LEAST_BAND, -(-inputs // 8))

    def add(self, vectors: Any) -> None:
        """Take in float32 [groups, count, inputs], which must not be changed afterwards."""
        self.count += vectors.shape[1]
        self._pending.append(vectors)
        if self.count - self._summed >= self._batch:
            self._flush()

    def averages(self) -> tuple[Array, Array]:
        """Return the Hessian and the mean. Nothing may be added afterwards."""
        self._flush()
        if self._sums is None:
            return np.zeros((*self._shape, self._shape[1]), np.float32), np.zeros(self._shape, np.float32)
        products, sums = (np.asarray(self._library.asarray(each, device="cpu")) for each in self._sums)
        for start in range(0, self._shape[1], self._band):
            stop = start + self._band
            products[:, stop:, start:stop] = products[:, start:stop, stop:].mT
        products /= max(self.count, 1)
        return products, (sums / max(self.count, 1)).astype(np.float32)

    def _flush(self) -> None:
        if not self._pending:
            return
        xp, (groups, inputs) = self._library, self._shape
        vectors, self._pending = xp.asarray(xp.concat(self._pending, axis=1), dtype=xp.float32), []
        vectors, self._summed = capped(vectors, xp) if self._caps else vectors, self.count
        if self._sums is None:
            shapes = ((groups, inputs, inputs), xp.float32), (self._shape, xp.float64)
            products, sums = (xp.zeros(shape, dtype=dtype, device=vectors.device) for shape, dtype in shapes)
            self._sums = products, sums
        products, sums = self._sums
        with np.errstate(over="ignore", invalid="ignore"):
            sums += vectors.sum(1)
            for start in range(0, inputs, self._band):
                band = slice(start, start + self._band)
                products[:, band, start:] += vectors[..., band].mT @ vectors[..., start:]
