"""Fixtures for any test that needs a bucket or a web server. Import them into a conftest."""

import os
import secrets
import shutil

import pytest

from tests.storage.servers import LOOPBACK, WebServer, s3_server


def require_program(name, package):
    """The program's path. Without it the test is skipped, except in CI, where that would hide it."""
    if (path := shutil.which(name)) is None:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"{name} is not on PATH: install {package}")
    return path


@pytest.fixture(scope="session")
def s3():
    """An s3fs client of a real server. Child processes reach the server too."""
    program = require_program("weed", "seaweedfs from conda-forge")
    import s3fs

    with s3_server(program) as environment, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in environment.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        client = s3fs.S3FileSystem(use_listings_cache=False)
        client.mkdir("models")
        yield client


@pytest.fixture
def bucket(s3):
    """The URL of a new folder in a bucket."""
    return f"s3://models/{secrets.token_hex(4)}"


@pytest.fixture
def web(tmp_path, monkeypatch):
    """A web server for `tmp_path`."""
    monkeypatch.setenv("no_proxy", LOOPBACK)
    with WebServer(tmp_path) as server:
        yield server
