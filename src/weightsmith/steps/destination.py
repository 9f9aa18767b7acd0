"""Where a new checkpoint goes and in what form: one file, shards, a model folder or an archive."""

import math
from dataclasses import dataclass

import numpy as np

from weightsmith.archive.writer import ArchiveContents
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.errors import UsageError
from weightsmith.core.tensor import ArrayTensor
from weightsmith.formats.model import Files
from weightsmith.formats.pieces import chunks_of
from weightsmith.formats.registry import write_as
from weightsmith.formats.shard_writer import parse_size, write_shards
from weightsmith.formats.table import (
    INDEX_SUFFIX,
    SAFETENSORS,
    WRITABLE,
    Format,
    format_by_suffix,
    format_named,
)
from weightsmith.steps.loader_names import stem_in_folder
from weightsmith.steps.results import write_packed, write_result
from weightsmith.storage.locations import (
    STDOUT,
    Location,
    Place,
    destination_of,
    ends_in_slash,
    is_folder,
    label_of,
    lacks_suffix,
)
from weightsmith.storage.outputs import Output
from weightsmith.storage.rules import ARCHIVE_SUFFIX

SCALE_KEY = "weightsmith.scale"  # of fixed-point integers, which mean nothing without it
_INDEX_SUFFIX = SAFETENSORS.suffix + INDEX_SUFFIX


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
        *,
        has_config: bool = False,
    ) -> "Destination":
        """Check the options against each other and the path, before any work. No suffix means a folder."""
        path = destination_of(dst)
        name = path.name.lower()
        shard_bytes = None if max_shard_size is None else parse_size(max_shard_size)
        named = None if format is None else format_named(format)
        implied = SAFETENSORS if name.endswith((ARCHIVE_SUFFIX, _INDEX_SUFFIX)) else format_by_suffix(name)
        if path is STDOUT:
            as_folder, implied = False, named or SAFETENSORS
        elif ends_in_slash(dst):
            as_folder, implied = True, None
        else:
            is_plain = named is None and lacks_suffix(path)
            as_folder = not implied and (is_plain or bool(shard_bytes) or is_folder(path))
        chosen = named or implied or (SAFETENSORS if as_folder else None)
        if chosen and chosen.needs_config and not has_config:
            raise UsageError(
                f"Weightsmith does not write {chosen} from tensors alone, as it holds a config and a "
                "tokenizer too. Write safetensors into the model's folder, and convert that."
            )
        if chosen and chosen.needs_config and implied not in (None, chosen):
            raise UsageError(f"{label_of(dst)} is named as another format. End the name in {chosen.suffix}.")
        if chosen is None or chosen.name not in WRITABLE:
            cause = (
                f"Weightsmith does not write {chosen.name}"
                if chosen
                else f"{label_of(dst)} has an unknown suffix"
            )
            raise UsageError(
                f"{cause}. End the name in .safetensors, .pt, .npz, .gguf, .wsz or, for a folder, a slash; "
                f"or give --format: {', '.join(WRITABLE)}."
            )
        is_archive = name.endswith(ARCHIVE_SUFFIX) and not as_folder
        is_several = as_folder or shard_bytes or name.endswith(_INDEX_SUFFIX)
        is_split = chosen.needs_config and not as_folder and path is not STDOUT
        if is_several and not is_split and (not chosen.has_shards or is_archive):
            raise UsageError(
                "Only safetensors is written as a folder, and only it and GGUF in shards. Name one file and "
                "leave out --max-shard-size, or write safetensors."
            )
        return Destination(Output(path, force, inputs, is_archive, dst), chosen, as_folder, shard_bytes)

    def write(
        self, checkpoint: Checkpoint, threads: int | None, companions: Files | None = None, origin: str = ""
    ) -> Written:
        """Write the checkpoint. A folder gets the `companions` too, and may keep the stem of `origin`."""
        path = self.output.path
        if SCALE_KEY in checkpoint.metadata and not self.format.has_metadata:
            scale = ArrayTensor(np.array(float(checkpoint.metadata[SCALE_KEY])))
            checkpoint = Checkpoint({**checkpoint, SCALE_KEY: scale}, checkpoint.metadata, checkpoint.aliases)
        if path.suffix.lower() == ARCHIVE_SUFFIX and not self.is_folder:
            return Written(path, [path.name], self._write_archive(checkpoint, threads))
        files: Files
        wants_index = not self.is_folder and path.name.lower().endswith(_INDEX_SUFFIX)
        folder = path if self.is_folder else path.parent
        if self.is_folder or self.shard_bytes or wants_index:
            own = path.name[: -len(_INDEX_SUFFIX)] if wants_index else path.stem
            stem = stem_in_folder(origin, companions or ()) if self.is_folder else own
            shards = write_shards(checkpoint, stem, self.shard_bytes or math.inf, always_index=wants_index)
            files = (companions or {}) | shards
        else:
            files = {path.name: write_as(self.format, checkpoint)}
        size = write_result(
            self.output,
            {name: chunks_of(pieces) for name, pieces in files.items()},
            size=sum(tensor.nbytes for tensor in checkpoint.values()),
            as_folder=self.is_folder,
            threads=threads,
        )
        return Written(path if self.is_folder else folder / [*files][-1], list(files), size)

    def _write_archive(self, checkpoint: Checkpoint, threads: int | None) -> int:
        name = self.output.path.stem + self.format.suffix
        parts = (("", piece) for piece in write_as(self.format, checkpoint))
        size = sum(tensor.nbytes for tensor in checkpoint.values())
        return write_packed(
            self.output, ArchiveContents(name=name, entry=name, files=[(name, parts)]), size, threads
        ).size
