"""However a store was built or moved, removing or replacing a base loses none of its dependants."""

import os
import shutil
from pathlib import Path

import pytest

import weightsmith as ws
from tests.archive.models import contents, tuned
from tests.jobs.test_store import floats, model, pack
from weightsmith.sources.store import Store

WAYS = {
    "remove": ws.remove,
    "pack": lambda path: ws.pack(model(Path("other"), floats(9)), path, force=True),
    "save": lambda path: ws.save(floats(9), path, force=True),
}


@pytest.fixture(autouse=True)
def expected(tmp_path, monkeypatch):
    """The files of a fine-tune, beside which lies its base. The folder around them is no store."""
    monkeypatch.chdir(tmp_path)
    Path("train.py").touch()
    model(Path("models/a/base"), floats(1))
    return contents(model(Path("models/b/tuned"), tuned(floats(1))))


def by_hand(base, dependant):
    ws.pack("models/a/base", base)
    assert ws.pack("models/b/tuned", dependant, base=base).base
    return base, dependant


def base_packed_later(base="packed/base.wsz"):
    ws.pack("models/b/tuned", "packed/tuned.wsz", base="models/a/base")
    return ws.pack("models/a/base", base).output, "packed/tuned.wsz"


def subfolder_renamed():
    pack("models", "packed")
    os.rename("packed/a", "packed/old")
    return "packed/old/base.wsz", "packed/b/tuned.wsz"


def subfolder_linked():
    for name in ("packed", "far/away/disk"):
        os.makedirs(name)
    os.symlink("../far/away/disk", "packed/b")
    pack("models", "packed")
    shutil.rmtree("packed/a/.weightsmith")
    return "packed/a/base.wsz", "packed/b/tuned.wsz"


def moved_without_hidden_files():
    pack("models", "packed")
    shutil.copytree("packed", "moved", ignore=shutil.ignore_patterns(".*"))
    shutil.rmtree("packed")
    return "moved/a/base.wsz", "moved/b/tuned.wsz"


def base_named_by_a_link():
    ws.pack("models/a/base", "here/base.wsz")
    os.symlink("here/base.wsz", "latest.wsz")
    return "here/base.wsz", ws.pack("models/b/tuned", "far/away/deep/tuned.wsz", base="latest.wsz").output


def base_moved_without_its_records():
    base, dependant = by_hand("store/base.wsz", "project/deep/tuned.wsz")
    os.renames(base, "store/old/base.wsz")
    return "store/old/base.wsz", dependant


STORES = {
    "later": base_packed_later,
    "later, next door": lambda: base_packed_later("bases/base.wsz"),
    "renamed": subfolder_renamed,
    "linked": subfolder_linked,
    "moved": moved_without_hidden_files,
    "base moved": base_moved_without_its_records,
    "siblings": lambda: by_hand("store/base/m.wsz", "store/tuned/m.wsz"),
    "far apart": lambda: by_hand("one/two/base.wsz", "three/four/tuned.wsz"),
    "named by a link": base_named_by_a_link,
    "other suffix": lambda: by_hand("store/base.wsz", "store/tuned.bin"),
}


def assert_unpacks(archive, expected):
    assert contents(ws.unpack(archive, "out").output) == expected


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("store", STORES)
def test_a_dependant_is_found_and_recoded(expected, store, way):
    base, dependant = STORES[store]()
    shutil.rmtree("models")
    WAYS[way](base)
    assert_unpacks(dependant, expected)


@pytest.mark.parametrize("store", ["later", "renamed"])
def test_a_base_is_found_by_content_in_its_store(expected, store):
    base, dependant = STORES[store]()
    shutil.rmtree("models")
    assert_unpacks(dependant, expected)
    assert [os.path.abspath(each) for each in ws.verify(dependant).bases] == [os.path.abspath(base)]


def test_an_archive_stands_in_for_a_base_that_training_has_overwritten(expected):
    _, dependant = base_packed_later()
    shutil.copy(model(Path("next"), floats(5)) / "model.safetensors", "models/a/base")
    assert_unpacks(dependant, expected)


def test_an_archive_next_door_stays_of_use_when_training_has_overwritten_its_original(expected):
    base, dependant = base_packed_later("bases/base.wsz")
    shutil.copy(model(Path("next"), floats(5)) / "model.safetensors", "models/a/base")
    ws.remove(base)
    assert_unpacks(dependant, expected)


def test_two_archives_never_come_to_need_each_other(expected):
    base, dependant = by_hand("packed/base.wsz", "packed/tuned.wsz")
    with pytest.raises(ws.WeightsmithError, match="which needs it"):
        ws.pack("models/a/base", base, base="models/b/tuned", force=True)
    shutil.rmtree("models")
    assert_unpacks(dependant, expected)


def test_a_batch_that_replaces_a_plain_base_recodes_its_dependants(expected):
    ws.run_batch("convert", "models/a", "plain")
    ws.pack("models/b/tuned", "plain/tuned.wsz", base="plain/base/model.safetensors")
    shutil.copy(model(Path("next"), floats(5)) / "model.safetensors", "models/a/base")
    assert ws.run_batch("convert", "models/a", "plain", force=True).done == 1
    assert_unpacks("plain/tuned.wsz", expected)


@pytest.mark.parametrize("way", ["remove", "pack"])
def test_a_dependant_that_has_gone_elsewhere_keeps_its_base(expected, way):
    base, dependant = by_hand("store/base.wsz", "store/tuned.wsz")
    os.renames(dependant, "far/away/tuned.wsz")
    before = contents("store")
    with pytest.raises(ws.WeightsmithError, match=r"base.wsz stays.*tuned.wsz.*moved or deleted.*--store"):
        WAYS[way](base)
    assert contents("store") == before
    assert len(ws.remove(base, store=".").recoded) == 1
    assert_unpacks("far/away/tuned.wsz", expected)


def test_a_dependant_that_was_removed_or_replaced_no_longer_keeps_its_base():
    base, dependant = by_hand("store/base.wsz", "far/tuned.wsz")
    ws.pack("models/b/tuned", "far/twin.wsz", base=base)
    ws.remove(dependant)
    WAYS["pack"]("far/twin.wsz")
    assert ws.remove(base).recoded == []


@pytest.mark.parametrize("way", ["remove", "pack"])
@pytest.mark.parametrize("hindrance", ["closed", "unmounted", "cut"])
def test_what_cannot_be_read_keeps_a_base(monkeypatch, way, hindrance):
    pack("models", "packed")
    shutil.rmtree("packed/a/.weightsmith")
    if hindrance == "closed":  # which permissions cannot make it for root
        scandir = os.scandir
        monkeypatch.setattr(
            os, "scandir", lambda path: scandir("nowhere" if Path(path).name == "b" else path)
        )
    elif hindrance == "unmounted":
        shutil.rmtree("packed/b")
        os.symlink("/nowhere/disk", "packed/b")
    else:
        os.truncate("packed/b/tuned.wsz", 100)
    before = contents("packed/a")
    with pytest.raises(ws.WeightsmithError, match=r"base.wsz stays.*packed/b"):
        WAYS[way]("packed/a/base.wsz")
    assert contents("packed/a") == before


def test_a_base_is_not_packed_again_against_its_own_dependant():
    base, dependant = base_packed_later()
    with pytest.raises(ws.WeightsmithError, match="Choose another base"):
        ws.pack(shutil.copytree("models/a/base", "copy/base"), base, base=dependant, force=True)


def test_writing_over_a_plain_base_recodes_the_archives_beside_it(expected):
    archive = ws.pack("models/b/tuned", "models/b/tuned.wsz", base="models/a/base").output
    ws.convert(model(Path("next"), floats(5)), "models/a/base/", force=True)
    assert_unpacks(archive, expected)


def test_only_an_archive_replaces_an_archive():
    base, _ = by_hand("store/base.wsz", "store/tuned.wsz")
    with pytest.raises(ws.WeightsmithError, match="is an archive, and the output is not"):
        ws.survey("models/a/base", scale=16, csv=base, force=True)


def test_a_folder_is_not_packed_over_the_checkpoints_that_it_has_lost():
    ws.pack("models")
    shutil.rmtree("models/a")
    with pytest.raises(ws.WeightsmithError, match=r"a/base/model.safetensors, which models no longer has"):
        ws.pack("models", force=True)


@pytest.mark.parametrize("job", ["remove", "force"])
def test_work_on_many_archives_reads_each_a_bounded_number_of_times(monkeypatch, job):
    """In a star, each would otherwise be recoded again as every new base goes in its turn."""
    count, read, refresh = 24, [], Store.refresh
    for number in range(count):
        model(Path(f"many/{number:02}"), tuned(floats(1), number) if number else floats(1))
    pack("many", "packed")
    monkeypatch.setattr(Store, "refresh", lambda *both: read.append(1) or refresh(*both))
    if job == "remove":
        recoded = ws.remove([f"packed/{number:02}.wsz" for number in range(count // 2)]).recoded
        assert len(recoded) == count // 2
    else:
        assert pack("many", "packed", bits=8, force=True).done == count
    assert len(read) < 15 * count
    assert ws.list_archives("packed").failures == []
