import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.errors import InputError, UsageError
from weightsmith.core.tensor import ArrayTensor

pytestmark = pytest.mark.filterwarnings("error")


def checkpoint(aliases=None, **values):
    return Checkpoint({name: ArrayTensor(np.asarray(v)) for name, v in values.items()}, aliases=aliases)


def test_values_come_in_file_order_with_ties_once():
    matrix = np.arange(6, dtype=np.float16).reshape(2, 3).T
    source = checkpoint({"tied": "z"}, z=matrix, tied=matrix, empty=np.zeros((0, 2)), a=np.float16(9))
    vector = source.flatten()
    assert (vector.dtype, vector.tolist()) == (np.float16, [0, 3, 1, 4, 2, 5, 9])
    back = source.unflatten(vector)
    assert list(back) == ["z", "tied", "empty", "a"]
    assert back["tied"] is back["z"]
    assert (back["z"].tolist(), back["a"].shape, back["empty"].shape) == (matrix.tolist(), (), (0, 2))


def test_the_two_half_precision_types_meet_in_float32():
    source = checkpoint(a=np.array([2.0**100], ml_dtypes.bfloat16), b=np.array([1 + 2**-10], np.float16))
    vector = source.flatten()
    assert (vector.dtype, vector.tolist()) == (np.float32, [2.0**100, 1 + 2**-10])
    assert source.unflatten(vector)["a"].dtype == ml_dtypes.bfloat16


DTYPES = st.sampled_from(["f2", "f4", "f8", "i1", "i4", "i8", "u1", "u8", "?", "c8"])


@given(st.lists(arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)), max_size=4))
def test_any_mixture_comes_back_exactly_or_is_refused(values):
    source = checkpoint(**{f"t{index}": value for index, value in enumerate(values)})
    numbers = [number for value in values for number in value.reshape(-1).tolist()]
    try:
        vector = source.flatten()
    except InputError:
        assert any(isinstance(number, int) and float(number) != number for number in numbers)
        return
    assert all(a == b or a != a for a, b in zip(numbers, vector.tolist(), strict=True))
    for before, after in zip(values, source.unflatten(vector).values(), strict=True):
        np.testing.assert_array_equal(after, before, strict=True)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (2**53 + 1, None),
        (2**63 - 1, None),
        (2**24 + 1, "float32"),
        (0.1, "bf16"),
        (-1, np.uint8),
        (1j, float),
    ],
)
def test_a_value_that_would_be_lost_is_named(value, dtype):
    with pytest.raises(InputError, match="'step' holds"):
        checkpoint(weight=np.ones(2, np.float32), step=value).flatten(dtype)


def test_the_way_back_rounds_floats_and_refuses_any_other_change():
    source = checkpoint(weight=np.float16(0), step=np.int8(0))
    assert source.unflatten(np.array([0.1, 3])) == {"weight": np.float16(0.1), "step": 3}
    for vector, name in [([1e6, 0], "weight"), ([0, 0.5], "step"), ([0, 300], "step"), ([0, np.nan], "step")]:
        with pytest.raises(InputError, match=name):
            source.unflatten(np.array(vector))
    with pytest.raises(UsageError, match="2 values"):
        source.unflatten(np.zeros(3))
