"""Giving back what was packed."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from weightsmith.core.dtypes import Array
from weightsmith.core.errors import OutputError
from weightsmith.core.parallel import thread_count
from weightsmith.core.progress import counted, progress
from weightsmith.core.report import Report
from weightsmith.sources.chains import LinkedArchive, open_archive
from weightsmith.storage.locations import Location, Place, is_folder, label_of, place_of
from weightsmith.storage.outputs import output_at


@dataclass(frozen=True, kw_only=True)
class UnpackReport(Report):
    source: str
    output: str
    lossy: bool
    files: list[str]
    bases: list[str]  # the chain that was followed, nearest first
    source_bytes: int
    output_bytes: int
    seconds: float


def unpack(
    src: Location,
    dst: Location | None = None,
    *,
    base: Location | None = None,
    force: bool = False,
    threads: int | None = None,
) -> UnpackReport:
    """Write an archive's file or folder, by default beside it and under the name that it had.

    Nothing gets its name until it matches its recorded hash.
    """
    start = time.perf_counter()
    threads = thread_count(threads)
    archive = open_archive(src, base)
    index = archive.index
    bases = archive.chain()
    inputs = (place_of(src), *archive.places_of_bases())
    output = output_at(_destination(archive, dst), force, inputs)

    with progress("Unpacking", sum(file.size for file in index.files)) as advance:

        def chunks(path: str) -> Iterator[Array]:
            return counted(archive.blob(path).checked_chunks(threads), advance)

        others = {file.path: chunks(file.path) for file in index.files if file.path != index.entry}
        if index.entry is None:
            size = output.write_folder(others, index.empty_folders)
        elif not others:
            size = output.write_file(chunks(index.entry))
        elif output.path.name in others:
            raise OutputError(f"{output.path} is the name of another file of this model. Choose another.")
        else:
            size = output.write_beside(others | {output.path.name: chunks(index.entry)})
    return UnpackReport(
        source=label_of(src),
        output=output.location,
        lossy=index.lossy,
        files=archive.paths(),
        bases=bases,
        source_bytes=archive.file.size,
        output_bytes=size,
        seconds=time.perf_counter() - start,
        notes=notes_on(archive, base),
    )


def notes_on(archive: LinkedArchive, base: Location | None) -> list[str]:
    notes = []
    if archive.index.lossy:
        notes.append("The archive is lossy: its weights are near the original's, not equal to them.")
    if base is not None and archive.index.base is None:
        notes.append("The archive has no base, so --base was not used.")
    return notes


def _destination(archive: LinkedArchive, dst: Location | None) -> Place:
    index = archive.index
    if dst is None:
        source = place_of(archive.location)
        return source.with_name(index.name) if isinstance(source, Path) else Path(index.name)
    path = place_of(dst)
    # A model of several files, such as an index and its shards, takes a name with no suffix for a folder.
    is_plain = len(index.files) > 1 and not path.suffix
    if index.entry and (os.fspath(dst).endswith(("/", os.sep)) or is_plain or is_folder(path)):
        return path / index.entry
    return path
