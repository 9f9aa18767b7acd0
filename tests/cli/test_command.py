"""What all commands share."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import weightsmith as ws
from tests.batch.stores import flat_store, wait_for, weights

COMMAND = [sys.executable, "-c", "from weightsmith.cli.app import main; main()"]


@pytest.fixture
def store(tmp_path):
    return flat_store(tmp_path / "store", 3)


def test_help_imports_no_heavy_library():
    code = "import sys, weightsmith.cli.app; print(*{'numpy', 'rich.console', 'fsspec'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""


def test_one_source_gives_its_own_report_and_several_a_batch(cli, store):
    (store / "list.csv").write_text("name\nm00.safetensors\nm01.safetensors\n")
    assert cli("inspect", store / "m00.safetensors", "--json").json["parameters"] == 16 * 32
    for sources in ([store / "list.csv"], [store / "m00.safetensors", store / "m01.safetensors"]):
        items = cli("inspect", *sources, "--json").json["items"]
        assert [item["report"]["parameters"] for item in items] == [16 * 32] * 2


@pytest.mark.parametrize("flags", [[], ["--quiet"], ["--json"]])
def test_failures_reach_stderr_as_text_and_give_status_1(cli, store, tmp_path, flags):
    (store / "[bold]\x1b[2J.pt").write_text("not weights")
    outcome = cli("convert", store, "--out-dir", tmp_path / "out", "--format", "npz", *flags)
    assert outcome.status == 1
    assert "[bold]\\x1b[2J.pt" in outcome.stderr
    assert "\x1b" not in outcome.stdout + outcome.stderr
    assert (outcome.stdout == "") == (flags == ["--quiet"])
    assert len(list(tmp_path.glob("out/*.npz"))) == 3


def test_a_folder_of_archives_is_verified_against_a_folder_of_originals(cli, store, tmp_path):
    for path in store.iterdir():
        ws.pack(path, tmp_path / "packed" / f"{path.name}.wsz")
    assert cli("verify", tmp_path / "packed", "--against", store).status == 0
    (store / "m00.safetensors").write_bytes((store / "m01.safetensors").read_bytes())
    outcome = cli("verify", tmp_path / "packed", "--against", store)
    assert outcome.status == 3
    assert "m00.safetensors: keep the original" in outcome.stdout


def test_a_survey_reports_the_same_in_a_batch(cli, store, tmp_path):
    def survey(name, *flags):
        report = cli("survey", store, "--scale", "16,256", "--csv", tmp_path / name, "--json", *flags).json
        return report | {"seconds": 0, "output": (tmp_path / name).read_text()}

    batch = ["--out-dir", tmp_path / "out"]
    plain = survey("plain.csv")
    assert survey("first.csv", *batch) == plain
    assert survey("resumed.csv", *batch) == plain | {"notes": ["Up to date, and not read again: 3 models."]}


@pytest.mark.parametrize("flags", [[], ["-o", "x.pt", "--out-dir", "out"], ["-o", "x.pt", "--jobs", "2"]])
def test_convert_needs_one_kind_of_output(cli, store, flags, monkeypatch):
    monkeypatch.chdir(store)
    assert cli("convert", "m00.safetensors", *flags).status == 2


@pytest.mark.parametrize(
    ("page", "flags"),
    [
        ("old.html", []),
        ("store", ["--force"]),
        ("old.html/page.html", ["--force"]),
        ("store/m00.safetensors", ["--force"]),
        ("out", ["--force"]),
    ],
)
def test_a_page_that_cannot_be_written_is_refused_before_the_work(cli, store, tmp_path, page, flags):
    (tmp_path / "old.html").write_text("kept")
    outcome = cli("inspect", store, "--out-dir", tmp_path / "out", "--html", tmp_path / page, *flags)
    assert (outcome.status, outcome.stdout) == (1, "")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe_is_no_error(store, flags):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, "inspect", store / "m00.safetensors", *flags]
    with open(writer, "wb") as stdout:
        ended = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE)
    assert (ended.returncode, ended.stderr) == (0, b"")


@pytest.mark.parametrize(("stop", "lines"), [(signal.SIGINT, 1), (signal.SIGTERM, 0)])
def test_a_signal_ends_a_batch_and_its_workers_in_good_order(tmp_path, stop, lines):
    store = flat_store(tmp_path / "store", 400)
    command = [*COMMAND, "convert", store, "--out-dir", tmp_path / "out", "--jobs=2"]
    # A shell starts background jobs, such as a test run, with the signal ignored.
    command[2] = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {command[2]}"
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        wait_for(lambda: any(tmp_path.glob("out/*.safetensors")))
        os.killpg(process.pid, stop)
        said = process.communicate(timeout=120)[1]
        assert (len(said.splitlines()), process.returncode) == (lines, 128 + stop)


@pytest.mark.parametrize(("name", "hints"), [("acme/model-0.5B", True), ("models/last.pt", False)])
def test_a_missing_source_that_looks_like_a_hub_name_gets_a_hint(cli, tmp_path, monkeypatch, name, hints):
    monkeypatch.chdir(tmp_path)
    outcome = cli("inspect", name)
    assert (outcome.status, f"hf://{name}" in outcome.stderr) == (1, hints)


@pytest.mark.parametrize("jobs", [1, 2])
def test_sigterm_leaves_no_scratch_folder(tmp_path, jobs):
    for name in "ab":
        weights(tmp_path / f"store/{name}/model.safetensors", shape=(4096, 2048))
        (tmp_path / f"store/{name}/config.json").write_text("{}")
    command = [*COMMAND, "quantize", tmp_path / "store", "--scale=4", "--out-dir", tmp_path / "out"]
    with subprocess.Popen([*command, f"--jobs={jobs}"]) as process:
        wait_for(lambda: any(tmp_path.glob("out/.*.partial/new/model.safetensors")))
        process.terminate()
    assert (process.returncode, list(tmp_path.glob("out/.*.partial"))) == (143, [])


def test_sigterm_during_the_report_is_no_success(tmp_path):
    ws.save({f"t{number}": np.zeros(1) for number in range(3000)}, tmp_path / "m.safetensors")
    with subprocess.Popen(
        [*COMMAND, "inspect", tmp_path / "m.safetensors", "--json"], stdout=subprocess.PIPE
    ) as process:
        process.stdout.read(1)  # the rest is more than a pipe holds
        process.terminate()
        process.communicate(timeout=120)
    assert process.returncode == 143
