"""What all commands share."""

import ctypes
import os
import re
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import weightsmith as ws
from tests.batch.stores import flat_store, wait_for, weights
from weightsmith.core.progress import tell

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
        assert (len(said.splitlines()), process.returncode) == (lines, 128 + stop), said.decode()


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


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize(
    ("flags", "redirection", "status"),
    [("", ">/dev/full", 1), ("--json", ">/dev/full", 1), ("--help", ">/dev/full", 1), ("", ">&- 2>&-", 0)],
)
def test_a_full_or_closed_stdout_costs_only_the_report(store, flags, redirection, status):
    command = [*COMMAND, "pack", store / "m00.safetensors", *flags.split()]
    ended = subprocess.run(
        ["sh", "-c", f'"$@" {redirection}', "sh", *command], capture_output=True, text=True
    )
    assert (ended.returncode, len(ended.stderr.splitlines()), ended.stderr.count("No space")) == (status,) * 3
    assert flags == "--help" or ws.verify(store / "m00.safetensors.wsz").passed


def heed_permissions():
    """Takes CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH from a child of root."""
    for capability in (1, 2) if os.geteuid() == 0 else ():
        ctypes.CDLL(None).prctl(24, capability, 0, 0, 0)  # PR_CAPBSET_DROP


@pytest.mark.parametrize(
    ("arguments", "mode"),
    [
        ("verify store.wsz --against store", 0o400),
        ("unpack store.wsz -o store/locked", 0o300),
        ("unpack m.wsz -o store/locked/m.safetensors", 0o000),
    ],
)
def test_a_folder_that_may_not_be_read_is_named(store, tmp_path, arguments, mode):
    ws.pack(weights(store / "locked/m.safetensors"), tmp_path / "m.wsz")
    ws.pack(store)
    (store / "locked").chmod(mode)
    run = partial(subprocess.run, cwd=tmp_path, preexec_fn=heed_permissions, capture_output=True, text=True)
    is_open = run(["ls", "-l", "store/locked"]).returncode == 0
    ended = run([*COMMAND, *arguments.split()])
    (store / "locked").chmod(0o700)
    if is_open:
        pytest.skip("permissions do not bind this user")
    assert ended.returncode == 1
    assert re.fullmatch(r"Error: store/locked.*Permission denied.*\n", ended.stderr)


@pytest.mark.parametrize(("flags", "said"), [([], "This needs \\x1b[1m2 GB.\n"), (["--quiet"], "")])
def test_what_a_job_tells_goes_to_stderr_once(cli, store, monkeypatch, flags, said):
    monkeypatch.setattr("weightsmith.jobs.verify.thread_count", lambda _: tell("This needs \x1b[1m2 GB."))
    archive = ws.pack(store).output
    assert [cli("verify", archive, "--json", *flags).stderr for _ in range(2)] == [said, said]


def test_a_log_gets_lines_of_progress_from_long_work_alone(cli, store, monkeypatch):
    archive = ws.pack(store).output
    assert cli("verify", archive).stderr == ""
    monkeypatch.setattr("weightsmith.render.terminal._SECONDS_BETWEEN_LINES", 0)
    assert cli("verify", archive).stderr.splitlines() == ["Verifying: 33%", "Verifying: 67%"]
    assert cli("verify", archive, "--quiet").stderr == ""
