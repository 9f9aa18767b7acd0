"""Making up for drift: how far a layer's outputs are from the original's, once earlier layers are rounded.

A part of that can be predicted from the layer's own inputs, and so a change in its weights can undo it.
"""

from dataclasses import dataclass, replace

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.quant.feedback import factorise
from weightsmith.quant.statistics import LayerStatistics, Moments, capped

# Most of the drift is noise, so the ridge is heavy: an input's power, times this, times inputs over vectors.
# The loss was about the same at 4 and at 12.
_RIDGE = 6
_FLOOR = 0.2
_FURTHEST = 3  # times the drift that nine tenths of the vectors keep within
_DRIFTED_SHARE = 2 / 3  # of the Hessian to round by. The original's is from more vectors.


@dataclass(frozen=True)
class Correction:
    shift: Array  # [outputs, inputs]: to add to the weights
    hessian: Array  # of the inputs that have drifted

    def blended(self, original: LayerStatistics) -> LayerStatistics:
        """Return the statistics by which to round the shifted weights."""
        return replace(
            original, hessian=original.hessian + _DRIFTED_SHARE * (self.hessian - original.hessian)
        )


class Regression:
    """Ridge regression on one batch of inputs, [vectors, inputs]."""

    def __init__(self, inputs: Array) -> None:
        count, width = inputs.shape
        self._inputs = capped(inputs[None])
        (moments := Moments(1, width)).add(self._inputs)
        self._hessian, _ = moments.averages()
        ridged = self._hessian.copy()
        np.einsum("gii->gi", ridged)[:] *= (inflation := 1 + _RIDGE * width / count)
        self._factors = factorise(ridged, floor=_FLOOR / inflation)

    def correction(self, drift: Array) -> Correction | None:
        """Return the change that best adds `drift`, [vectors, outputs], to the outputs, if all is finite."""
        with np.errstate(all="ignore"):
            lengths = np.sqrt(np.vecdot(drift, drift))
            drift = drift * np.fmin(_FURTHEST * np.quantile(lengths, 0.9) / lengths, 1)[:, None]
            shift = self._factors.solve(drift.T @ self._inputs[0] / len(drift))
        is_finite = np.isfinite(shift).all() and np.isfinite(self._hessian).all()
        return Correction(shift, self._hessian) if is_finite else None
