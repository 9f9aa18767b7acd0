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


@pytest.mark.parametrize("name", ["model/model.wsz", "model/deep/er.wsz"])
def test_an_archive_inside_the_original_does_not_pass(tmp_path, cli, name):
    ws.save(TENSORS, tmp_path / "model")
    archive = ws.pack(tmp_path / "model", tmp_path / name).output
    (link := tmp_path / "link.wsz").symlink_to(archive)
    for path in (archive, link):
        outcome = cli("verify", path, "--against", tmp_path / "model")
        assert (outcome.status, "lies inside" in outcome.stdout) == (3, True)
    assert ws.verify(shutil.move(archive, tmp_path / "out.wsz"), against=tmp_path / "model").passed == (
        "deep" not in name  # an empty folder is left, which the archive does not hold
    )


def test_a_shard_that_is_the_base_does_not_pass_with_its_index(tmp_path):
    ws.save(TENSORS, tmp_path / "model", max_shard_size="1KB")
    index, shard = (
        tmp_path / f"model/model{end}" for end in (".safetensors.index.json", "-00001-of-00002.safetensors")
    )
    archive = ws.pack(index, tmp_path / "model.wsz", base=shutil.copy(shard, tmp_path / "base")).output
    assert ws.verify(archive, base=shard, against=index).differences == {
        str(shard): "is a base of the archive"
    }


@pytest.mark.parametrize("folders", ["pp", "pq", "ppp"])
def test_archives_that_need_each_others_originals_do_not_all_pass(tmp_path, cli, folders):
    models = [tmp_path / f"{number}.safetensors" for number in range(len(folders))]
    for number, path in enumerate(models):
        ws.save({name: each + number / 1e4 for name, each in TENSORS.items()}, path)
    for own, other, folder in zip(models, [*models[1:], models[0]], folders, strict=True):
        outcome = cli("verify", ws.pack(own, f"{tmp_path}/{folder}/", base=other).output, "--against", own)
        if own is not models[-1]:
            assert (outcome.status, f"as long as you keep {other}" in outcome.stdout) == (0, True)
    assert (outcome.status, "is needed by" in outcome.stdout) == (3, True)


@pytest.mark.parametrize("target", ["nowhere", "link"])
def test_a_link_that_leads_nowhere_is_a_difference(tmp_path, target):
    ws.save(TENSORS, tmp_path / "model")
    archive = ws.pack(tmp_path / "model").output
    (tmp_path / "model/link").symlink_to(target)
    assert ws.verify(archive, against=tmp_path / "model").differences == {"link": "is not in the archive"}
