import json
import os
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors import deserialize

import weightsmith as ws
from tests.archive import reference
from tests.archive.models import contents, saved, weights
from tests.codecs.shapes import normal
from weightsmith.core.dtypes import DTYPES

COMMAND = [sys.executable, "-c", "from weightsmith.cli.app import main; main()"]


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "model"
    shards = {"model-1.safetensors": weights(0), "model-2.safetensors": {"head.weight": normal((9, 48))}}
    for name, tensors in shards.items():
        saved(tensors, root / name)
    weight_map = {tensor: name for name, tensors in shards.items() for tensor in tensors}
    (root / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (root / "logs" / "empty").mkdir(parents=True)
    (root / "logs" / "naïve [run].txt").write_text("loss 0.5\n" * 100)
    (root / "done").touch()
    return root


def test_a_file_comes_back_under_its_name(tmp_path, cli):
    original = saved(weights(), tmp_path / "model.safetensors").read_bytes()
    report = cli("pack", tmp_path / "model.safetensors", "--json").json
    assert report["output_bytes"] == (tmp_path / "model.safetensors.wsz").stat().st_size < 0.9 * len(original)
    assert not report["lossy"]
    (tmp_path / "model.safetensors").unlink()
    assert cli("unpack", tmp_path / "model.safetensors.wsz").status == 0
    assert (tmp_path / "model.safetensors").read_bytes() == original


def test_a_folder_comes_back_whole(folder, tmp_path):
    ws.unpack(ws.pack(folder).output, tmp_path / "out")
    assert contents(tmp_path / "out") == contents(folder)


def test_an_index_takes_its_shards_and_nothing_else(folder, tmp_path):
    ws.unpack(ws.pack(folder / "model.safetensors.index.json", tmp_path / "a.wsz").output, tmp_path / "out")
    assert contents(tmp_path / "out") == {k: v for k, v in contents(folder).items() if k.startswith("model")}


def test_an_archive_is_a_source_like_any_other(folder, tmp_path):
    first = ws.pack(folder).output
    assert {k: v.tobytes() for k, v in ws.load(first).items()} == {
        k: v.tobytes() for k, v in ws.load(folder).items()
    }
    assert contents(ws.pack(first, tmp_path / "again.wsz").output) == contents(first)


def test_every_safetensors_dtype_survives_saving_packing_and_loading(tmp_path):
    names = [name for name in DTYPES if name not in ("complex128", "int4", "uint4", "int2", "uint2")]
    ones = np.random.default_rng(0).integers(0, 2, (20, 24, 8), np.uint8)
    tensors = {name: ones[..., : DTYPES[name].itemsize].copy().view(DTYPES[name])[..., 0] for name in names}
    ws.save(tensors, tmp_path / "a.wsz")
    loaded = ws.load(tmp_path / "a.wsz")
    assert {k: (v.dtype, v.tobytes()) for k, v in loaded.items()} == {
        k: (v.dtype, v.tobytes()) for k, v in tensors.items()
    }
    read = dict(deserialize(contents(ws.unpack(tmp_path / "a.wsz").output)))
    assert len({entry["dtype"] for entry in read.values()}) == 22
    assert all(entry["shape"] == [20, 24] for entry in read.values())


def test_reading_one_tensor_does_not_decode_its_neighbour(tmp_path):
    tensors = {name: normal((64, 64), seed=seed) for seed, name in enumerate("abc")}
    path = tmp_path / "a.wsz"
    ws.pack(saved(tensors, tmp_path / "m"), path)
    index, blocks = reference.split_archive(path.read_bytes())
    block = blocks[index["files"][0]["tensors"][1]["first_block"]][0]
    path.write_bytes(path.read_bytes().replace(block, bytes(len(block))))
    with ws.open(path) as checkpoint:
        assert np.array_equal(checkpoint["c"].numpy(), tensors["c"])
        with pytest.raises(ws.WeightsmithError, match="damaged archive: in 'b'"):
            checkpoint["b"].numpy()


def test_a_repeated_tensor_is_stored_once_even_across_files(tmp_path):
    big = normal((300, 300))
    nearly = big.copy()
    nearly[0, 0] += 1
    alone = ws.pack(saved({"a": big}, tmp_path / "alone")).output_bytes
    saved({"a": big, "b": big.copy(), "c": nearly}, tmp_path / "both" / "one.safetensors")
    saved({"d": big}, tmp_path / "both" / "two.safetensors")
    report = ws.pack(tmp_path / "both")
    assert (report.repeats, round(report.output_bytes / alone, 1)) == (2, 2.0)
    assert ws.verify(report.output, against=tmp_path / "both").passed


def test_the_archive_does_not_depend_on_the_threads(tmp_path):
    source = saved({f"t{i}": normal((700 * i + 1, 1024), np.float16, i) for i in range(4)}, tmp_path / "m")
    archives = {contents(ws.pack(source, tmp_path / f"{n}.wsz", threads=n).output) for n in (1, 2, 5)}
    assert len(archives) == 1


def test_a_large_companion_is_mentioned_and_comes_back(folder):
    (folder / "data.db").write_bytes(np.arange(2_200_000).tobytes())
    report = ws.pack(folder)
    assert [note for note in report.notes if "data.db" in note and "zstd" in note]
    assert ws.verify(report.output, against=folder).passed


def test_links_are_followed_and_loops_end(folder, tmp_path):
    (folder / "loop").symlink_to(folder)
    (folder / "alias.txt").symlink_to(folder / "done")
    assert set(ws.verify(ws.pack(folder).output).files) == {
        "alias.txt", "done", "logs/naïve [run].txt", "model-1.safetensors", "model-2.safetensors",
        "model.safetensors.index.json",
    }  # fmt: skip


@pytest.mark.parametrize(
    ("change", "path", "why"),
    [
        (lambda root: (root / "new.txt").touch(), "new.txt", "not in the archive"),
        (lambda root: (root / "done").unlink(), "done", "only in the archive"),
        (lambda root: (root / "done").write_text("!"), "done", "has 1 bytes"),
        (
            lambda root: saved(weights(1), root / "model-1.safetensors"),
            "model-1.safetensors",
            "differs from byte",
        ),
    ],
)
def test_verifying_against_a_changed_original_exits_with_3(folder, cli, change, path, why):
    archive = ws.pack(folder).output
    assert cli("verify", archive, "--against", folder).status == 0
    change(folder)
    outcome = cli("verify", archive, "--against", folder, "--json")
    assert outcome.status == 3
    assert list(outcome.json["differences"]) == [path]
    assert why in outcome.json["differences"][path]


def test_nothing_is_replaced_without_force_and_an_input_never_is(tmp_path, cli):
    source = saved(weights(), tmp_path / "m.safetensors")
    original = source.read_bytes()
    (tmp_path / "a.wsz").write_text("precious")
    assert "--force" in cli("pack", source, "-o", tmp_path / "a.wsz").stderr
    assert (tmp_path / "a.wsz").read_text() == "precious"
    assert cli("pack", source, "-o", tmp_path / "a.wsz", "--force").status == 0
    assert cli("pack", source, "-o", source, "--force").status == 1
    assert cli("unpack", tmp_path / "a.wsz").status == 1
    assert cli("unpack", tmp_path / "a.wsz", "-o", tmp_path / "a.wsz", "--force").status == 1
    assert source.read_bytes() == original


def test_a_damaged_weight_file_in_a_folder_is_an_error(folder):
    (folder / "extra.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ws.WeightsmithError, match=r"extra.safetensors is a Git LFS pointer"):
        ws.pack(folder)


@pytest.mark.parametrize("verb", ["pack", "unpack"])
def test_a_write_that_fails_leaves_the_old_file_whole(tmp_path, verb):
    source = saved({"w": normal((300, 300))}, tmp_path / "m")
    source = ws.pack(source).output if verb == "unpack" else source
    (tmp_path / "out").write_text("precious")
    before = contents(tmp_path)
    done = subprocess.run(
        [*COMMAND, verb, source, "-o", tmp_path / "out", "--force"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "cannot be written" in done.stderr, "Traceback" in done.stderr) == (
        1,
        True,
        False,
    )
    assert contents(tmp_path) == before


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGKILL])
def test_an_interruption_leaves_the_old_file_whole(tmp_path, interruption):
    source = saved({"w": normal((3000, 1024))}, tmp_path / "m")
    (tmp_path / "out").write_text("precious")
    before = contents(tmp_path)
    # The signal comes once the blocks are written, and before the index is.
    hook = "import os; from weightsmith.archive import container"
    hook += f"; container.footer = lambda *_: os.kill(os.getpid(), {interruption:d})"
    done = subprocess.run(
        [sys.executable, "-c", f"{hook}; {COMMAND[-1]}", "pack", source, "-o", tmp_path / "out", "--force"],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        capture_output=True,
        text=True,
    )
    assert done.returncode in (130, -signal.SIGKILL)
    assert "Traceback" not in done.stderr
    after = contents(tmp_path)
    assert {name: data for name, data in after.items() if not name.endswith(".partial")} == before


def test_help_imports_nothing_heavy():
    script = (
        "import sys, weightsmith.cli.app; print(*{'numpy', 'rich', 'torch', 'fsspec'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_gits_copies_and_macos_twins_are_kept_but_are_not_the_model(tmp_path):
    saved(weights(), tmp_path / "clone" / "model.safetensors")
    copy = saved(weights(), tmp_path / "clone" / ".git" / "lfs" / "objects" / "0123")
    (tmp_path / "clone" / "._model.safetensors").write_bytes(b"\0\5\x16\7" + bytes(80))
    assert ws.load(tmp_path / "clone").keys() == weights().keys()
    ws.unpack(ws.pack(tmp_path / "clone").output, tmp_path / "out")
    assert contents(tmp_path / "out")[".git/lfs/objects/0123"] == contents(copy)


def test_an_output_that_ends_in_a_slash_is_a_folder(tmp_path):
    ws.pack(saved(weights(), tmp_path / "m.safetensors"), f"{tmp_path}/new/")
    assert list(contents(tmp_path / "new")) == ["m.safetensors.wsz"]
