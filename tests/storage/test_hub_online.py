"""The Hub's own client, against a server on loopback."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import save

import weightsmith as ws
from tests.archive.models import contents
from tests.storage.hub_server import COMMIT, REPO, HubServer

ADDRESS = f"hf://{REPO}"
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def tensors(name="fc.weight"):
    return save({name: np.arange(64, dtype=np.float32).reshape(8, 8)})


def shards():
    names = {f"fc{n}.weight": f"model-0000{n}-of-00002.safetensors" for n in (1, 2)}
    index = {"model.safetensors.index.json": json.dumps({"weight_map": names}).encode()}
    return index | {file: tensors(name) for name, file in names.items()}


def gguf_file(path, name):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor(name, np.ones((2, 32), np.float32))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        step()
    writer.close()
    return path.read_bytes()


@pytest.fixture
def hub(tmp_path):
    with HubServer(tmp_path) as server:
        server.files = {"model.safetensors": tensors(), "config.json": b"{}", "README.md": b"Tiny."}
        yield server


def packed(hub, address=ADDRESS, **variables):
    """The files that come back from packing, and the report's notes."""
    outcome = hub.cli("pack", address, "-o", "m.wsz", "--force", "--json", **variables)
    assert outcome.status == 0, outcome.stderr
    files = contents(ws.unpack(hub.folder / "m.wsz", hub.folder / "back", force=True).output)
    return files, " ".join(outcome.json["notes"])


def test_weights_that_are_no_copies_are_packed_and_the_copies_are_named(hub):
    own = hub.files | {name: name.encode() for name in ("mm_projector.bin", "training_args.bin")}
    hub.files = own | {"pytorch_model.bin": b"again", "tf_model.h5": b"and again"}
    files, notes = packed(hub)
    assert (files, sorted(hub.downloads)) == (own, sorted(own))
    assert "pytorch_model.bin, tf_model.h5" in notes
    checked = hub.cli("verify", "m.wsz", "--against", ADDRESS)
    said = " ".join(checked.stdout.split()) + checked.stderr
    assert checked.status == 0
    assert "except for the 2 files left out" in said
    assert "pytorch_model.bin, tf_model.h5" in said

    hub.commit, hub.files = "d" * 40, hub.files | {"spk_dict.pt": b"voices"}
    checked = hub.cli("verify", "m.wsz", "--against", ADDRESS, "--json")
    assert (checked.status, checked.json["differences"]) == (3, {"spk_dict.pt": "is not in the archive"})


@pytest.mark.parametrize(
    "names",
    [
        ["m.Q4_0.gguf", "m.Q8_0.gguf"],
        ["m.Q4_0.gguf", "Q8_0/m-00001-of-00002.gguf"],
        ["unet/model.safetensors", "vae/model.safetensors"],
        ["large.pt", "small.pt"],
    ],
)
def test_none_of_several_models_is_downloaded_before_the_user_picks(hub, names):
    hub.files = dict.fromkeys(names, bytes(1 << 20)) | {"Q8_0/m-00002-of-00002.gguf": b"", "README.md": b""}
    outcome = hub.cli("inspect", ADDRESS)
    assert f"--member: {', '.join(sorted(names))}." in outcome.stderr
    assert (outcome.status, hub.downloads) == (1, [])


def test_only_the_member_that_is_picked_is_downloaded(hub):
    hub.files = {name: gguf_file(hub.folder / "m.gguf", name) for name in ("a.gguf", "b.gguf", "q8/c.gguf")}
    assert "are: a.gguf, b.gguf, q8/c.gguf" in hub.cli("inspect", ADDRESS, "--member", "d.gguf").stderr
    assert [hub.cli("inspect", ADDRESS, "--member", name).status for name in ("b.gguf", "q8")] == [0, 0]
    assert hub.downloads == ["b.gguf", "q8/c.gguf"]


def test_a_sharded_model_is_read_without_the_weights_beside_it(hub):
    hub.files = shards() | {"spk_dict.pt": bytes(1 << 20), "m.gguf": b"GGUF"}
    outcome = hub.cli("inspect", ADDRESS, "--json")
    assert [tensor["name"] for tensor in outcome.json["tensors"]] == ["fc1.weight", "fc2.weight"]
    assert hub.cli("convert", ADDRESS, "-o", "out/").status == 0
    assert sorted(hub.downloads) == sorted(shards())


def test_what_was_downloaded_opens_offline_for_us_and_for_the_client(hub):
    packed(hub)
    files, notes = packed(hub, **OFFLINE)
    assert (files, COMMIT in notes, hub.listings) == (hub.files, True, 1)
    fetch = f"import huggingface_hub as h; h.hf_hub_download('{REPO}', 'config.json')"
    assert hub.python(fetch, **OFFLINE).status == 0


def test_a_pinned_commit_opens_offline_after_its_branch_has_moved(hub):
    packed(hub)
    old, hub.commit, hub.files = hub.files, "d" * 40, {"a.gguf": b"", "b.gguf": b""}
    assert "--member" in hub.cli("inspect", ADDRESS).stderr
    assert packed(hub, f"{ADDRESS}@{COMMIT}", **OFFLINE) == (old, "")


@pytest.mark.parametrize(
    "download",
    [
        f"import weightsmith as ws; ws.open('{ADDRESS}/model.safetensors')",
        f"import huggingface_hub as h; h.snapshot_download('{REPO}', allow_patterns='*.safetensors')",
    ],
)
def test_a_partly_cached_repository_does_not_pass_for_the_whole(hub, download):
    assert hub.python(download).status == 0
    assert hub.cli("inspect", ADDRESS, **OFFLINE).status == 0
    outcome = hub.cli("pack", ADDRESS, **OFFLINE)
    assert (outcome.status, "README.md is not in the cache" in outcome.stderr) == (1, True)


def test_a_cache_with_no_listing_is_said_to_be_perhaps_a_part(hub):
    hub.python(f"import huggingface_hub as h; h.hf_hub_download('{REPO}', 'model.safetensors')")
    assert "only its cached files" in packed(hub, **OFFLINE)[1]
    checked = hub.cli("verify", "m.wsz", "--against", ADDRESS, "--json", **OFFLINE)
    assert "only its cached files" in " ".join(checked.json["notes"])


def test_listing_a_repository_says_nothing_and_shows_no_token(hub):
    assert hub.cli("inspect", ADDRESS, "--quiet").stderr == ""
    hub.faults = [401]
    outcome = hub.cli("inspect", ADDRESS, HF_TOKEN="hf_hunter2")
    assert ("hf auth login" in outcome.stderr, "hunter2" in outcome.stdout + outcome.stderr) == (True, False)


def test_the_cache_serves_while_the_hub_is_down_but_not_when_it_refuses(hub):
    hub.faults = [503]
    assert "the Hub answered 503" in hub.cli("pack", ADDRESS).stderr
    packed(hub)
    hub.faults = [503]
    assert packed(hub)[0] == hub.files
    hub.faults = [403]
    assert "hf auth login" in hub.cli("pack", ADDRESS).stderr


def test_a_cached_commit_needs_no_request(hub):
    packed(hub)
    assert (packed(hub, f"{ADDRESS}@{COMMIT}"), hub.listings) == ((hub.files, ""), 1)


def test_a_page_of_the_site_serves_as_a_source_and_as_a_base(hub):
    page = f"https://huggingface.co/{REPO}"
    # Were the address taken for a plain URL, its request would end at this server.
    proxy = {"https_proxy": f"http://127.0.0.1:{hub.server_port}"}
    assert packed(hub, f"{page}/tree/main", **proxy)[0] == hub.files
    (hub.folder / "tuned.safetensors").write_bytes(tensors())
    base = f"{page}/blob/main/model.safetensors"
    assert hub.cli("pack", "tuned.safetensors", "--base", base, **proxy).status == 0
    bases = hub.cli("verify", "tuned.safetensors.wsz", "--json").json["bases"]
    assert bases == [f"{ADDRESS}@{COMMIT}/model.safetensors"]


def test_shards_in_the_caches_shared_store_belong_to_their_snapshot(hub):
    from huggingface_hub.file_download import publish_blob_to_shared_store

    hub.files = shards()
    packed(hub)
    repo = hub.cache / "models--acme--tiny"
    for blob in [*(repo / "blobs").iterdir()]:
        assert publish_blob_to_shared_store(
            blob_path=str(blob), xet_hash=blob.name, cache_dir=hub.cache, expected_size=blob.stat().st_size
        )
    snapshot = repo / "snapshots" / COMMIT
    assert list(ws.load(snapshot)) == ["fc1.weight", "fc2.weight"]

    shard = snapshot / "model-00001-of-00002.safetensors"
    (stray := hub.cache / "stray").write_bytes(shard.read_bytes())
    shard.unlink()
    shard.symlink_to(stray)
    with pytest.raises(ws.WeightsmithError, match="outside its folder"):
        ws.load(snapshot)
