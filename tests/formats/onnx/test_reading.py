import random
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import weightsmith as ws
from tests.formats import damage
from tests.formats.onnx import building as b
from weightsmith.core.blob import BytesBlob
from weightsmith.formats.onnx import recognises

NUMERIC_TYPES = sorted(set(helper.get_all_tensor_dtypes()) - {onnx.TensorProto.STRING})


def external(name, shape, **entries):
    tensor = onnx.TensorProto(name=name, dims=shape, data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def sparse(indices):
    return helper.make_sparse_tensor(b.raw("s", np.float32([5, 7])), b.raw("", np.array(indices)), [2, 3])


@pytest.mark.parametrize("hold", [b.raw, b.typed])
@pytest.mark.parametrize("code", NUMERIC_TYPES, ids=onnx.TensorProto.DataType.Name)
def test_every_type_reads_as_the_library_reads_it(code, hold, tmp_path):
    dtype = helper.tensor_dtype_to_np_dtype(code)
    values = np.arange(1, 16).reshape(3, 5) * (1 if "u" in dtype.name else -1) ** np.arange(5)
    proto = hold("w", values.astype(dtype))
    expected = onnx.numpy_helper.to_array(proto)
    tensor = ws.open(b.save(b.model([], [proto]), tmp_path / "m.onnx"))["w"]
    assert (tensor.dtype, tensor.shape, tensor.numpy().tobytes()) == (dtype, (3, 5), expected.tobytes())
    assert tensor.read(3, 10).tobytes() == expected.ravel()[3:10].tobytes()


def test_long_runs_of_varints_are_read_by_range(tmp_path):
    rng = np.random.default_rng(0)
    values = rng.integers(-(2**63), 2**63, 150_000) >> rng.integers(0, 64, 150_000)
    tensor = ws.open(b.save(b.model([], [b.typed("w", values)]), tmp_path / "m.onnx"))["w"]
    np.testing.assert_array_equal(tensor.numpy(), values)
    np.testing.assert_array_equal(tensor.read(30_001, 120_007), values[30_001:120_007])


def test_values_that_are_not_packed_are_read(tmp_path):
    tensor = b"\x08\x02\x10\x01\x42\x01w" + b"".join(b"\x25" + np.float32(v).tobytes() for v in (1.5, -2))
    graph = b"\x2a" + bytes([len(tensor)]) + tensor
    data = b"\x08\x02\x3a" + bytes([len(graph)]) + graph
    assert onnx.ModelProto.FromString(data).graph.initializer[0].float_data == [1.5, -2]
    (tmp_path / "m.onnx").write_bytes(data)
    assert ws.load(tmp_path / "m.onnx")["w"].tolist() == [1.5, -2]


@pytest.mark.parametrize(
    "options",
    [{}, {"location": "m.data", "convert_attribute": True}, {"all_tensors_to_one_file": False}],
    ids=["inline", "one data file", "a file each"],
)
def test_tensors_are_found_in_nodes_subgraphs_and_functions(options, tmp_path):
    arrays = b.conv_weights()
    loaded = ws.load(b.save(b.everywhere(arrays), tmp_path / "m.onnx", **options))
    assert loaded.keys() == {*arrays, "flag"}
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)


def test_constants_given_as_plain_numbers_are_tensors(tmp_path):
    values = {"value_float": 0.5, "value_floats": [1.0, 2.5], "value_int": -3, "value_ints": [300, -1]}
    nodes = [b.node("Constant", [], [key], **{key: value}) for key, value in values.items()]
    loaded = ws.load(b.save(b.model(nodes), tmp_path / "m.onnx"))
    assert {name: array.tolist() for name, array in loaded.items()} == values


def test_the_main_graph_keeps_a_name_that_others_reuse(tmp_path):
    then, other = (b.graph([], [b.raw("w", np.float32([value]))], ()) for value in (2, 1))
    nodes = [b.node("If", ["x"], ["y"], else_branch=other, then_branch=then)]
    proto = b.model(nodes, [b.raw("w", np.float32([0])), b.raw("w#2", np.float32([9]))])
    loaded = ws.load(b.save(proto, tmp_path / "m.onnx"))
    assert {name: array.item() for name, array in loaded.items()} == {"w": 0, "w#2": 9, "w#3": 1, "w#4": 2}


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers_read_as_dense(indices, tmp_path):
    tensor = ws.open(b.save(b.model([], sparse_initializer=[sparse(indices)]), tmp_path / "m.onnx"))["s"]
    assert tensor.numpy().tolist() == [[0, 5, 0], [0, 0, 7]]
    assert tensor.read(2, 6).tolist() == [0, 0, 0, 7]


def test_a_small_file_cannot_claim_a_vast_sparse_tensor(tmp_path):
    vast = sparse([1, 5])
    vast.dims[0] = 2**40
    with pytest.raises(ws.WeightsmithError, match="past the limit"):
        ws.open(b.save(b.model([], sparse_initializer=[vast]), tmp_path / "m.onnx"))


def test_strings_are_passed_over_with_a_note(tmp_path):
    labels = helper.make_tensor("labels", onnx.TensorProto.STRING, [1], [b"cat"])
    model = damage.model_at(b.save(b.model([], [labels]), tmp_path / "m.onnx"))
    assert not model.checkpoint
    assert "'labels'" in model.notes[0]


def test_tensors_on_one_range_are_tied_and_other_overlaps_are_fixed(tmp_path):
    (tmp_path / "data").write_bytes(np.arange(10, dtype=np.float32).tobytes())
    offsets = {"a": 0, "tied": 0, "c": 16, "d": 24}
    tensors = [external(name, [4], location="data", offset=offset) for name, offset in offsets.items()]
    model = damage.model_at(b.save(b.model([], tensors), tmp_path / "m.onnx"))
    assert model.checkpoint.aliases == {"tied": "a"}
    assert model.fixed.keys() == {"c", "d"}
    assert [storage.name for storage in model.storages["data"]] == ["a", "c"]
    assert model.checkpoint["d"].numpy().tolist() == [6, 7, 8, 9]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "gone.data"}, "'gone.data', which is missing"),
        ({"location": "../outside"}, "outside its folder"),
        ({"location": "short"}, "short is truncated"),
        ({"location": "short", "length": 8}, "shape of 'w' does not fit"),
        ({"location": "short", "offset": -1}, "'w' does not say where"),
    ],
)
def test_bad_external_data_is_named(entries, message, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "outside").write_bytes(bytes(16))
    (tmp_path / "in/short").write_bytes(bytes(8))
    (tmp_path / "in/m.onnx").write_bytes(b.model([], [external("w", [4], **entries)]).SerializeToString())
    with pytest.raises(ws.WeightsmithError, match=message):
        ws.open(tmp_path / "in/m.onnx")


def test_reading_imports_neither_onnx_nor_protobuf(tmp_path):
    path = b.save(b.everywhere(b.conv_weights()), tmp_path / "m.onnx")
    script = (
        "import sys; sys.modules.update({'onnx': None, 'google.protobuf': None}); "
        "import weightsmith; assert weightsmith.load(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)


def test_other_protobufs_text_and_noise_are_not_claimed():
    rng = random.Random(0)
    others = [
        b"\x0a\x0e\x0a\x05<unk>\x15\0\0\0\0\x18\x02" * 9,  # a SentencePiece vocabulary
        b.raw("input", b.weights(3, 4)).SerializeToString(),
        b.graph([b.node("Relu", ["x"], ["y"])]).SerializeToString(),
        b": a line of text\n" * 9,
        b"\x08\x03" * 500,
        np.arange(8, 99).tobytes(),
        *(rng.choice((b"", b"\x08\x07")) + rng.randbytes(200) for _ in range(2000)),
    ]
    assert not [data for data in others if recognises(data[:512], BytesBlob("x", data))]


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    proto = b.model([b.node("Conv", ["x", "w"], ["y"])], [b.raw("w", b.weights(8, 8, 1, 1))])
    proto.producer_name, proto.producer_version = "an exporter", "1.0"
    del proto.opset_import[1]
    damage.check_every_cut_says_truncated(b.save(proto, tmp_path / "m.onnx"), start=1)


def test_mutants_raise_only_our_errors(tmp_path):
    (tmp_path / "data").write_bytes(bytes(64))
    proto = b.everywhere({name: b.weights(1, 2, dtype=np.float16) for name in b.conv_weights()}, b.typed)
    proto.graph.initializer.extend([external("e", [4], location="data", offset=8), b.raw("r", b.weights(2))])
    proto.graph.sparse_initializer.append(sparse([[0, 1], [1, 2]]))
    proto.graph.node.extend(
        [
            b.node("Constant", [], ["n"], value_ints=[1, 2]),
            b.node("Transpose", ["main"], ["t"], perm=[1, 0]),
            b.node("Gemm", ["x", "t", "r"], ["z"], transB=1),
        ]
    )
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    damage.check_mutants_raise_only_our_errors(tmp_path / "m.onnx")
