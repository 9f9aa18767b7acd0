import hashlib

import ml_dtypes
import numpy as np
import onnx
import pytest

import weightsmith as ws
from tests.formats import damage
from tests.formats.onnx import building as b
from weightsmith.core.tensor import ArrayTensor


def rewritten(path, arrays, output, **options):
    changes = {name: ArrayTensor(array) for name, array in arrays.items()}
    files = damage.model_at(path).rewrite(changes, output.name, **options)
    for name, pieces in files.items():
        damage.save_pieces(pieces, output.parent / name)
    return list(files)


@pytest.mark.parametrize("hold", [b.raw, b.typed])
@pytest.mark.parametrize(
    "dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, ml_dtypes.int4, np.int8, np.int64]
)
def test_a_rewrite_equals_the_model_saved_with_the_new_values(dtype, hold, tmp_path):
    # Varints shrink so far here that the lengths of the messages round them take fewer bytes too.
    old = {name: np.full((7, 9), -3).astype(dtype) for name in b.conv_weights()}
    new = {name: np.eye(7, 9, k).astype(dtype) for k, name in enumerate(old)}
    for before, after in [(old, new), (new, old)]:
        rewritten(b.save(b.everywhere(before, hold), tmp_path / "m.onnx"), after, tmp_path / "new.onnx")
        assert (tmp_path / "new.onnx").read_bytes() == b.everywhere(after, hold).SerializeToString()


def test_exposed_varints_become_the_very_tensors_given(tmp_path):
    new = b.conv_weights(1, np.float16)
    path = b.save(b.everywhere(b.conv_weights(0, np.float16), b.typed), tmp_path / "m.onnx")
    changes = {name: ArrayTensor(array) for name, array in new.items()}
    pieces = list(damage.model_at(path).rewrite(changes, "m.onnx", exposed=True)["m.onnx"])
    assert all(any(piece is tensor for piece in pieces) for tensor in changes.values())
    assert onnx.load(damage.save_pieces(pieces, tmp_path / "new.onnx")) == b.everywhere(new, b.raw)


def test_a_second_copy_of_the_replaced_values_does_not_remain(tmp_path):
    old = b.weights(8)
    twice = b.typed("w", old)
    twice.raw_data = old.tobytes()
    rewritten(b.save(b.model([], [twice]), tmp_path / "m.onnx"), {"w": -old}, tmp_path / "new.onnx")
    assert onnx.load(tmp_path / "new.onnx") == b.model([], [b.raw("w", -old)])


@pytest.mark.parametrize(
    ("options", "output", "files"),
    [
        ({"location": "weights.bin"}, "out/m.onnx", ["weights.bin", "m.onnx"]),
        ({"location": "weights.bin"}, "out/new.onnx", ["new.onnx.data", "new.onnx"]),
        (
            {"all_tensors_to_one_file": False},
            "out/new.onnx",
            ["new.onnx.data", "new.onnx.data.1", "new.onnx"],
        ),
    ],
)
def test_data_files_follow_a_new_name_and_the_graph_comes_last(options, output, files, tmp_path):
    old, new = (
        b.conv_weights(0),
        {"main": b.weights(4, 4, 1, 1, seed=1), "held": b.weights(4, 4, 1, 1, seed=2)},
    )
    path = b.save(b.everywhere(old), tmp_path / "m.onnx", **options)
    assert rewritten(path, new, tmp_path / output) == files
    expected = b.save(b.everywhere(old | new), tmp_path / "expected/m.onnx", **options)
    assert onnx.load(tmp_path / output) == onnx.load(expected)


def with_checksums(tmp_path):
    tensors = [b.raw(name, b.weights(4)) for name in ("changed", "kept")]
    path = b.save(b.model([], tensors), tmp_path / "m.onnx", all_tensors_to_one_file=False)
    proto = onnx.load(path, load_external_data=False)
    for tensor in proto.graph.initializer:
        data = (tmp_path / onnx.external_data_helper.ExternalDataInfo(tensor).location).read_bytes()
        tensor.external_data.add(key="checksum", value=hashlib.sha1(data).hexdigest())
    path.write_bytes(proto.SerializeToString())
    return path


def test_a_data_file_that_fails_its_checksum_is_refused(tmp_path):
    path = with_checksums(tmp_path)
    np.testing.assert_array_equal(ws.load(path)["kept"], b.weights(4))
    (tmp_path / "kept").write_bytes(b.weights(4, seed=1).tobytes())
    with pytest.raises(ws.WeightsmithError, match="kept fails the checksum"):
        ws.load(path)
    onnx.save(onnx.load(path), tmp_path / "again.onnx", save_as_external_data=True, size_threshold=0)
    np.testing.assert_array_equal(ws.load(tmp_path / "again.onnx")["kept"], b.weights(4, seed=1))


def test_only_the_checksums_of_changed_files_are_dropped(tmp_path):
    path = with_checksums(tmp_path)
    rewritten(path, {"changed": b.weights(4, seed=1)}, tmp_path / "new.onnx")
    result = onnx.load(tmp_path / "new.onnx", load_external_data=False).graph.initializer
    assert [any(entry.key == "checksum" for entry in t.external_data) for t in result] == [False, True]
