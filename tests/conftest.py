import os
from dataclasses import dataclass
from json import loads

import pytest
from hypothesis import HealthCheck, settings

from weightsmith.core.notes import collecting

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


@pytest.fixture
def notes():
    """Those that the test makes outside any job."""
    with collecting() as made:
        yield made


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return loads(self.stdout)


@pytest.fixture
def cli():
    """Runs the command in this process. An error that would show a traceback fails the test."""
    from typer.testing import CliRunner

    from weightsmith.cli.app import app

    def run(*arguments):
        result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
        return Outcome(result.exit_code, result.stdout, result.stderr)

    return run
