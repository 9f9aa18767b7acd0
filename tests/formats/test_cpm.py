import random
import struct

import ml_dtypes
import numpy as np
import pytest

import weightsmith as ws
from tests.formats import damage
from weightsmith.core.blob import BytesBlob
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.tensor import ArrayTensor, ComputedTensor
from weightsmith.formats import cpm

ARRAYS = {
    "z.weight": np.arange(6, dtype=np.float16).reshape(2, 3),
    "名.weight": np.array([-128, 0, 127], np.int8),
    "scalar": np.array(1.5, np.float16),
    "empty": np.zeros((0, 4), np.float16),
}


def by_the_book(arrays):
    data = struct.pack("<I", len(arrays))
    for name, array in arrays.items():
        data += struct.pack("<I", len(name.encode())) + name.encode() + bytes([array.ndim])
        data += np.array([*array.shape, array.nbytes], "<u4").tobytes()
        data += bytes([array.dtype == np.float16]) + array.tobytes()
    return data


def written(arrays, folder):
    checkpoint = Checkpoint({name: ArrayTensor(array) for name, array in arrays.items()})
    return damage.save_pieces(cpm.write(checkpoint), folder / "out.ckpt").read_bytes()


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model.ckpt").write_bytes(by_the_book(ARRAYS))
    return tmp_path / "model.ckpt"


def test_tensors_are_read_in_file_order(path):
    loaded = ws.load(path)
    assert list(loaded) == list(ARRAYS)
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)


def test_writing_follows_the_layout_and_keeps_the_order(tmp_path):
    assert written(ARRAYS, tmp_path) == by_the_book(ARRAYS)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, ml_dtypes.bfloat16])
def test_other_floats_become_float16(dtype, tmp_path):
    array = np.array([0.1, -3, 65000, np.inf, 1 + 2**-11 + 2**-40]).astype(dtype)
    assert written({"w": array}, tmp_path) == by_the_book({"w": array.astype(np.float16)})


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"big": np.array([1, np.inf, 65520], np.float32)}, "'big' holds 65520, which overflows"),
        ({"steps": np.array([1])}, "'steps', which is int64"),
        ({"flags": np.array([True])}, "'flags', which is bool"),
        ({"": np.float16([1])}, "the name ''"),
        ({}, "at least one tensor"),
    ],
)
def test_what_the_format_cannot_hold_is_named(arrays, message, tmp_path):
    with pytest.raises(ws.WeightsmithError, match=message):
        written(arrays, tmp_path)


def test_a_tensor_of_4_gib_is_refused_before_it_is_read():
    with pytest.raises(ws.WeightsmithError, match=r"'huge'.*under 4 GiB"):
        cpm.write(Checkpoint({"huge": ComputedTensor(np.dtype("float32"), (2**16, 2**15), None)}))


def test_trailing_bytes_are_not_called_truncation(path):
    path.write_bytes(path.read_bytes() + b"xx")
    with pytest.raises(ws.WeightsmithError, match="2 trailing bytes"):
        ws.load(path)


def test_other_binary_files_are_not_claimed():
    rng = random.Random(0)
    tokens = [np.array([3, 8, *range(97, 200)], dtype).tobytes() for dtype in ("<u2", "<u4", "<u8")]
    for data in [*tokens, bytes(64), *(rng.randbytes(64) for _ in range(2000))]:
        assert not cpm.recognises(data[:512], BytesBlob("x", data))


def test_a_file_cut_anywhere_is_called_truncated(path):
    damage.check_every_cut_says_truncated(path, start=1)


def test_mutants_raise_only_our_errors(path):
    damage.check_mutants_raise_only_our_errors(path)
