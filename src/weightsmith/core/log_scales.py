"""Scale factors as small integers, which every machine turns into exactly the same floats."""

import numpy as np

from weightsmith.core.dtypes import Array

MAX_LOG_SCALE = 1024


def factor_of(log_scales: Array) -> Array:
    """Return the factors: 0, 1, 2, 3, 4, 5 stand for 1, 1.25, 1.5, 1.75, 2, 2.5, and so on both ways."""
    factors: Array = np.ldexp(1 + (log_scales & 3) / 4, log_scales >> 2)
    return factors


def log_scale_of(factors: Array) -> Array:
    """Return the log scales nearest to finite, positive factors, as int16."""
    fraction, exponent = np.frexp(factors)
    log_scales: Array = np.clip(4 * exponent + np.rint(8 * fraction) - 8, -MAX_LOG_SCALE, MAX_LOG_SCALE)
    return log_scales.astype(np.int16)
