"""What an output may replace, on a disk or in a store. Every verb, batch and `save` ends here."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import BinaryIO, TypeAlias

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import OutputError
from weightsmith.storage.locations import Place

ARCHIVE_SUFFIX = ".wsz"

Chunks: TypeAlias = Iterable[bytes | Array]  # arrays are flat uint8


@dataclass(frozen=True)
class OutputRules:
    """Nothing is replaced or removed without `force`, and nothing in `inputs` ever is."""

    force: bool
    inputs: tuple[Place, ...]

    def check_taken(self, place: Place, *, is_input: bool, is_misfit: bool, is_empty: bool = False) -> None:
        """Raise unless what is at `place` may be written over. A misfit is a folder where a file is to go."""
        if is_input:
            raise OutputError(f"{place} is an input, and inputs are never changed. Choose another output.")
        if is_misfit:
            raise OutputError(f"{place} is a folder, and the output is a file. Give the file's name.")
        if not is_empty and not self.force:
            raise taken(place)


def taken(place: Place) -> OutputError:
    return OutputError(f"{place} already exists. Choose another output, or use --force to replace it.")


def write_chunks(stream: BinaryIO, chunks: Chunks) -> int:
    return sum(stream.write(chunk if isinstance(chunk, bytes) else chunk.data) for chunk in chunks)
