"""Where a new checkpoint goes and in what form: one file, shards, a model folder or an archive."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import Array
from weightsmith.core.errors import UsageError
from weightsmith.core.prefetching import prefetched
from weightsmith.core.progress import Advance, counted, progress
from weightsmith.formats import sharding
from weightsmith.formats.model import Files
from weightsmith.formats.pieces import Piece, chunks_of
from weightsmith.formats.registry import FORMATS, Format
from weightsmith.formats.shards import INDEX_SUFFIX
from weightsmith.storage.locations import Location, Place, is_folder, label_of, place_of
from weightsmith.storage.outputs import Output

_WRITABLE = {format.name: format for format in FORMATS if format.writable}
_SAFETENSORS = _WRITABLE["safetensors"]
_SHORT_NAMES = {"pt": "pytorch", "torch": "pytorch"}
_ARCHIVE_SUFFIX = ".wsz"
_INDEX_SUFFIX = sharding.SUFFIX + INDEX_SUFFIX


@dataclass(frozen=True)
class Written:
    path: Place  # what to open: the file, the index or the folder
    files: list[str]
    size: int


@dataclass(frozen=True)
class Destination:
    output: Output
    format: Format
    is_folder: bool
    shard_bytes: int | None

    @staticmethod
    def of(
        dst: Location,
        format: str | None,
        max_shard_size: int | str | None,
        force: bool,
        inputs: tuple[Place, ...] = (),
    ) -> "Destination":
        """Check the options against each other and the path, before any work.

        A name with no suffix is a folder, and the `.5B` of `Qwen-0.5B` is no suffix.
        """
        path = place_of(dst)
        name = path.name.lower()
        shard_bytes = None if max_shard_size is None else sharding.parse_size(max_shard_size)
        named = None if format is None else _format_named(format)
        implied = _format_implied(name)
        if os.fspath(dst).endswith(("/", os.sep)):
            as_folder, implied = True, None
        else:
            is_plain = named is None and (not path.suffix or path.suffix[1].isdigit())
            as_folder = not implied and (is_plain or bool(shard_bytes) or is_folder(path))
        chosen = named or implied or (_SAFETENSORS if as_folder else None)
        if chosen is None or not chosen.writable:
            cause = (
                f"Weightsmith does not write {chosen.name}"
                if chosen
                else f"{label_of(dst)} has an unknown suffix"
            )
            raise UsageError(
                f"{cause}. End the name in .safetensors, .pt, .npz, .wsz or, for a folder, a slash; "
                f"or give --format: {', '.join(_WRITABLE)}."
            )
        is_archive = name.endswith(_ARCHIVE_SUFFIX) and not as_folder
        is_several = as_folder or shard_bytes or name.endswith(_INDEX_SUFFIX)
        if is_several and (chosen is not _SAFETENSORS or is_archive):
            raise UsageError(
                "Only safetensors is written as a folder or in shards. Name one file and leave out "
                "--max-shard-size, or write safetensors."
            )
        return Destination(Output(path, force, inputs), chosen, as_folder, shard_bytes)

    def write(self, checkpoint: Checkpoint, threads: int | None, companions: Files | None = None) -> Written:
        """Write the checkpoint, and if this is a folder, the `companions` too."""
        path = self.output.path
        if path.suffix.lower() == _ARCHIVE_SUFFIX and not self.is_folder:
            from weightsmith.jobs.pack import pack_pieces

            inner = path.stem + next(iter(self.format.suffixes), f".{self.format.name}")
            size = pack_pieces(inner, self.format.write(checkpoint), self.output, threads)
            return Written(path, [path.name], size)
        with progress("Writing", sum(tensor.nbytes for tensor in checkpoint.values())) as advance:
            if self.is_folder or self.shard_bytes or path.name.lower().endswith(_INDEX_SUFFIX):
                return self._write_shards(checkpoint, companions or {}, threads, advance)
            size = self.output.write_file(_stream(self.format.write(checkpoint), threads, advance))
        return Written(path, [path.name], size)

    def _write_shards(
        self, checkpoint: Checkpoint, companions: Files, threads: int | None, advance: Advance
    ) -> Written:
        path = self.output.path
        wants_index = not self.is_folder and path.name.lower().endswith(_INDEX_SUFFIX)
        if self.is_folder:
            folder, stem = path, "model"
        else:
            folder, stem = path.parent, path.name[: -len(_INDEX_SUFFIX)] if wants_index else path.stem
        limit = self.shard_bytes or math.inf
        files = companions | sharding.write_shards(checkpoint, stem, limit, always_index=wants_index)
        # A loader would take an earlier model.safetensors in place of the new shards.
        stale = self.output.leftovers(
            folder, lambda name: sharding.belongs_to(stem, name) and name not in files
        )
        contents = {name: _stream(pieces, threads, advance) for name, pieces in files.items()}
        size = self.output.write_folder(contents) if self.is_folder else self.output.write_beside(contents)
        for old in stale:
            old.remove()
        return Written(path if self.is_folder else folder / [*files][-1], list(files), size)


def _format_named(name: str) -> Format:
    key = name.lower().removeprefix(".")
    try:
        return _WRITABLE[_SHORT_NAMES.get(key, key)]
    except KeyError:
        raise UsageError(
            f"Cannot write the format {name!r}. Choose one of: {', '.join(_WRITABLE)}."
        ) from None


def _format_implied(name: str) -> Format | None:
    if name.endswith((_ARCHIVE_SUFFIX, _INDEX_SUFFIX)):
        return _SAFETENSORS
    return next((format for format in FORMATS if name.endswith(format.suffixes)), None)


def _stream(pieces: Iterable[Piece], threads: int | None, advance: Advance) -> Iterator[bytes | Array]:
    return counted(prefetched(chunks_of(pieces), threads), advance)
