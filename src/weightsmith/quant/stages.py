"""Rounding a layer's outputs in stages, each making up for the errors of those before it.

This is error feedback on the other side of the matrix: outputs whose gradients correlate can stand in for
each other, as inputs that correlate can.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.quant.feedback import factorise
from weightsmith.quant.statistics import LayerStatistics, Layout

_STAGES = 8  # which have about seven eighths of the gain of going one output at a time
_LEAST_STAGE = 16
_MOST_AT_ONCE = 1 << 22  # weights, where stages only bound the memory


@dataclass(frozen=True)
class Stages:
    outputs: list[Array]  # of each group, that are rounded together
    shares: list[Array]  # for each stage, the share that it takes of each earlier output's error, if any
    left: Array  # the part of each output's importance that later stages cannot undo

    @staticmethod
    def apart(layout: Layout) -> "Stages":
        """Stages with no feedback between them."""
        pieces = -(-layout.groups * layout.outputs * layout.inputs // _MOST_AT_ONCE)
        outputs = np.array_split(np.arange(layout.outputs), min(pieces, layout.outputs))
        return Stages(outputs, [], np.ones(layout.outputs))

    @staticmethod
    def of(layer: LayerStatistics, costs: Array | None = None) -> "Stages":
        """Return the stages, for errors that cost alike in every output until they are `weighted`.

        Where the outputs' errors will have unlike `costs`, the costliest go first, and the rest make up for
        them.
        """
        layout = layer.layout
        count = min(_STAGES, layout.outputs // _LEAST_STAGE)
        if layer.coupling is None or layout.groups > 1 or count < 2:
            return Stages.apart(layout)
        # Neighbours are the most alike, as within an attention head, so they go to different stages.
        stages = [np.arange(first, layout.outputs, count) for first in range(count)]
        if costs is not None:
            stages = np.array_split(np.argsort(-costs, kind="stable"), count)
        feedback = factorise(layer.coupling[None], order=np.concatenate(stages))
        shares, left, start = [], np.ones(layout.outputs), 0
        for stage in stages:
            here = slice(start, start + len(stage))
            within = feedback.shares[0, here, here]
            shares.append(np.linalg.inv(within) @ feedback.shares[0, here, :start])
            left[stage] = feedback.pivots[0, stage] @ within**2
            start = here.stop
        return Stages(stages, shares, left)

    def weighted(self, scales: Array) -> "Stages":
        """Return the stages for errors that cost the square of these `scales`, one for each output."""
        done = np.concatenate(self.outputs)
        shares = [
            (share * scales[done[: share.shape[1]]] / scales[stage, None]).astype(np.float32)
            for stage, share in zip(self.outputs, self.shares, strict=False)
        ]
        return replace(self, shares=shares)

    def round(
        self, weights_of: Callable[[Array], Array], rounder: Callable[[Array, Array, Array], Array]
    ) -> None:
        """Call `rounder` for each stage. It keeps its result, and returns the rounded weights.

        It is given the stage's outputs, their weights as [groups, outputs, inputs], and the values that would
        make up for the errors so far.
        """
        errors = np.empty(0, np.float32)
        for index, stage in enumerate(self.outputs):
            weights = wanted = weights_of(stage)
            done = self.shares[index].shape[1] if self.shares else 0
            if done:
                wanted = weights + self.shares[index] @ errors[:done]
            elif self.shares:
                errors = np.empty((len(self.left), weights.shape[2]), np.float32)
            rounded = rounder(stage, weights, wanted)
            if self.shares:
                errors[done : done + len(stage)] = (weights - rounded)[0]
