"""A training run, packed again and again while it goes on."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import weightsmith as ws
from tests.archive.models import contents
from tests.jobs.test_store import bases_in, damage, floats, model, pack, run_of


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(steps):
    """Go on to this step, with a checkpoint at every second one, and the final model at the top."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    network = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
    settings = transformers.TrainingArguments("run", max_steps=steps, save_steps=2, use_cpu=True)
    data = [{"input_ids": each, "labels": each} for each in torch.randint(64, (16, 8))]
    trainer = transformers.Trainer(network, settings, train_dataset=data)
    trainer.train(resume_from_checkpoint=any(Path("run").glob("checkpoint-*")))
    trainer.save_model()


def test_packing_deleting_and_training_on_needs_no_flag_and_loses_nothing():
    vouched = {}
    for round in (1, 2, 3):
        train(4 * round)
        os.makedirs("run/logs", exist_ok=True)
        assert pack("run", "packed").done == 3
        assert ws.run_batch("verify", "packed", against="run").passed
        state = contents("run")
        vouched |= {data: name for name, data in state.items() if name.endswith(".safetensors")}
        for old in sorted(Path("run").glob("checkpoint-*"), key=lambda each: int(each.name[11:]))[:-1]:
            shutil.rmtree(old)
    bases = bases_in(Path("packed"))
    assert [bases[f"checkpoint-{step}"] for step in (2, 4, 6, 12)] == [
        None,
        *(f"checkpoint-{n}" for n in (2, 4, 10)),
    ]
    assert bases["top-level"] == "checkpoint-12"
    assert ws.run_batch("unpack", "packed", "restored").failures == []
    restored = contents("restored")
    assert state.items() <= restored.items()
    assert vouched.keys() <= set(restored.values())
    assert (
        contents("restored/top-level.earlier-1")["model.safetensors"]
        == restored["checkpoint-4/model.safetensors"]
    )


@pytest.mark.parametrize("force", [False, True])
def test_a_run_stays_one_when_all_its_checkpoints_are_deleted(force):
    first = contents(model(run_of(Path("runs/a"), 1), floats(1)))["model.safetensors"]
    pack("runs", "packed")
    shutil.rmtree("runs/a/step-0")
    model(Path("runs/a"), floats(2))
    pack("runs", "packed", force=force)
    assert sorted(bases_in(Path("packed"))) == ["a/step-0", "a/top-level", "a/top-level.earlier-1"]
    assert contents(ws.unpack("packed/a/top-level.earlier-1.wsz", "out").output)["model.safetensors"] == first


def test_verify_passes_only_if_all_that_is_left_could_be_deleted():
    model(run_of(Path("run"), 3), floats(1))
    pack("run", "packed")
    shutil.rmtree("run/step-0")
    os.remove("run/step-1/vocab.json")
    assert ws.run_batch("verify", "packed", against="run").passed
    model(Path("run/step-3"), floats(2))
    assert not ws.run_batch("verify", "packed", against="run").passed
    pack("run", "packed")
    damage(Path("packed/step-0.wsz"), "flipped")
    assert not ws.run_batch("verify", "packed", against="run").passed


def test_an_archive_of_the_whole_run_stays_beside_those_of_its_parts():
    whole = contents(ws.pack(model(run_of(Path("run"), 2), floats(1)), "packed/run.wsz").output)
    shutil.rmtree("run/step-0")
    model(Path("run"), floats(2))
    pack("run", "packed", force=True)
    assert ws.run_batch("verify", "packed", against="run").passed
    assert contents("packed/run.wsz") == whole


def test_a_batch_never_replaces_an_archive_that_holds_what_its_source_has_lost():
    pack(run_of(Path("run"), 1), "packed")
    before = contents("packed/step-0.wsz")
    os.remove("run/step-0/vocab.json")
    assert pack("run", "packed", force=True).skipped == 1
    Path("run/step-0/config.json").write_text("[]")
    (failure,) = ws.run_batch("pack", "run", "packed", force=True).failures
    assert "holds vocab.json, which run/step-0 no longer has" in failure.error
    assert contents("packed/step-0.wsz") == before


@pytest.mark.parametrize("has_receipts", [True, False])
def test_the_archive_of_another_model_is_set_aside(has_receipts):
    pack(run_of(Path("run"), 1), "packed")
    before = contents("packed/step-0.wsz")
    if not has_receipts:
        shutil.rmtree("packed/.weightsmith")
    after = contents(model(Path("next/step-0"), floats(7)))
    assert "--force" in ws.run_batch("pack", "next", "packed").failures[0].error
    pack("next", "packed", force=True)
    assert contents("packed/step-0.earlier-1.wsz") == before
    assert contents(ws.unpack("packed/step-0.wsz", "out").output) == after


def test_a_run_that_starts_again_in_its_old_folder_loses_neither():
    first = contents(model(Path("run/step-0"), floats(1)))
    pack("run", "packed")
    shutil.rmtree("run")
    second = contents(model(Path("run/step-0"), floats(2)))
    pack("run", "packed")
    ws.run_batch("unpack", "packed", "out")
    assert (contents("out/step-0.earlier-1"), contents("out/step-0")) == (first, second)


def test_logs_and_a_final_folder_are_packed_and_a_log_that_grows_keeps_no_earlier_copy():
    model(run_of(Path("run"), 1) / "final", floats(1))
    for _ in range(3):
        with open("run/train.log", "a") as log:
            log.write("loss 1.0\n")
        pack("run", "packed")
    assert sorted(bases_in(Path("packed"))) == ["final", "step-0", "top-level"]
    assert ws.run_batch("verify", "packed", against="run").passed
    assert ws.run_batch("unpack", "packed", "out").failures == []
    assert contents("run").items() <= contents("out").items()


def test_verify_sees_a_model_where_a_file_was():
    (model(Path("run/m"), floats(1)) / "best").write_text("1")
    pack("run", "packed")
    os.remove("run/m/best")
    model(Path("run/m/best"), floats(3))
    assert not ws.run_batch("verify", "packed", against="run").passed


def test_the_archive_of_a_renamed_folder_keeps_what_that_has_lost():
    before = contents(ws.pack(model(run_of(Path("run"), 1), floats(1)), "run.wsz").output)
    shutil.rmtree("run/step-0")
    os.rename("run", "renamed")
    with pytest.raises(ws.WeightsmithError, match="no longer has"):
        ws.pack("renamed", "run.wsz", force=True)
    assert contents("run.wsz") == before


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("how", ["missing", "flipped"])
def test_an_archive_whose_base_is_broken_is_packed_again(how, force):
    pack(run_of(Path("run"), 3), "packed")
    shutil.rmtree("run/step-0")
    status = (base := Path("packed/step-0.wsz")).stat()
    damage(base, how)
    if base.exists():
        os.utime(base, ns=(status.st_atime_ns, status.st_mtime_ns))
    report = ws.run_batch("pack", "run", "packed", force=force)
    assert (report.done, report.failures) == (1, [])
    assert ws.verify("packed/step-2.wsz", against="run/step-2").passed


def test_receipts_name_no_place_and_those_that_do_still_count(tmp_path):
    base = model(Path("base"), floats(3))
    ws.run_batch("pack", run_of(tmp_path / "run", 1), "packed", base=base)
    path = Path("packed/.weightsmith/pack/step-0.wsz.json")
    assert tmp_path.name not in path.read_text()
    receipt = json.loads(path.read_text())
    del receipt["chain"]
    stamps = {str(base.resolve()): next(iter(receipt["options"]["base"].values()))}
    path.write_text(
        json.dumps(receipt | {"source": str(tmp_path / "run/step-0"), "options": {"base": stamps}})
    )
    assert ws.run_batch("pack", "run", "packed", base=base).skipped == 1


@pytest.mark.parametrize(
    ("source", "lossy"),
    [("m", "m_lossy"), ("m/model.safetensors", "m/model_lossy.safetensors")],
)
def test_a_lossy_archive_unpacks_under_a_name_of_its_own(source, lossy):
    before = contents(model(Path("m"), floats(1)))
    archive = ws.pack(source, Path(source).with_name("small.wsz"), bits=5).output
    assert ws.unpack(archive, force=True).output == lossy
    assert before.items() <= contents("m").items()


def test_a_batch_unpacks_no_lossy_archive_over_its_original():
    before = contents(run_of(Path("run"), 1))
    for bits in (6, 5):
        pack("run", "packed", bits=bits, force=True)
        assert ws.run_batch("unpack", "packed", "out", force=True).done == 1
    (failure,) = ws.run_batch("unpack", "packed", "run", force=True).failures
    assert ("may be the original" in failure.error, contents("run")) == (True, before)
