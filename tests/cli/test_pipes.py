"""`-o -` writes an archive or a single file to stdout, and the report to stderr."""

import json
import os
import subprocess
import sys

import pytest

import weightsmith as ws
from tests.codecs.shapes import normal

COMMAND = [sys.executable, "-c", "from weightsmith.cli.app import main; main()"]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ws.save({f"layer{n}.weight": normal((256, 256), seed=n) for n in range(3)}, tmp_path / "m.safetensors")
    return tmp_path / "m.safetensors"


def piped(arguments):
    return subprocess.run([*COMMAND, *arguments.split()], capture_output=True, check=False)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("pack m.safetensors", "out.wsz"),
        ("pack m.safetensors --bits 3", "out.wsz"),
        ("convert m.safetensors --format npz", "out.npz"),
        ("convert m.safetensors", "out.safetensors"),
        ("prune m.safetensors --sparsity 0.5", "out.safetensors"),
    ],
)
def test_stdout_gets_the_bytes_that_a_file_would(arguments, name, model, cli):
    done = piped(f"{arguments} -o - --json")
    assert json.loads(done.stderr)["output_bytes"] == len(done.stdout)
    assert [path.name for path in model.parent.iterdir()] == [model.name]
    assert cli(*arguments.split(), "-o", name).status == 0
    assert done.stdout == model.with_name(name).read_bytes()


def test_an_archive_unpacks_to_stdout_and_a_file_named_dash_is_left_alone(model):
    ws.pack(model, "./-")
    archive = model.with_name("-").read_bytes()
    assert piped("unpack ./- -o - --force").stdout == model.read_bytes()
    assert model.with_name("-").read_bytes() == archive


def test_a_folder_is_refused(model):
    ws.save(ws.load(model), "folder/")
    ws.pack("folder")
    done = piped("unpack folder.wsz -o -")
    assert (done.returncode, done.stdout) == (2, b"")
    assert b"writes one file" in done.stderr


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize(
    "command",
    [
        [*COMMAND, "pack", "m.safetensors", "-o", "-"],
        [*COMMAND, "unpack", "m.safetensors.wsz", "-o", "-"],
        [*COMMAND, "inspect", "m.safetensors", "--json"],
        [sys.executable, "-c", "import weightsmith as ws; ws.pack('m.safetensors', '-')"],
    ],
    ids=["pack", "unpack", "report", "library"],
)
def test_a_last_write_that_falls_short_is_a_failure(command, unbuffered, model):
    resource = pytest.importorskip("resource")
    ws.pack(model)
    room = len(subprocess.run(command, capture_output=True, check=True).stdout) - 20
    with open("out", "wb") as out:
        done = subprocess.run(
            command,
            stdout=out,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
            check=False,
        )
    assert done.returncode == 1
    assert b"cannot be written to stdout: File too large" in done.stderr


def test_a_closed_stdout_is_a_failure(model):
    done = subprocess.run(
        [*COMMAND, "pack", model, "-o", "-"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: os.close(1),
        check=False,
    )
    assert (done.returncode, b"which is closed" in done.stderr) == (1, True)


def test_damage_and_a_reader_that_leaves_are_failures(model):
    with subprocess.Popen(
        [*COMMAND, "pack", model, "-o", "-"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as pack:
        pack.stdout.close()
        assert pack.stderr.read().decode().splitlines() == [
            "Error: The result cannot be written to stdout: Broken pipe."
        ]
    assert pack.returncode == 1
    archive = model.with_name("m.wsz")
    ws.pack(model, archive)
    data = bytearray(archive.read_bytes())
    data[len(data) // 2] ^= 1
    archive.write_bytes(data)
    assert piped("unpack m.wsz -o -").returncode == 1
