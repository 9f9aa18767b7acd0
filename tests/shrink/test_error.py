import math

import ml_dtypes
import numpy as np
import pytest

from weightsmith.core.tensor import ArrayTensor
from weightsmith.shrink.error import array_error, tensor_error


def test_figures_over_many_blocks_agree_with_numpy():
    a = np.random.default_rng(0).normal(size=1_200_000).astype(np.float32)
    b = a.astype(ml_dtypes.bfloat16)
    difference = a.astype(float) - b.astype(float)
    error = tensor_error(ArrayTensor(a), ArrayTensor(b), threads=2)
    assert (error.count, error.differing) == (a.size, np.count_nonzero(difference))
    assert error.max_abs == np.abs(difference).max()
    assert error.rms == pytest.approx(np.sqrt(np.mean(difference**2)))
    assert error.relative_error == pytest.approx(np.linalg.norm(difference) / np.linalg.norm(a.astype(float)))


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (np.int64(2**62 + 1), np.int64(2**62), 1),
        (np.int64(-(2**62) - 3), np.int64(-(2**62)), 3),
        (np.uint64(2**64 - 1), np.uint64(2**64 - 2), 1),
        (np.int64(2**63 - 1), np.int64(-(2**63)), 2.0**64),
        (np.int64(2**53 + 1), 2.0**53, 1),
        (np.uint8(0), np.uint8(255), 255),
        (True, False, 1),
        (3 + 4j, 0.0, 5),
        (math.nan, math.nan, 0),
        (math.inf, math.inf, 0),
        (math.inf, -math.inf, math.inf),
        (math.nan, 1.0, math.inf),
        (1.0, math.nan, math.inf),
        (1e300, -1e300, 2e300),
        (1e-300, 0.0, 1e-300),
    ],
)
def test_awkward_values_have_their_true_distance(a, b, expected):
    error = array_error(np.array([a]), np.array([b]))
    assert error.max_abs == error.rms == expected


def test_a_shared_infinity_does_not_hide_the_relative_error():
    assert array_error(np.array([-np.inf, 4]), np.array([-np.inf, 3])).relative_error == 0.25
