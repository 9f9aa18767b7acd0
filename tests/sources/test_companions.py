"""What goes into a derived model beside its weights, and what stays behind."""

import argparse
import json
import shutil

import numpy as np
import onnx
import pytest
import torch

import weightsmith as ws
from tests.archive.models import contents
from tests.formats.llama_cpp import make_model
from tests.formats.test_adapters import adapted
from tests.onnx.building import linear
from tests.torch.tiny_language_model import save_language_model

SECRET = "TOKEN=dummy"
PRIVATE = (
    *(".env", ".git/config", "sub/.netrc", ".cache/huggingface/download/config.json"),
    *("credentials.json", "hf_token.txt", "id_rsa", "train.py", "train.log", "wandb_config.json"),
    *("wandb/run-1/files/config.yaml", "runs/May01/events.out.tfevents.1", "logs/config.json"),
)
NEEDED = {
    "config.json": json.dumps({"auto_map": {"AutoModel": "net.Net"}}),
    "net.py": "from .layers import Layer",
    "layers.py": "TABLE = open('table.csv')",
    "modules.json": json.dumps([{"path": "1_Pooling"}]),
    **dict.fromkeys(("table.csv", "tokenizer.json", "spiece.model", "1_Pooling/config.json"), "{}"),
    **dict.fromkeys(("additional_chat_templates/tools.jinja", "LICENSE", "NOTICE.txt", "README.md"), "text"),
}


def weights(seed=0):
    noise = np.random.default_rng(seed).standard_normal((3, 64, 48), "f") / 10
    return {f"layers.{i}.weight": each for i, each in enumerate(noise)}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def folder(tmp_path):
    ws.save(weights(), tmp_path / "m/model.safetensors")
    write(tmp_path / "m", NEEDED | dict.fromkeys(PRIVATE, SECRET))
    return tmp_path / "m"


def packed(source, out, **options):
    report = ws.pack(source, out.with_suffix(".wsz"), **options)
    ws.unpack(report.output, out)
    return report


IN_KIND = {
    "pack": lambda source, out, **more: packed(source, out, bits=5, **more),
    "prune": lambda source, out, **more: ws.prune(source, out, sparsity=0.5, **more),
    "quantize": lambda source, out, **more: ws.quantize(source, out, scale=256, **more),
}
WITH_STATE = IN_KIND | {"pack the optimiser": lambda source, out: packed(source, out, optimizer_bits=5)}
VERBS = IN_KIND | {
    "convert": ws.convert,
    "pack at a scale": lambda source, out: packed(source, out, scale=256),
    "pack to a size that needs no loss": lambda source, out: packed(source, out, bits=40),
}


@pytest.mark.parametrize("archived", [False, True])
@pytest.mark.parametrize("verb", VERBS)
def test_a_derived_model_has_what_it_needs_and_nothing_else(folder, tmp_path, verb, archived):
    shutil.copy(folder / "model.safetensors", folder / ".git/lfs-object")
    VERBS[verb](ws.pack(folder).output if archived else folder, tmp_path / "out")
    assert files_in(tmp_path / "out") == {"model.safetensors", *NEEDED}


def test_a_batch_follows_the_same_rule(folder, tmp_path):
    ws.run_batch("prune", [folder], tmp_path / "out", sparsity=0.5)
    assert files_in(tmp_path / "out/m") == {"model.safetensors", *NEEDED}


@pytest.mark.parametrize("verb", [*IN_KIND, "convert"])
def test_the_report_says_what_was_left_behind(folder, tmp_path, verb):
    notes = " ".join(VERBS[verb](folder, tmp_path / "out").notes)
    assert all(name in notes for name in (".env", ".git/", "credentials.json", "wandb/"))


def test_only_a_lossless_archive_keeps_hidden_files_and_it_names_them(folder, tmp_path):
    report = ws.pack(folder)
    assert any(all(name in note for name in (".env", ".git/", "sub/")) for note in report.notes)
    assert ws.verify(report.output, against=folder).passed
    lacking = ws.pack(folder, tmp_path / "shared.wsz", bits=40).output
    assert set(ws.verify(lacking, against=folder).differences) == set(PRIVATE)


@pytest.mark.parametrize("verb", IN_KIND)
def test_copies_of_the_weights_stay_behind_and_other_checkpoints_go(folder, tmp_path, verb):
    first, *_ = own = weights()
    ws.save(own, folder / "pytorch_model.bin")
    ws.save({name: each.astype("f2") for name, each in own.items()}, folder / "model.fp16.safetensors")
    ws.save({f"state_dict.{name}": each for name, each in own.items()}, folder / "backup/last.ckpt")
    ws.save({f"w{i}": each.T for i, each in enumerate(own.values())}, folder / "turned.npz")
    shutil.copy(folder / "model.safetensors", folder / "model.safetensors.bak")
    ws.pack(folder / "model.safetensors")
    write(folder, {"tf_model.h5": "weights"})
    ws.save(weights(1), folder / "ema.safetensors")
    ws.save(own | {first: own[first] * 2}, folder / "mostly_frozen.pt")
    IN_KIND[verb](folder, tmp_path / "out", member="model.safetensors")
    others = {"ema.safetensors", "mostly_frozen.pt"}
    assert files_in(tmp_path / "out") == {"model.safetensors", *NEEDED, *others}
    assert all(contents(folder / name) == contents(tmp_path / "out" / name) for name in others)


def test_an_archive_with_no_moments_to_round_is_whole(folder):
    assert ws.verify(ws.pack(folder, optimizer_bits=5).output, against=folder).passed


def test_a_training_scripts_config_and_a_checkpoint_of_the_same_weights_stay_behind(folder, tmp_path):
    write(folder, {"config.yaml": SECRET, "checkpoint-9/trainer_state.json": "{}"})
    shutil.copy(folder / "model.safetensors", folder / "checkpoint-9")
    ws.prune(folder, tmp_path / "out", sparsity=0.5, member="model.safetensors")
    assert files_in(tmp_path / "out") == {"model.safetensors", *NEEDED}


def test_a_copy_that_no_pattern_matches_is_not_packed_exact(folder, tmp_path):
    ws.save({f"w{i}": each for i, each in enumerate(weights().values())}, folder / "renamed.npz")
    packed(folder, tmp_path / "out", bits=5, include="layers")
    assert files_in(tmp_path / "out") == {"model.safetensors", *NEEDED}


def test_no_file_stays_that_a_loader_would_prefer(folder, tmp_path):
    ws.save(weights(1), folder / "pytorch_model.bin")
    ws.prune(folder, tmp_path / "out", sparsity=0.5, member="pytorch_model.bin")
    assert files_in(tmp_path / "out") == {"pytorch_model.bin", *NEEDED}


def test_a_graph_leaves_the_weights_that_it_was_exported_from(tmp_path):
    ws.save({"fc.weight": weights()["layers.0.weight"].T}, tmp_path / "m/net.pt")
    onnx.save(linear(weights()["layers.0.weight"]), tmp_path / "m/net.onnx")
    ws.prune(tmp_path / "m", tmp_path / "out", sparsity=0.5, member="net.onnx")
    assert files_in(tmp_path / "out") == {"net.onnx"}


@pytest.mark.parametrize("token", [None, "dummy"])
@pytest.mark.parametrize("verb", WITH_STATE)
def test_training_state_goes_unless_it_holds_a_token(folder, tmp_path, verb, token):
    gradient = torch.randn(64, 48, generator=torch.Generator().manual_seed(0))
    torch.save({"state": {0: {"exp_avg": gradient, "exp_avg_sq": gradient**2 + 1}}}, folder / "optimizer.pt")
    torch.save({"last_epoch": 100}, folder / "scheduler.pt")
    torch.save(argparse.Namespace(hub_token=token), folder / "training_args.bin")
    write(folder, {"trainer_state.json": "{}", "latest": "global_step1"})
    WITH_STATE[verb](folder, tmp_path / "out")
    state = {"optimizer.pt", "scheduler.pt", "trainer_state.json", "latest"}
    assert files_in(tmp_path / "out") - {"training_args.bin"} == {"model.safetensors", *NEEDED, *state}
    assert (tmp_path / "out/training_args.bin").exists() == (token is None)


@pytest.mark.parametrize("verb", [*IN_KIND, "convert"])
def test_a_link_out_of_the_folder_goes_only_as_the_file_that_it_is_named_for(folder, tmp_path, verb):
    write(
        tmp_path,
        {"base/vocab.txt": "a", "keys": SECRET, ".docker/params.json": SECRET, "x/vocab.json": SECRET},
    )
    links = {"vocab.txt": "base/vocab.txt", "merges.txt": "keys", "params.json": ".docker/params.json"}
    write(tmp_path, {(blob := f".cache/models--a--b/blobs/{'0' * 40}"): "{}"})
    for name, target in (links | {"tokenizer": "x", "added_tokens.json": blob}).items():
        (folder / name).symlink_to(tmp_path / target)
    VERBS[verb](folder, tmp_path / "out")
    assert files_in(tmp_path / "out") == {"model.safetensors", "vocab.txt", "added_tokens.json", *NEEDED}


def test_the_weights_of_a_further_module_are_converted_with_the_model(folder, tmp_path):
    write(folder, {"modules.json": json.dumps([{"path": "2_Dense"}]), "2_Dense/config.json": "{}"})
    ws.save(weights(1), folder / "2_Dense/model.safetensors")
    ws.convert(folder, tmp_path / "out", member="model.safetensors")
    assert contents(tmp_path / "out/2_Dense") == contents(folder / "2_Dense")


@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"scale": 4096}])
def test_a_merged_model_has_the_licence_of_its_base_and_not_its_card(tmp_path, options):
    adapted(make_model(base := tmp_path / "base", "llama"), tmp_path / "lora")
    write(base, {"README.md": "the base's scores", "LICENSE.txt": "terms", "USE_POLICY.md": "terms"})
    verb = ws.convert if "dtype" in options else ws.quantize
    verb(base, tmp_path / "out", adapter=tmp_path / "lora", **options)
    assert files_in(tmp_path / "out") == files_in(base) - {"README.md"}


@pytest.mark.parametrize(("origin", "kept"), [("/home/ann/run", None), ("owner/name", "owner/name")])
def test_a_rewritten_config_names_no_local_folder(folder, tmp_path, origin, kept):
    write(folder, {"config.json": json.dumps({"_name_or_path": origin, "dtype": "float32"})})
    ws.convert(folder, tmp_path / "out", dtype="bfloat16")
    assert json.loads((tmp_path / "out/config.json").read_text()).get("_name_or_path") == kept


def test_an_export_has_the_licence_and_nothing_private(tmp_path):
    save_language_model(folder := tmp_path / "m")
    write(folder, dict.fromkeys((*PRIVATE, ".secrets.json"), SECRET) | {"LICENSE": "terms"})
    report = ws.export(folder, tmp_path / "out", cache=True)
    assert "credentials.json" in " ".join(report.notes)
    assert {"LICENSE", "config.json", "tokenizer.json"} <= files_in(tmp_path / "out")
    for data in contents(tmp_path / "out").values():
        assert not any(each.encode() in data for each in (SECRET, str(tmp_path), "site-packages"))
