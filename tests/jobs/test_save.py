import json

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file as load_arrays
from safetensors.torch import load_file

import weightsmith as ws

LOADERS = {
    "safetensors": load_arrays,
    "npz": lambda path: dict(np.load(path)),
    "pt": lambda path: {name: tensor.numpy() for name, tensor in torch.load(path, weights_only=True).items()},
    "wsz": ws.load,
}


@pytest.mark.parametrize("suffix", LOADERS)
def test_arrays_in_any_layout_load_in_the_formats_own_library(tmp_path, suffix):
    grid = np.arange(12, dtype=np.float32).reshape(3, 4)
    arrays = {
        "t": grid.T,
        "big": grid.astype(">i4"),
        "scalar": np.float64(2),
        "empty": grid[:0],
        "b": grid > 4,
    }
    ws.save(arrays, tmp_path / f"m.{suffix}")
    loaded = LOADERS[suffix](tmp_path / f"m.{suffix}")
    assert loaded.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name], array.astype(array.dtype.newbyteorder("=")), strict=True)


def test_torch_tensors_and_metadata_are_kept(tmp_path):
    weight = torch.nn.Parameter(torch.randn(3, 2, dtype=torch.bfloat16))
    ws.save({"w": weight, "t": weight.T}, tmp_path / "m.safetensors", metadata={"step": "7"})
    with safe_open(tmp_path / "m.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "step": "7"}
        assert torch.equal(file.get_tensor("w"), weight)
        assert torch.equal(file.get_tensor("t"), weight.T)


def test_ties_stay_ties_in_a_pt_file_and_equal_values_do_not_become_one(tmp_path):
    array, tensor = np.ones(4, ml_dtypes.bfloat16), torch.ones(2, 2)
    tensors = {"a": array, "b": array, "c": array.copy(), "x": tensor, "y": tensor.detach(), "z": tensor.T}
    ws.save(tensors, tmp_path / "m.pt")
    at = {name: each.data_ptr() for name, each in torch.load(tmp_path / "m.pt", weights_only=True).items()}
    assert at["a"] == at["b"] != at["c"]
    assert at["x"] == at["y"] != at["z"]


def test_an_open_checkpoint_saves_with_its_metadata(tmp_path):
    ws.save({"w": np.arange(3)}, tmp_path / "a.safetensors", metadata={"k": "v"})
    ws.save(ws.open(tmp_path / "a.safetensors"), tmp_path / "b.safetensors")
    assert (tmp_path / "a.safetensors").read_bytes() == (tmp_path / "b.safetensors").read_bytes()


def test_shards_stay_within_the_size_unless_one_tensor_is_larger(tmp_path):
    arrays = {name: np.zeros(size, np.uint8) for name, size in zip("abcd", [600, 400, 1500, 1], strict=True)}
    ws.save(arrays, tmp_path / "net.safetensors", max_shard_size="1kB")
    index = json.loads((tmp_path / "net.safetensors.index.json").read_text())
    shards = [f"net-0000{n}-of-00003.safetensors" for n in (1, 1, 2, 3)]
    assert index == {"metadata": {"total_size": 2501}, "weight_map": dict(zip("abcd", shards, strict=True))}
    assert [sorted(load_file(tmp_path / shard)) for shard in shards[1:]] == [["a", "b"], ["c"], ["d"]]


def test_shards_replace_an_earlier_single_file_only_by_force(tmp_path):
    ws.save({"old": np.zeros(1)}, tmp_path / "model.safetensors")
    arrays = {"a": np.zeros(2), "b": np.zeros(2)}
    with pytest.raises(ws.WeightsmithError, match="already exists"):
        ws.save(arrays, tmp_path / "model.safetensors.index.json", max_shard_size=16)
    ws.save(arrays, tmp_path, max_shard_size=16, force=True)
    assert not (tmp_path / "model.safetensors").exists()
    assert list(ws.load(tmp_path)) == ["a", "b"]


@pytest.mark.parametrize(
    ("tensors", "name", "options", "message"),
    [
        ({"w": [1, 2]}, "m.npz", {}, "'w' is a list"),
        ({"w": np.array(["text"])}, "m.npz", {}, "'w' has the dtype"),
        ({3: np.zeros(1)}, "m.npz", {}, "must be a string"),
        (np.zeros(1), "m.npz", {}, "mapping"),
        ({"w": torch.empty(2, device="meta")}, "m.pt", {}, "meta tensor"),
        ({"w": np.zeros(1, np.complex128)}, "m.safetensors", {}, "cannot hold 'w'"),
        ({}, "m.safetensors", {"metadata": {"step": 7}}, "strings"),
        ({}, "m.npz", {"metadata": {"step": "7"}}, "no metadata"),
        ({}, "m.xyz", {}, "unknown suffix"),
        ({}, ".", {"format": "npz"}, "Only safetensors"),
        ({}, "m.gguf", {}, "does not write gguf"),
        ({}, "m.pt", {"max_shard_size": "1GB"}, "Only safetensors"),
        ({}, "m.safetensors", {"max_shard_size": "0"}, "not a size"),
    ],
)
def test_what_cannot_be_saved_is_named_and_nothing_is_written(tmp_path, tensors, name, options, message):
    with pytest.raises(ws.WeightsmithError, match=message):
        ws.save(tensors, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())
