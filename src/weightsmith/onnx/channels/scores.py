"""Scoring channels by the magnitude of their weights, with no data."""

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.onnx.channels.coupling import AxisUse, Coupling, Cut

# A filter or gain under a tenth of its layer's usual size, and so this much in squares, counts as fading.
_FAINT = 0.01


def magnitude_scores(coupling: Coupling, unit_of: Array) -> Array:
    """Score each unit by the squared norm of the weights that read it, less if its filter is near zero.

    A filter's size is a poor guide otherwise: normalisation evens out the channels, and once it is folded in,
    the largest filters are those whose output varied least.
    """
    size = len(unit_of)
    sums = {use: np.zeros(size) for use in AxisUse}
    counts = {use: np.zeros(size) for use in AxisUse}
    for cut in coupling.cuts:
        if cut.use is not AxisUse.FOLLOWS:
            np.add.at(sums[cut.use], unit_of[cut.ids], _relative_energy(coupling, cut))
            np.add.at(counts[cut.use], unit_of[cut.ids], 1)
    scores = sums[AxisUse.READS]
    for use in (AxisUse.MAKES, AxisUse.SCALES):
        mean = np.divide(sums[use], counts[use], out=np.ones(size), where=counts[use] > 0)
        scores *= np.minimum(mean / _FAINT, 1)
    return scores


def _relative_energy(coupling: Coupling, cut: Cut) -> Array:
    """Return each slice's sum of squares over the mean of those, as layers' scales cannot be compared."""
    values = coupling.static.constant(cut.source)
    assert values is not None  # nothing else is ever given a cut
    others = tuple(axis for axis in range(values.ndim) if axis != cut.axis)
    energy: Array = np.square(values.astype(np.float64)).sum(others)
    if not np.isfinite(energy).all():
        raise InputError(
            f"{cut.source!r} holds NaN or infinity, so its channels cannot be ranked. Export the model again "
            "from a sound checkpoint."
        )
    return energy / (float(energy.mean()) or 1)
