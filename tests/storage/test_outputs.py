"""What an output may replace, and that it does so whole or not at all."""

import errno
import fcntl
import os
import shutil

import pytest

import weightsmith as ws
from tests.archive.models import contents, saved, weights
from tests.interruptions import every_interruption
from weightsmith.archive.writer import ArchiveContents, write_archive
from weightsmith.storage.outputs import Output

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"


def filled(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"the old {name}")
    return folder


@pytest.fixture
def sharded(tmp_path):
    ws.save(weights(), tmp_path / "model", max_shard_size="10KB")
    assert sorted(contents(tmp_path / "model")) == [*SHARDS, INDEX]
    return tmp_path / "model"


@pytest.mark.parametrize(
    "job",
    [
        lambda src, *rest, **options: ws.unpack(ws.pack(src, force=True).output, *rest, **options),
        lambda src, *rest, **options: ws.unpack(ws.pack(src / INDEX, force=True).output, *rest, **options),
        lambda *places, **options: ws.prune(*places, sparsity=0.5, **options),
        lambda *places, **options: ws.quantize(*places, scale=4, **options),
        lambda *places, **options: ws.convert(*places, max_shard_size="10KB", **options),
    ],
)
@pytest.mark.parametrize("prefix", ["", "local://"])
def test_no_verb_leaves_an_old_model_for_loaders_to_find(sharded, tmp_path, job, prefix):
    others = ["model.fp16.safetensors", "notes.txt"]
    out = filled(tmp_path / "out", "model.safetensors", "model-00003-of-00003.safetensors", *others)
    before = contents(out)
    with pytest.raises(ws.WeightsmithError, match="--force"):
        job(sharded, f"{prefix}{out}")
    assert contents(out) == before
    job(sharded, f"{prefix}{out}", force=True)
    assert contents(out).keys() == {*SHARDS, INDEX, *others}


@pytest.mark.parametrize(
    ("new", "stale", "kept"),
    [
        ("pytorch_model.bin", "model.safetensors", "adapter_model.safetensors"),
        ("unet/diffusion_pytorch_model.bin", "unet/diffusion_pytorch_model.safetensors", "model.safetensors"),
        ("model.fp16.safetensors", "model.safetensors.index.fp16.json", INDEX),
        ("vocab.bin", "vocab.bin.index.json", "vocab.safetensors"),
    ],
)
def test_a_folder_removes_only_what_would_be_loaded_in_its_place(tmp_path, cli, new, stale, kept):
    saved(weights(), tmp_path / "model" / new)
    out = filled(tmp_path / "out", stale, kept)
    outcome = cli("unpack", ws.pack(tmp_path / "model").output, "-o", out, "--force")
    assert {name for name, data in contents(out).items() if data} == {new, kept}
    assert stale in outcome.stderr


@pytest.mark.parametrize("blocked", ["sub", "sub/deep", "empty"])
def test_a_file_in_a_subfolders_place_changes_nothing(sharded, tmp_path, blocked):
    (filled(sharded, "sub/deep/a.txt") / "empty").mkdir()
    before = contents(out := filled(tmp_path / "out", SHARDS[0], blocked))
    with pytest.raises(ws.WeightsmithError, match=f"{blocked} is a file"):
        ws.unpack(ws.pack(sharded).output, out, force=True)
    assert contents(out) == before


@pytest.mark.parametrize("old", [["out"], ["out/model.safetensors", f"out/{SHARDS[1]}", "out/notes.txt"]])
def test_an_interruption_leaves_all_that_was_there(sharded, tmp_path, old):
    archive = ws.pack(filled(sharded, "sub/deep/a.txt")).output
    shutil.rmtree(sharded)
    before = contents(filled(tmp_path, *old))
    for step in every_interruption(lambda: ws.unpack(archive, tmp_path / "out", force=True)):
        assert contents(tmp_path) == before, step
    assert ws.load(tmp_path / "out").keys() == weights().keys()


@pytest.mark.parametrize("form", ["file", "beside", "folder"])
def test_of_two_runs_that_want_one_name_one_is_refused(tmp_path, monkeypatch, form):
    """The other run wins at the worst moment, after the last look at the name."""
    out, link = tmp_path / "out", os.link

    def overtaken(source, target, **options):
        if target == out:
            filled(tmp_path, "out/theirs" if form == "folder" else "out")
        link(source, target, **options)

    monkeypatch.setattr(os, "link", overtaken)
    output, files = Output(out), {"out.data": [b"ours"], "out": [b"ours"]}
    write = {"file": output.write_file, "beside": output.write_beside, "folder": output.write_folder}[form]
    with pytest.raises(ws.WeightsmithError, match="already exists"):
        write([b"ours"] if form == "file" else files)
    assert [data[:7] for data in contents(tmp_path).values() if data] == [b"the old"]


def test_a_disk_with_no_links_is_written_to(tmp_path, monkeypatch):
    def refuse(*args, **options):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    monkeypatch.setattr(os, "link", refuse)
    Output(tmp_path / "out").write_file([b"whole"])
    assert contents(tmp_path) == {"out": b"whole"}


@pytest.mark.parametrize("is_macos", [False, True])
def test_an_archive_and_then_its_name_reach_the_disk(tmp_path, monkeypatch, is_macos):
    out, synced = tmp_path / "new/out.wsz", []

    def record(descriptor, command=None):
        synced.append((os.fstat(descriptor).st_ino, out.exists(), command))

    monkeypatch.setattr(os, "fsync", record)
    monkeypatch.setattr(fcntl, "fcntl", record)
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    if not is_macos:
        monkeypatch.delattr(fcntl, "F_FULLFSYNC")
    ws.pack(saved(weights(), tmp_path / "m"), out)
    expected = [
        (path.stat().st_ino, path != out, 51 if is_macos else None) for path in (out, out.parent, tmp_path)
    ]
    assert synced == expected


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (["sub", "sub/a.txt"], "'sub' in it is both a file and a folder"),
        (["a", "a"], "twice"),
        (["../a"], "outside"),
    ],
)
def test_an_archive_that_could_not_be_opened_is_not_written(paths, cause):
    contents = ArchiveContents(name="h", entry=None, files=[(path, [("", b"text")]) for path in paths])
    with pytest.raises(ws.WeightsmithError, match=cause):
        write_archive(contents, len, 1, lambda done: None)


@pytest.mark.parametrize(
    ("old", "config", "new"),
    [
        ("diffusion_pytorch_model.bin", "config.json", "diffusion_pytorch_model.safetensors"),
        ("diffusion_pytorch_model.fp16.bin", "config.json", "diffusion_pytorch_model.safetensors"),
        ("adapter_model.bin", "adapter_config.json", "adapter_model.safetensors"),
        ("open_clip_pytorch_model.bin", "open_clip_config.json", "open_clip_model.safetensors"),
        ("consolidated.safetensors", "params.json", "consolidated.safetensors"),
        ("pytorch_model.bin", "config.json", "model.safetensors"),
        ("best_model.bin", "config.json", "model.safetensors"),
    ],
)
def test_a_converted_folder_has_the_name_that_its_library_loads(tmp_path, old, config, new):
    ws.save(weights(), filled(tmp_path / "model", config) / old)
    report = ws.convert(tmp_path / "model", tmp_path / "out")
    assert (contents(tmp_path / "out").keys(), report.notes) == ({config, new}, [])


def test_a_survey_does_not_replace_a_shard_with_its_table(sharded):
    with pytest.raises(ws.WeightsmithError, match="is an input"):
        ws.survey(sharded / INDEX, scale=4, csv=sharded / SHARDS[0], force=True)
