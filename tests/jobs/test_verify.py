"""`verify --against` passes only for what could be deleted."""

import shutil

import numpy as np
import pytest

import weightsmith as ws

TENSORS = {name: np.random.default_rng(0).normal(size=(16, 32)).astype("float32") for name in "ab"}


@pytest.mark.parametrize("name", ["model", "model.safetensors"])
def test_an_archive_does_not_pass_against_itself(tmp_path, name):
    ws.save(TENSORS, tmp_path / name)
    archive = ws.pack(tmp_path / name).output
    assert ws.verify(archive, against=archive).differences == {archive: "is the archive itself"}
    assert ws.verify(archive, against=shutil.copy(archive, tmp_path / "copy.wsz")).passed


def test_a_file_of_the_base_does_not_pass(tmp_path):
    for name in ("base", "copy"):
        ws.save(TENSORS, tmp_path / name)
    archive = ws.pack(tmp_path / "copy", base=tmp_path / "base").output
    needed = tmp_path / "base/model.safetensors"
    assert ws.verify(archive, against=needed).differences == {str(needed): "is part of a base of the archive"}
    assert ws.verify(archive, against=tmp_path / "copy/model.safetensors").passed


def test_a_shard_is_compared_with_itself_and_not_with_the_index(tmp_path):
    ws.save(TENSORS, tmp_path / "model", max_shard_size="1KB")
    archive = ws.pack(tmp_path / "model/model.safetensors.index.json", tmp_path / "model.wsz").output
    assert ws.verify(archive, against=tmp_path / "model/model-00002-of-00002.safetensors").passed


def test_an_empty_folder_that_would_not_come_back_does_not_pass(tmp_path):
    ws.save(TENSORS, tmp_path / "model")
    (tmp_path / "model/logs").mkdir()
    archive = ws.pack(tmp_path / "model").output
    assert ws.verify(archive, against=tmp_path / "model").passed
    (tmp_path / "model/later").mkdir()
    assert ws.verify(archive, against=tmp_path / "model").differences == {"later/": "is not in the archive"}
