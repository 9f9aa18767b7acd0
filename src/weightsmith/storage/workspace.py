"""A folder for the intermediate files of long work, which a run that was cut short leaves for the next."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import xxhash
from filelock import FileLock, Timeout

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import InputError, OutputError, UsageError
from weightsmith.storage.locations import Place
from weightsmith.storage.outputs import Output
from weightsmith.storage.rules import Chunks


class Workspace:
    """Each file appears whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def write(self, name: str, chunks: Chunks) -> None:
        Output(self.folder / name, force=True).write_file(chunks)

    def read(self, name: str) -> bytes:
        try:
            return (self.folder / name).read_bytes()
        except OSError as error:
            raise InputError(f"{self.folder / name} cannot be read: {error.strerror}. Run again.") from None

    def save(self, name: str, array: Array) -> None:
        np.save(stream := io.BytesIO(), array)
        self.write(f"{name}.npy", [stream.getvalue()])

    def load(self, name: str) -> Array:
        array: Array = np.load(io.BytesIO(self.read(f"{name}.npy")))
        return array

    def discard(self, pattern: str) -> None:
        for path in self.folder.glob(pattern):
            path.unlink()

    def growth(self, size: float) -> tuple[Path, float]:
        """Return where the folder lies, and the bytes that it lacks of `size`."""
        return self.folder.parent.parent, max(
            0, size - sum(each.stat().st_size for each in self.folder.iterdir())
        )


@contextmanager
def temporary_workspace() -> Iterator[Workspace]:
    with tempfile.TemporaryDirectory(prefix="weightsmith-") as folder:
        (path := Path(folder) / "work").mkdir()
        yield Workspace(path)


@contextmanager
def workspace_for(output: Place, work: str) -> Iterator[Workspace]:
    """Open a folder beside a local output, else in TMPDIR, with what a run of the same `work` left.

    It is removed once the work is done, or has proved impossible.
    """
    if isinstance(output, Path):
        home = output.with_name(f".{output.name[:80]}.resume.partial")
    else:
        home = Path(tempfile.gettempdir(), f"weightsmith-{xxhash.xxh3_64_hexdigest(str(output).encode())}")
    folder = home / xxhash.xxh3_128_hexdigest(work.encode())
    try:
        home.mkdir(0o700, parents=True, exist_ok=True)  # it holds what the model made of private text
        folder.mkdir(exist_ok=True)
        lock = FileLock(home / "lock").acquire(timeout=0)
    except Timeout:
        raise OutputError(f"Another run is making {output}. Wait for it, or choose another output.") from None
    except OSError as error:
        raise OutputError(f"{home} cannot be written: {error.strerror}. Choose another output.") from None
    is_over = False
    try:
        with lock:
            for other in home.iterdir():
                if other.is_dir() and other != folder:
                    shutil.rmtree(other)
            yield Workspace(folder)
        is_over = True
    except (InputError, UsageError):
        is_over = True
        raise
    finally:
        if is_over or not any(folder.iterdir()):
            shutil.rmtree(home, ignore_errors=True)
