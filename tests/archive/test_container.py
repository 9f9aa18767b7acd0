import json
import struct

import numpy as np
import pytest
import zstandard

import weightsmith as ws
from tests.archive import reference
from tests.archive.models import contents, saved, tuned, weights
from tests.codecs.shapes import normal, structured, write_quantised
from weightsmith.core.blob import BytesBlob
from weightsmith.sources.chains import LinkedArchive


@pytest.fixture
def archive(tmp_path):
    saved({"w": normal((8, 16)), "b": normal(3)}, tmp_path / "model" / "model.safetensors")
    (tmp_path / "model" / "config.json").write_text("{}")
    ws.pack(tmp_path / "model", tmp_path / "a.wsz")
    return tmp_path / "a.wsz"


def sealed(fields):
    return fields + struct.pack("<I", reference.crc(fields))


def edit_index(path, edit, text_size=None):
    """Change the index, and renew the checksums as a hostile writer would."""
    data = path.read_bytes()
    index, blocks = reference.split_archive(data)
    edit(index)
    text = json.dumps(index).encode()
    stored = zstandard.compress(text)
    end = 16 + sum(len(block) for block, _ in blocks)
    directory = data[end : end + 12 * len(blocks)] + stored
    trailer = struct.pack("<QQQI", len(blocks), len(stored), text_size or len(text), reference.crc(directory))
    path.write_bytes(data[:end] + directory + sealed(trailer) + b"WSZ.")


@pytest.mark.parametrize("options", [{}, {"bits": 9}, {"scale": 300}, {"scale": 300, "coder": "exp-golomb"}])
@pytest.mark.parametrize("with_base", [False, True])
def test_the_decoder_written_from_the_specification_agrees(tmp_path, options, with_base):
    tensors = weights(width=32)
    tensors["layers.0.fc.weight"][0, :2] = np.nan, -np.inf
    tensors["head.weight"] = tensors["embed.weight"].copy()
    base = saved(
        tuned(tensors, 5) | {"embed.weight": normal((100, 32), tensors["embed.weight"].dtype, 7)},
        tmp_path / "b",
    )
    saved(tensors | {"pairs": structured(4, 9)["complex"]}, tmp_path / "model" / "model.safetensors")
    (tmp_path / "model" / "notes.txt").write_text("trained for a while\n" * 9)
    ws.pack(tmp_path / "model", tmp_path / "a.wsz", base=base if with_base else None, **options)
    ws.unpack(tmp_path / "a.wsz", tmp_path / "out")
    assert reference.decode_archive((tmp_path / "a.wsz").read_bytes(), [base.read_bytes()]) == contents(
        tmp_path / "out"
    )


def test_quantised_tensors_follow_the_specification(tmp_path):
    write_quantised(tmp_path / "model.gguf", 40)
    ws.pack(tmp_path / "model.gguf")
    data = (tmp_path / "model.gguf.wsz").read_bytes()
    index, blocks = reference.split_archive(data)
    tensors = index["files"][0]["tensors"]
    assert [blocks[each["first_block"]][0][0] for each in tensors] == [10, 10, 10, 9]
    assert {each["codec"] for each in tensors} == {"lossless"}
    assert reference.decode_archive(data) == {"model.gguf": (tmp_path / "model.gguf").read_bytes()}


def test_an_archive_cut_or_flipped_at_any_offset_is_refused(archive, tmp_path):
    data = archive.read_bytes()
    damaged = [data[:size] for size in range(len(data))] + [data + b"\0"]
    damaged += [data[:i] + bytes([data[i] ^ 1 << i % 8]) + data[i + 1 :] for i in range(len(data))]
    for bad in damaged:
        archive.write_bytes(bad)
        with pytest.raises(ws.WeightsmithError) as refusal:
            ws.unpack(archive, tmp_path / "out", threads=1)
        assert refusal.value.exit_status == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.wsz", "model"]


def test_a_newer_version_says_to_upgrade(archive, cli):
    data = archive.read_bytes()
    archive.write_bytes(sealed(data[:8] + struct.pack("<I", 2)) + data[16:])
    outcome = cli("verify", archive)
    assert outcome.status == 1
    assert "Upgrade" in outcome.stderr


def test_a_newer_codec_says_to_upgrade(archive):
    edit_index(archive, lambda index: index["files"][1]["tensors"][0].update(codec="lattice"))
    with pytest.raises(ws.WeightsmithError, match=r"lattice.*Upgrade"):
        ws.verify(archive)


def test_fields_that_a_later_release_adds_are_ignored(archive):
    edit_index(archive, lambda index: index.update(comment="hello"))
    assert ws.verify(archive).passed


@pytest.mark.parametrize("name", ["../evil", "/evil", "a/../../evil", "", ".", "a//b", "a\0b", "\ud800"])
@pytest.mark.parametrize("field", ["path", "name", "folder"])
def test_names_cannot_lead_outside_the_destination(archive, tmp_path, name, field):
    edits = {
        "path": lambda index: index["files"][0].update(path=name),
        "name": lambda index: index.update(name=name),
        "folder": lambda index: index.update(empty_folders=[name]),
    }
    edit_index(archive, edits[field])
    with pytest.raises(ws.WeightsmithError, match="outside its folder"):
        ws.unpack(archive, tmp_path / "deep" / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.wsz", "model"]


@pytest.mark.parametrize(
    ("edit", "text_size"),
    [
        (lambda index: None, 1 << 40),
        (lambda index: index["files"][0].update(size=1 << 50), None),
        (lambda index: index["files"][1]["tensors"][0].update(shape=[1 << 25, 1 << 25]), None),
        (lambda index: index["files"][0].update(path="model.safetensors/inner"), None),
    ],
)
def test_claims_that_the_archive_cannot_bear_out_are_refused_on_opening(archive, edit, text_size):
    edit_index(archive, edit, text_size)
    with pytest.raises(ws.WeightsmithError, match="damaged archive"):
        ws.open(archive)


def test_a_wrong_file_hash_is_caught(archive):
    edit_index(archive, lambda index: index["files"][0].update(hash="0" * 32))
    with pytest.raises(ws.WeightsmithError, match=r"config.json.*hash"):
        ws.verify(archive)


def test_any_range_of_a_member_reads_as_the_original(tmp_path):
    original = saved(
        {"a": normal((2100, 1024), np.float16), "b": normal(5), "c": normal(999)}, tmp_path / "m"
    ).read_bytes()
    ws.pack(tmp_path / "m", tmp_path / "a.wsz")
    member = LinkedArchive("a.wsz", BytesBlob("a.wsz", (tmp_path / "a.wsz").read_bytes())).blob("m")
    rng = np.random.default_rng(0)
    for start in [0, 1, 150, 4200, len(original) - 1, *rng.integers(0, len(original), 20)]:
        size = min(len(original) - start, int(rng.choice([1, 301, 3_000_001])))
        assert member.read(int(start), size) == original[start : start + size]


@pytest.mark.parametrize("name", ["m.wsz", "m.safetensors"])
def test_tensors_of_many_blocks_or_none_load_on_several_threads(name, tmp_path):
    tensors = {
        "large": np.random.default_rng(0).standard_normal((9000, 1000), np.float32),
        "empty": np.zeros((0, 3), np.float32),
        "scalar": np.array(2.5),
    }
    ws.save(tensors, tmp_path / name)
    np.testing.assert_equal(ws.load(tmp_path / name, threads=3), tensors)
