"""A part of a model is known for what it is, and parts that belong together are one model."""

import argparse
import json
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import weightsmith as ws
from weightsmith.sources.expansion import expand
from weightsmith.torch import from_pretrained

RNG = np.random.default_rng(0)
WEIGHTS = {f"{name}.weight": RNG.normal(size=(8, 32)).astype(np.float32) for name in "abc"}

TWO_RANKS = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

dcp.save({"a": torch.ones(4), "b": torch.ones(4)}, checkpoint_id="dcp", no_dist=True)
dcp.save({"a": torch.ones(4)}, checkpoint_id="dcp_of_one", no_dist=True)
writer = dcp.HuggingFaceStorageWriter("sliced", save_distributed=True)
dcp.save({"a": torch.ones(4)}, storage_writer=writer, no_dist=True)
dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
mesh = init_device_mesh("cpu", (2,))
for placement in (Shard(0), Partial(), Replicate()):
    tensor = DTensor.from_local(torch.ones(4, 8), mesh, [placement])
    torch.save({"model": {"w": tensor}}, type(placement).__name__ + ".pt")
spec = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
torch.save({"w": sharded_tensor.ones(spec, 4, 8)}, "ShardedTensor.pt")
"""


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What rank 1 of 2 saves. A process group is global, so it gets a process of its own."""
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run([sys.executable, "-c", TWO_RANKS], cwd=folder, check=True, capture_output=True)
    return folder


def notes_of(path, tmp_path):
    """Those of convert, which inspect and pack must give too."""
    notes = ws.convert(path, tmp_path / "out.npz", force=True).notes
    about = [note for note in notes if note.startswith(str(path))]
    for report in ws.inspect(path), ws.pack(path, tmp_path / "out.wsz", force=True):
        assert set(about) <= set(report.notes)
    return " ".join(about)


def split_gguf(folder, weights=WEIGHTS, shapes=()):
    folder.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(folder / "m.gguf", "llama", split_max_tensors=1)
    for name, shape in dict(shapes).items():
        writer.add_array(f"comfy.gguf.orig_shape.{name}", shape)
    for name, array in weights.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.iterdir())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("name", "missing"),
    [
        ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"),
        ("unet-00002-of-00002.fp16.safetensors", "unet-00001-of-00002.fp16.safetensors"),
        ("weights_2-of-3.bin", "weights_1-of-3.bin, weights_3-of-3.bin"),
    ],
)
def test_a_lone_shard_names_what_is_missing(tmp_path, name, missing):
    save_file(WEIGHTS, tmp_path / name)
    assert f"only part of a model. Missing beside it: {missing}." in notes_of(tmp_path / name, tmp_path)


def test_a_shard_points_to_its_index_which_needs_no_note(tmp_path):
    index = tmp_path / "m.safetensors.index.json"
    ws.save(WEIGHTS, index, max_shard_size=1024)
    shard = tmp_path / "m-00002-of-00003.safetensors"
    assert f"open {index.name}" in notes_of(shard, tmp_path)
    assert ws.inspect(index).notes == []
    index.unlink()
    assert f"{index.name}, which is missing" in notes_of(shard, tmp_path)


@pytest.mark.parametrize("name", ["model-00001-of-00001.pt", "lora_rank_16.pt", "consolidated.00.pth"])
def test_a_whole_model_with_a_number_in_its_name_gets_no_note(tmp_path, name):
    ws.save(WEIGHTS, tmp_path / name)
    assert ws.inspect(tmp_path / name).notes == []


def test_numbered_ranks_are_told_by_their_neighbours(tmp_path):
    for rank in range(2):
        ws.save(WEIGHTS, tmp_path / f"consolidated.0{rank}.pth")
    for rank in range(2):
        assert f"rank {rank} of a model-parallel" in notes_of(
            tmp_path / f"consolidated.0{rank}.pth", tmp_path
        )


@pytest.mark.parametrize("kind", ["Shard", "Partial", "ShardedTensor"])
def test_one_ranks_slices_say_how_to_get_the_whole(ranks, tmp_path, kind):
    notes = notes_of(ranks / f"{kind}.pt", tmp_path)
    assert "one rank's slices" in notes
    assert "full_state_dict=True" in notes


def test_torchs_sharded_safetensors_say_how_to_get_the_whole(ranks, tmp_path):
    (path,) = (ranks / "sliced").rglob("*.safetensors")
    assert "enable_consolidation" in notes_of(path, tmp_path)


@pytest.fixture(params=["shard", "gguf", "numbered rank", "slices", "sliced safetensors", "megatron"])
def part(request, ranks, tmp_path):
    """The only weights in a folder."""
    (folder := tmp_path / "m").mkdir()
    match request.param:
        case "shard":
            save_file(WEIGHTS, folder / "model-00001-of-00002.safetensors")
        case "gguf":
            for other in split_gguf(folder)[1:]:
                other.unlink()
        case "numbered rank":
            ws.save(WEIGHTS, folder / "consolidated.01.pth")
        case "slices":
            shutil.copy(ranks / "Shard.pt", folder / "pytorch_model.bin")
        case "sliced safetensors":
            shutil.copy(next((ranks / "sliced").rglob("*.safetensors")), folder)
        case "megatron":
            torch.save(megatron(2), folder / "model.pt")
    (path,) = folder.iterdir()
    (folder / "config.json").write_text("{}")
    return path


@pytest.mark.parametrize("archived", [False, True])
def test_a_part_is_refused_unless_its_file_is_named(part, tmp_path, archived):
    source = ws.pack(part.parent).output if archived else part.parent
    for use in (
        ws.load,
        ws.open,
        from_pretrained,
        lambda src: ws.convert(src, tmp_path / "out"),
        lambda src: ws.prune(src, tmp_path / "out", sparsity=0.5),
        lambda src: ws.quantize(src, tmp_path / "out", scale=256),
        lambda src: ws.pack(src, tmp_path / "out", bits=8),
        lambda src: ws.pack(src, tmp_path / "out", optimizer_bits=8),
        lambda src: ws.compare(src, src),
    ):
        with pytest.raises(ws.WeightsmithError, match="To work on this part alone, name its file"):
            use(source)
    assert not (tmp_path / "out").exists()
    names = [tensor.name for tensor in ws.inspect(source).tensors]
    assert list(ws.load(source, member=part.name)) == list(ws.load(part)) == names


@pytest.mark.parametrize("beside", ["nothing", "config.json", "optimizer.pt"])
def test_a_batch_refuses_a_part_that_it_found(part, tmp_path, beside):
    if beside == "nothing":
        part.with_name("config.json").unlink()
    elif beside == "optimizer.pt":
        ws.save({"exp_avg": np.ones(4)}, part.with_name(beside))
    for verb, options in ("convert", {}), ("prune", {"sparsity": 0.5}), ("pack", {"bits": 8}):
        (failure,) = ws.run_batch(verb, [part.parent], tmp_path / verb, **options).failures
        assert "name its file" in failure.error
    assert "name its file" in ws.survey(part.parent, scale=256).failures[0].error
    assert not ws.run_batch("pack", [part.parent], tmp_path / "lossless").failures
    assert not ws.run_batch("convert", [part], tmp_path / "named").failures


def test_naming_its_folder_does_not_name_a_part(part):
    with pytest.raises(ws.WeightsmithError, match="name its file"):
        ws.load(part.parents[1], member="m")


def test_a_replicated_dtensor_is_whole(ranks, tmp_path):
    assert notes_of(ranks / "Replicate.pt", tmp_path) == ""


def test_a_distcp_file_with_no_metadata_says_what_it_is_and_packs(ranks, tmp_path):
    source = tmp_path / "__0_0.distcp"
    source.write_bytes((ranks / "dcp_of_one" / source.name).read_bytes())
    with pytest.raises(ws.WeightsmithError, match=r"part of a torch\.distributed.*'\.metadata'"):
        ws.inspect(source)
    assert "'.metadata'" in ws.pack(source, tmp_path / "a.wsz").notes[0]
    assert ws.verify(tmp_path / "a.wsz", against=source).passed


def test_a_renamed_distcp_file_is_not_called_damaged(ranks, tmp_path):
    (tmp_path / "a.pt").write_bytes((ranks / "dcp/__0_0.distcp").read_bytes())
    with pytest.raises(ws.WeightsmithError, match=r"is several zip files joined together, as a \.distcp"):
        ws.inspect(tmp_path / "a.pt")


def deepspeed(weight, **more):
    return {
        "module": {"w": weight},
        "param_shapes": [{"w": torch.Size([4, 4])}],
        "ds_version": "0.15",
        **more,
    }


def megatron(ranks):
    args = argparse.Namespace(tensor_model_parallel_size=ranks)
    return {"args": args, "checkpoint_version": 3.0, "model": {"w": torch.ones(4)}}


@pytest.mark.parametrize(
    ("state", "said"),
    [
        (deepspeed(torch.empty(0)), "zero_to_fp32.py"),
        (deepspeed(torch.ones(4, 4), mp_world_size=2), "model-parallel"),
        (deepspeed(torch.ones(4, 4), mp_world_size=1), None),
        (
            {
                "optimizer_state_dict": {"partition_count": 2, "fp32_flat_groups": [torch.ones(8)]},
                "ds_version": "0.15",
            },
            "zero_to_fp32.py",
        ),
        (megatron(2), "model-parallel"),
        (megatron(1), None),
    ],
)
def test_a_trainers_own_record_shows_that_it_divided_the_model(tmp_path, state, said):
    torch.save(state, tmp_path / "a.pt")
    notes = notes_of(tmp_path / "a.pt", tmp_path)
    assert said in notes if said else not notes


def test_a_split_gguf_is_one_model_from_any_part_or_its_folder(tmp_path):
    parts = split_gguf(tmp_path / "in")
    for source in (*parts, tmp_path / "in"):
        np.testing.assert_equal(ws.load(source), WEIGHTS)
        report = ws.inspect(source)
        assert (report.files, report.notes) == ([part.name for part in parts], [])
        assert report.metadata == {"general.architecture": "llama"}
    for named in ([tmp_path / "in"], parts):
        assert [item.location for item in expand(named).items] == [str(parts[0])]


@pytest.mark.parametrize("part", [0, 2])
def test_a_split_gguf_packs_whole_and_keeps_its_names(tmp_path, part):
    ws.pack(split_gguf(tmp_path / "in")[part], tmp_path / "a.wsz")
    with pytest.raises(ws.WeightsmithError, match="keep their names"):
        ws.unpack(tmp_path / "a.wsz", tmp_path / "other.gguf")
    ws.unpack(tmp_path / "a.wsz", tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path / "in")


def test_every_part_of_a_split_gguf_is_rewritten(tmp_path):
    first = split_gguf(tmp_path / "in")[0]
    split_gguf(tmp_path / "right", {name: np.round(array * 4) / 4 for name, array in WEIGHTS.items()})
    ws.run_batch("quantize", [tmp_path / "in"], tmp_path / "batch", scale=4)
    ws.pack(first, tmp_path / "a.wsz", scale=4)
    ws.quantize(first, scale=4)
    for result in ("in/m_quantized", "batch/m", "a.wsz"):
        np.testing.assert_equal(ws.load(tmp_path / result), ws.load(tmp_path / "right"))
    assert contents(tmp_path / "batch/m").keys() == contents(tmp_path / "right").keys()


def test_a_split_gguf_names_its_missing_part_or_says_that_it_was_renamed(tmp_path):
    first, second, third = split_gguf(tmp_path / "in")
    renamed = second.rename(tmp_path / "model.gguf")
    assert f"Missing beside it: {second.name}." in notes_of(first, tmp_path)
    assert "is part 2 of 3 of a split model" in notes_of(renamed, tmp_path)
    third.rename(second)
    renamed.rename(third)
    with pytest.raises(ws.WeightsmithError, match="not from one split"):
        ws.load(first)


def test_comfy_shapes_in_the_first_part_hold_for_all(tmp_path):
    first, *_ = split_gguf(tmp_path, shapes={"c.weight": [4, 4, 4, 4]})
    np.testing.assert_array_equal(ws.load(first)["c.weight"], WEIGHTS["c.weight"].reshape(4, 4, 4, 4))


def test_a_variant_as_transformers_writes_it_is_one_model(tmp_path):
    from transformers import GPT2Config, GPT2Model

    model = GPT2Model(GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=64, n_positions=8))
    model.save_pretrained(folder := tmp_path / "store/m", variant="fp16", max_shard_size="6KB")
    index = folder / "model.safetensors.index.fp16.json"
    assert set(ws.open(folder)) == set(json.loads(index.read_text())["weight_map"])
    assert [item.location for item in expand(sorted(folder.glob("*.safetensors"))).items] == [str(index)]

    ws.run_batch("prune", [tmp_path / "store"], tmp_path / "out", sparsity=0.5)
    pruned = GPT2Model.from_pretrained(tmp_path / "out/m", variant="fp16")
    assert (pruned.h[0].mlp.c_fc.weight == 0).float().mean() > 0.3
    ws.convert(folder, tmp_path / "plain")
    assert sorted(contents(tmp_path / "plain")) == ["config.json", "model.safetensors"]
    assert ws.prune(index, sparsity=0.5).output == str(folder / "model_pruned")


@pytest.fixture
def checkpoint(tmp_path):
    """With the files that Trainer saves."""
    (folder := tmp_path / "checkpoint-100").mkdir()
    save_file(WEIGHTS, folder / "model.safetensors")
    torch.save({"state": {0: {"exp_avg": torch.ones(8)}}, "param_groups": []}, folder / "optimizer.pt")
    torch.save({"last_epoch": 100}, folder / "scheduler.pt")
    torch.save({"cpu": torch.get_rng_state()}, folder / "rng_state.pth")
    torch.save(argparse.Namespace(seed=0), folder / "training_args.bin")
    return folder


def test_a_training_checkpoint_stands_for_its_model_and_lists_the_rest(checkpoint, tmp_path):
    report = ws.inspect(checkpoint)
    assert report.files == ["model.safetensors"]
    assert "optimizer.pt, rng_state.pth, scheduler.pt, training_args.bin" in report.notes[0]
    assert ws.inspect(checkpoint, member="optimizer.pt").parameters == 8
    ws.convert(checkpoint, tmp_path / "a.safetensors")
    np.testing.assert_equal(load_file(tmp_path / "a.safetensors"), WEIGHTS)


def test_two_models_beside_training_state_still_need_a_choice(checkpoint):
    save_file(WEIGHTS, checkpoint / "ema.safetensors")
    with pytest.raises(ws.WeightsmithError, match=r"--member: ema\.safetensors, model\.safetensors"):
        ws.inspect(checkpoint)
