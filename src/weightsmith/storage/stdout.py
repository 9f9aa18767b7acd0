"""`-o -`: one file, written to stdout. What has gone out cannot be taken back, so a failure cuts it short."""

import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from weightsmith.core.errors import OutputError, UsageError
from weightsmith.storage.rules import Chunks


class StdoutWriter:
    def check(self) -> None:
        if sys.__stdout__ is None:
            raise OutputError("The result cannot be written to stdout, which is closed.")
        if sys.stdout.isatty():
            raise UsageError("`-o -` writes to stdout, which is a terminal. Pipe it to a program or a file.")

    @contextmanager
    def file(self) -> Iterator[BinaryIO]:
        """Open stdout anew, since under `python -u` its own buffer may take only a part of a write."""
        with _explained(), open(sys.stdout.fileno(), "wb", closefd=False) as stream:
            sys.stdout.flush()
            yield stream

    @contextmanager
    def held_back(self) -> Iterator[BinaryIO]:
        """Open a file that goes to stdout only if the block ends without an error."""
        with _explained(), tempfile.TemporaryFile(prefix="weightsmith-") as held:
            yield held
            held.seek(0)
            with self.file() as stream:
                shutil.copyfileobj(held, stream)

    def write_beside(self, files: Mapping[str, Chunks], empty_folders: object) -> int:
        raise UsageError(
            "`-o -` writes one file, and this result is a folder or several files. Name a place."
        )

    write_folder = write_beside

    @contextmanager
    def staging(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="weightsmith-") as folder:
            yield Path(folder)

    def names(self) -> list[str]:
        return []

    def remove(self) -> None:
        """Do nothing, since nothing of the output is kept here."""


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"The result cannot be written to stdout: {error.strerror}.") from None
