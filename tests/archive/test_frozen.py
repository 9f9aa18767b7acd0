"""What earlier releases wrote still opens. Files in frozen/ are added, and never written again.

sha256.json holds the hash of each file that an archive unpacks to, and of each encoded array's bytes.
"""

import hashlib
import json
from pathlib import Path

import pytest

import weightsmith as ws
from weightsmith.codecs import _native

FROZEN = Path(__file__).with_name("frozen")
HASHES = json.loads((FROZEN / "sha256.json").read_text())


@pytest.fixture(params=_native.usable_kernels())
def on_each_path(request):
    _native.choose_kernels(request.param)
    yield
    _native.choose_kernels(_native.usable_kernels()[-1])


@pytest.mark.usefixtures("on_each_path")
@pytest.mark.parametrize("name", HASHES)
def test_a_frozen_file_gives_the_bytes_that_it_always_did(name, tmp_path):
    if name.endswith(".wsz"):
        report = ws.unpack(FROZEN / name, tmp_path)
        contents = {path: (tmp_path / path).read_bytes() for path in report.files}
    else:
        contents = {"array": ws.decode((FROZEN / name).read_bytes()).tobytes()}
    assert {path: hashlib.sha256(data).hexdigest() for path, data in contents.items()} == HASHES[name]


def test_every_frozen_file_is_listed():
    assert {path.name for path in FROZEN.iterdir()} == {*HASHES, "sha256.json"}
