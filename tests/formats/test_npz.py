import io
import zipfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import weightsmith as ws
from tests.formats.test_npy import NUMBERS
from tests.formats.torch_files import assert_reads_as, assert_same, joined, model_of
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.errors import InputError
from weightsmith.core.tensor import ArrayTensor
from weightsmith.formats import npz

SAVERS = [np.savez, np.savez_compressed]
NAMED = st.dictionaries(st.text("ab/.é 0", min_size=1), NUMBERS, max_size=3)


@given(NAMED, st.sampled_from(SAVERS))
def test_what_numpy_saves_reads(tmp_path, arrays, save):
    save(tmp_path / "a.npz", **arrays)
    assert_reads_as(tmp_path / "a.npz", arrays)


@given(NAMED)
def test_numpy_loads_what_is_written(arrays):
    checkpoint = Checkpoint({name: ArrayTensor(array) for name, array in arrays.items()})
    assert_same(dict(np.load(io.BytesIO(joined(npz.write(checkpoint))))), arrays)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("w", ml_dtypes.bfloat16), ("w", ml_dtypes.float8_e5m2), ("a\0", "f4"), ("\ud800", "f4")],
)
def test_what_numpy_would_not_get_back_is_refused_before_anything_is_written(name, dtype):
    with pytest.raises(InputError, match="npz cannot hold"):
        npz.write(Checkpoint({name: ArrayTensor(np.zeros(2, dtype))}))


@pytest.mark.parametrize("exposed", [False, True])
@pytest.mark.parametrize("save", SAVERS)
def test_numpy_loads_a_rewritten_file(tmp_path, save, exposed):
    arrays = {"a": np.zeros(500, "f4"), "label": np.array("cat"), "b": np.ones(3, ">f8"), "c": np.arange(4)}
    save(tmp_path / "a.npz", **arrays)
    new = {"a": np.random.default_rng(0).random(500, "f4"), "b": np.full(3, 2.0)}
    changes = {name: ArrayTensor(array) for name, array in new.items()}
    data = joined(model_of(tmp_path / "a.npz").rewrite(changes, "a", exposed=exposed)["a"])
    assert_same(dict(np.load(io.BytesIO(data))), arrays | new)
    deflated = [
        member.compress_type != zipfile.ZIP_STORED for member in zipfile.ZipFile(io.BytesIO(data)).filelist
    ]
    was = save is np.savez_compressed
    assert deflated == [was and not exposed, was, was and not exposed, was]


def test_members_that_are_no_tensors_are_noted(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.ones(2), labels=np.array(["a"]), state={"step": np.arange(2)})
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr("README", "hello")
    assert_reads_as(tmp_path / "a.npz", {"w": np.ones(2), "state.step": np.arange(2)})
    assert [note.split("'")[1] for note in model_of(tmp_path / "a.npz").notes] == ["labels", "README"]


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_member_that_was_appended_again_keeps_the_name_as_in_numpy(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.zeros(2))
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive, archive.open("w.npy", "w") as member:
        np.save(member, np.ones(2))
    assert_reads_as(tmp_path / "a.npz", {"w": np.load(tmp_path / "a.npz")["w"], "w#2": np.zeros(2)})


def test_a_truncated_file_is_said_to_be_so(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, w=np.ones(99))
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="truncated"):
        ws.open(path)


def test_a_changed_byte_fails_the_crc(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, w=np.full(4, 7.0))
    path.write_bytes(path.read_bytes().replace(np.float64(7).tobytes(), bytes(8), 1))
    with pytest.raises(InputError, match=r"'w\.npy' fails its CRC"):
        ws.load(path)
