"""How much each channel matters, judged with no data."""

import numpy as np

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError
from weightsmith.onnx.channels.coupling import Coupling, Role


def magnitude_scores(coupling: Coupling) -> Array:
    """A score for each id: the squared size of the weights that make, scale and read it.

    Each tensor's part is relative to its own mean, since one layer's scale says nothing about another's.
    """
    scores = np.zeros(coupling.size)
    for cut in coupling.cuts:
        name = cut.node.input[cut.position]
        if cut.role is Role.FOLLOWS or (values := coupling.facts.constant(name)) is None:
            continue
        others = tuple(axis for axis in range(values.ndim) if axis != cut.axis)
        energy = np.square(values.astype(np.float64)).sum(others)
        if not np.isfinite(energy).all():
            raise InputError(
                f"{coupling.facts.origin(name)!r} holds NaN or infinity, so its channels cannot be ranked. "
                "Export the model again from a sound checkpoint."
            )
        np.add.at(scores, cut.ids, energy / (energy.mean() or 1))
    return scores
