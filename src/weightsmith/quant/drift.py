"""Making up for drift: how far a layer's outputs are from the original's, once earlier layers are rounded.

A part of that can be predicted from the layer's own inputs, and so a change in its weights can undo it.
"""

import os

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.quant.feedback import factorise
from weightsmith.quant.statistics import Moments, capped

# Most of the drift is noise, so the ridge is heavy: an input's power, times this, times inputs over vectors.
_RIDGE = float(os.environ.get("RIDGE", 12))
_FLOOR = 0.2
_FURTHEST = 3  # times the drift that nine tenths of the vectors keep within


class Regression:
    """Ridge regression on one batch of inputs, [vectors, inputs]."""

    def __init__(self, inputs: Array) -> None:
        count, width = inputs.shape
        self._inputs = capped(inputs[None])
        (moments := Moments(1, width)).add(self._inputs)
        hessian, _ = moments.averages()
        np.einsum("gii->gi", hessian)[:] *= (inflation := 1 + _RIDGE * width / count)
        self._factors = factorise(hessian, floor=_FLOOR / inflation)

    def shift_for(self, drift: Array) -> Array:
        """Return the change in the weights that best adds `drift`, [vectors, outputs], to the outputs."""
        with np.errstate(all="ignore"):
            lengths = np.sqrt(np.vecdot(drift, drift))
            drift = drift * np.fmin(_FURTHEST * np.quantile(lengths, 0.9) / lengths, 1)[:, None]
            shift = self._factors.solve(drift.T @ self._inputs[0] / len(drift))
        return shift if np.isfinite(shift).all() else np.zeros_like(shift)
