import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.archive.reference import round_once, to_words
from weightsmith.core import strided
from weightsmith.core.blob import BytesBlob
from weightsmith.core.dtypes import DTYPES, round_to
from weightsmith.core.tensor import ArrayTensor, StoredTensor


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 40)), max_size=4), st.integers(0, 9), st.data())
def test_any_range_of_a_strided_view_reads_as_numpy_does(axes, offset, data):
    shape, strides = [n for n, _ in axes], [s for _, s in axes]
    base = np.arange(1000, dtype=np.int32)
    expected = np.lib.stride_tricks.as_strided(base[offset:], shape, [4 * s for s in strides]).ravel()
    start = data.draw(st.integers(0, expected.size))
    stop = data.draw(st.integers(start, expected.size))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(strided, "_WINDOW_BYTES", 64)
        view = strided.StridedTensor(ArrayTensor(base), offset, shape, strides)
        assert np.array_equal(view.read(start, stop), expected[start:stop])


def test_values_of_under_a_byte_are_read_from_the_lowest_bit_up():
    tensor = StoredTensor(BytesBlob("b", bytes([0x21, 0x43])), 0, DTYPES["uint4"], [4])
    assert tensor.read(1, 4).tolist() == [2, 3, 4]


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e5m2"])
def test_float64_is_rounded_once(name):
    dtype = DTYPES[name]
    points = np.arange(1, 120, dtype=f"u{dtype.itemsize}").view(dtype).astype(np.float64)
    ties = (points[1:] + points[:-1]) / 2
    values = np.concatenate([ties, ties * (1 + 1e-12), -ties * (1 - 1e-12)])
    assert to_words(round_to(values, dtype).tobytes(), dtype.itemsize) == [
        round_once(v, dtype) for v in values
    ]
