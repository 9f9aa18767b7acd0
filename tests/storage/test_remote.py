import json
import os
import traceback

import fsspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

import weightsmith as ws
from tests.storage.servers import WebServer
from weightsmith.core.errors import InputError, MissingExtraError, UsageError
from weightsmith.sources.chains import open_archive
from weightsmith.sources.links import resolve_link
from weightsmith.storage.locations import label_of, locate
from weightsmith.storage.urls import Url, redact


@pytest.fixture
def tensors(tmp_path):
    random = np.random.default_rng(0)
    tensors = {f"w{n}": random.standard_normal((512, 256), np.float32) for n in range(12)}
    save_file(tensors, tmp_path / "m.safetensors")
    return tensors


def signed(web, name):
    return f"http://user:hunter2@{web.host}/{name}?Signature=hunter2%2Fabc"


def test_one_tensor_of_an_archive_fetches_only_its_ranges(web, tensors, tmp_path):
    report = ws.pack(tmp_path / "m.safetensors", tmp_path / "m.wsz")
    np.testing.assert_equal(ws.open(f"http://{web.host}/m.wsz")["w5"].numpy(), tensors["w5"])
    assert sum(web.fetches) <= report.output_bytes / 12 + 4 * 65536
    assert len(web.fetches) <= 5


def test_many_small_tensors_take_few_requests(web, tmp_path):
    tensors = {f"b{n:04}": np.full(256, n, np.float32) for n in range(2000)}
    save_file(tensors, tmp_path / "m.safetensors")
    np.testing.assert_equal(ws.load(f"http://{web.host}/m.safetensors", threads=1), tensors)
    assert len(web.fetches) <= 10


@given(st.lists(st.tuples(st.integers(0, 700_000), st.integers(0, 300_000)), max_size=12))
def test_any_ranges_read_as_they_lie(ranges):
    data = np.random.default_rng(0).bytes(700_000)
    fsspec.filesystem("memory").pipe("/ranges/file", data)
    blob = locate("memory://ranges")[0].blob("file")
    for offset, size in ranges:
        assert blob.read(offset, min(size, len(data) - offset)) == data[offset : offset + size]


def test_a_dropped_connection_is_tried_again(web, tensors):
    web.drops = 2
    np.testing.assert_equal(ws.load(f"http://{web.host}/m.safetensors"), tensors)


def test_a_connection_that_keeps_dropping_is_named(web, tensors):
    web.drops = 100
    with pytest.raises(InputError, match=r"m\.safetensors cannot be read: .*Check the connection"):
        ws.load(f"http://{web.host}/m.safetensors")
    assert len(web.fetches) == 3


def test_a_server_without_ranges_is_refused(web, tensors):
    web.ranges = False
    with pytest.raises(InputError, match="range"):
        ws.load(f"http://{web.host}/m.safetensors")


@pytest.mark.parametrize(
    ("status", "drops", "cause"),
    [(403, 0, "credentials"), (404, 0, "does not exist"), (503, 0, "503"), (None, 9, "connection")],
)
def test_no_failure_shows_credentials(web, tensors, status, drops, cause):
    web.status, web.drops = status, drops
    with pytest.raises(InputError, match=cause) as caught:
        ws.load(signed(web, "m.safetensors"))
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_no_report_or_archive_holds_credentials(web, tensors, tmp_path):
    base = signed(web, "m.safetensors")
    reports = [
        ws.pack(tmp_path / "m.safetensors", tmp_path / "d.wsz", base=base),
        ws.pack(base, tmp_path / "m.wsz"),
        ws.inspect(base),
        ws.compare(base, base),
        ws.convert(base, tmp_path / "m.npz"),
        ws.survey([base, signed(web, "missing.pt")], scale=256),
        ws.quantize(base, tmp_path / "q.safetensors", scale=256),
        ws.prune(base, tmp_path / "p.safetensors", sparsity=0.5),
        ws.run_batch("inspect", [base, signed(web, "missing.pt")], tmp_path / "out"),
        ws.verify(signed(web, "d.wsz"), base=base, against=base),
        ws.unpack(signed(web, "d.wsz"), tmp_path / "back.safetensors", base=base),
    ]
    assert "hunter2" not in json.dumps([report.to_dict() for report in reports])
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.glob("out/**/*.json"))
    assert all(b"hunter2" not in open_archive(tmp_path / name).index.to_json() for name in ("d.wsz", "m.wsz"))
    assert all(request.endswith("?Signature=hunter2%2Fabc") for request in web.requests)


def test_an_archive_cannot_send_us_to_another_host(web, tensors, tmp_path):
    with WebServer(tmp_path) as other:
        base = f"http://{other.host}/m.safetensors"
        ws.pack(tmp_path / "m.safetensors", tmp_path / "d.wsz", base=base)
        other.requests.clear()
        for archive in (tmp_path / "d.wsz", f"http://{web.host}/d.wsz"):
            with pytest.raises(InputError, match=r"another store.*--base"):
                ws.load(archive)
        assert not other.requests
        np.testing.assert_equal(ws.load(tmp_path / "d.wsz", base=base), tensors)


@given(st.lists(st.sampled_from(["..", "/", "//", "\\", "x", "@", ":", "::", "?", "#", "s3:"])).map("".join))
def test_no_link_leaves_its_store(link):
    for archive in ("s3://bucket/a/m.wsz", "https://host/m.wsz"):
        if target := resolve_link(archive, link):
            assert Url.parse(target).store == Url.parse(archive).store


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://u:p@host/a?sig=1&b=2", "https://host/a"),
        ("https://token@host/a", "https://host/a"),
        ("sftp://u:p@ss@host:22/a", "sftp://host:22/a"),
        ("s3://key:se/cr+et@bucket/a", "s3://bucket/a"),
        ("s3://bucket/a?X-Amz-Signature=1", "s3://bucket/a"),
        ("http://host:80/a@b", "http://host:80/a@b"),
        ("hf://owner/repo@main/a", "hf://owner/repo@main/a"),
        ("abfs://box@account/a", "abfs://box@account/a"),
        ("simplecache::https://u:p@host/a", "simplecache::https://host/a"),
    ],
)
def test_a_label_is_the_url_less_its_credentials(text, shown):
    assert label_of(text) == shown
    assert redact(f"See '{text}', then.") == f"See '{shown}', then."


def test_a_missing_backend_gives_the_command_to_install_it(monkeypatch):
    def missing(scheme):
        raise ImportError

    monkeypatch.setattr(fsspec, "get_filesystem_class", missing)
    with pytest.raises(MissingExtraError, match=r"^gs://b/m needs gcsfs\. Run: pip install gcsfs$"):
        ws.load("gs://b/m")


def test_urls_that_cannot_serve_are_refused(web, tensors, tmp_path):
    with pytest.raises(UsageError, match="no kind of store"):
        ws.load("s4://b/m")
    with pytest.raises(UsageError, match="only be read"):
        ws.pack(tmp_path / "m.safetensors", f"http://{web.host}/m.wsz")


def test_a_file_url_is_a_local_path(tensors, tmp_path):
    ws.pack(f"file://{tmp_path}/m.safetensors", f"file://{tmp_path}/m.wsz")
    assert sorted(os.listdir(tmp_path)) == ["m.safetensors", "m.wsz"]


@pytest.mark.parametrize(
    "command",
    [
        "convert m.safetensors -o out.pt --rename URL",
        "pack m.safetensors --bits 4 --calibration URL",
        "pack m.safetensors --base URL",
        "pack m.safetensors -o URL",
        "pack m.safetensors --out-dir URL",
        "pack m.safetensors --html URL",
        "pack m.safetensors --cluster URL",
        "prune --target_dir URL",
        "prune --target_dir . --pruned_saved_dir URL",
        "survey m.safetensors --scale 4 --csv URL",
        "survey m.safetensors --scale URL",
        "inspect m.safetensors --member URL",
    ],
)
def test_no_option_shows_credentials(cli, web, tensors, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    outcome = cli(*command.replace("URL", signed(web, "missing.file")).split())
    assert outcome.status in (1, 2)
    assert "hunter2" not in outcome.stdout + outcome.stderr


def test_a_rule_file_may_be_a_url(web, tensors, tmp_path):
    (tmp_path / "rules.toml").write_text('[[rule]]\nfrom = "w0"\nto = "first"\n')
    ws.convert(tmp_path / "m.safetensors", tmp_path / "m.npz", include="w0", rename=signed(web, "rules.toml"))
    assert list(np.load(tmp_path / "m.npz")) == ["first"]
