"""Scale factors as small integers, which every machine turns into exactly the same floats."""

import numpy as np

from weightsmith.core.dtypes import Array

MAX_NOTCH = 1024


def factor_of(notches: Array) -> Array:
    """Notches 0, 1, 2, 3, 4, 5 stand for 1, 1.25, 1.5, 1.75, 2, 2.5, and so on in both directions."""
    factors: Array = np.ldexp(1 + (notches & 3) / 4, notches >> 2)
    return factors


def notch_of(factors: Array) -> Array:
    """The notches nearest to finite, positive factors, as int16."""
    fraction, exponent = np.frexp(factors)
    notches: Array = np.clip(4 * exponent + np.rint(8 * fraction) - 8, -MAX_NOTCH, MAX_NOTCH)
    return notches.astype(np.int16)
