import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import weightsmith as ws
from tests.formats.torch_files import assert_reads_as, joined, model_of
from weightsmith.core.errors import InputError
from weightsmith.core.tensor import ArrayTensor

NUMBERS = arrays.arrays(
    arrays.boolean_dtypes()
    | arrays.integer_dtypes()
    | arrays.floating_dtypes()
    | arrays.complex_number_dtypes(),
    arrays.array_shapes(min_dims=0, min_side=0),
)


@given(NUMBERS, st.sampled_from("CF"), st.sampled_from([(1, 0), (2, 0), (3, 0)]))
def test_any_array_of_numbers_reads_in_native_order(tmp_path, array, order, version):
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array(file, array.copy(order), version)
    assert_reads_as(tmp_path / "a.npy", {"tensor": array})


def test_two_bytes_of_no_type_read_as_bfloat16_with_a_note(tmp_path):
    array = np.arange(4).astype(ml_dtypes.bfloat16)
    np.save(tmp_path / "a.npy", array)
    assert_reads_as(tmp_path / "a.npy", {"tensor": array})
    assert "bfloat16" in model_of(tmp_path / "a.npy").notes[0]


def test_a_pickled_dict_gives_its_arrays(tmp_path):
    weight, bias = np.ones((2, 3), "f4"), np.arange(3)
    np.save(tmp_path / "a.npy", {"conv": [weight, bias]})
    assert_reads_as(tmp_path / "a.npy", {"conv.0": weight, "conv.1": bias})


@pytest.mark.parametrize("array", [np.array(["a"]), np.zeros(2, "i4,f4"), np.zeros(2, "M8[s]")])
def test_an_array_of_other_things_is_refused(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match="no array of numbers"):
        ws.open(tmp_path / "a.npy")


def test_a_file_cut_anywhere_is_said_to_be_truncated(tmp_path):
    path = tmp_path / "a.npy"
    np.save(path, np.ones(4))
    data = path.read_bytes()
    for size in range(1, len(data)):
        path.write_bytes(data[:size])
        with pytest.raises(InputError, match="truncated"):
            ws.open(path)


def test_a_rewritten_file_is_what_numpy_would_have_saved(tmp_path):
    old, new = (np.arange(start, start + 6).astype(">f4").reshape(2, 3).T for start in (0, 10))
    np.save(tmp_path / "old.npy", old)
    np.save(tmp_path / "new.npy", new)
    model = model_of(tmp_path / "old.npy")
    assert model.stored_axes == {"tensor": (1, 0)}
    pieces = model.rewrite({"tensor": ArrayTensor(new.T)}, "a")["a"]
    assert joined(pieces) == (tmp_path / "new.npy").read_bytes()
