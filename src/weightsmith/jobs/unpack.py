"""Giving back what was packed."""

import os
from dataclasses import dataclass
from pathlib import Path

from weightsmith.archive.index import Index
from weightsmith.core.errors import OutputError
from weightsmith.core.parallel import thread_count
from weightsmith.core.report import TimedReport, reporting
from weightsmith.formats.part_names import may_have_peers
from weightsmith.sources.chains import LinkedArchive, open_archive
from weightsmith.steps.names import stem_of
from weightsmith.steps.results import write_result
from weightsmith.storage.locations import (
    STDOUT,
    Location,
    Place,
    destination_of,
    ends_in_slash,
    exists,
    is_folder,
    label_of,
    location_of,
    place_of,
)
from weightsmith.storage.outputs import Output, names_in


@dataclass(frozen=True, kw_only=True)
class UnpackReport(TimedReport):
    source: str
    output: str
    lossy: bool
    files: list[str]
    bases: list[str]  # the chain that was followed, nearest first
    source_bytes: int
    output_bytes: int


@reporting
def unpack(
    src: Location,
    dst: Location | None = None,
    *,
    base: Location | None = None,
    force: bool = False,
    threads: int | None = None,
) -> UnpackReport:
    """Write an archive's file or folder, by default beside it and under the name that it had.

    A lossy one adds `_lossy` to that name, so as never to take its original's place. Nothing gets its name
    until it matches its recorded hash.
    """
    threads = thread_count(threads)
    archive = open_archive(src, base)
    index = archive.index
    bases = archive.chain()
    inputs = (place_of(src), *archive.places_of_bases())
    place = _destination(archive, dst)
    if (
        index.lossy
        and not force
        and place is not STDOUT
        and (names_in(place) if is_folder(place) else exists(location_of(place)))
    ):
        raise OutputError(
            f"{place} already exists, and may be this lossy archive's original. Choose another output."
        )
    output = Output(place, force, inputs, dst=dst)

    # Naming a file of a run's top puts the others beside it, where the run's checkpoints go too.
    entry = output.path.name if index.is_run_top and archive.has(output.path.name) else index.entry
    paths = {file.path: file.path for file in index.files if file.path != entry}
    if entry and output.path.name in paths:
        raise OutputError(f"{output.path} is the name of another file of this model. Choose another.")
    if entry and paths and may_have_peers(entry) and output.path.name != entry:
        raise OutputError(f"A split model's parts keep their names. Give a folder, not {output.path}.")
    paths |= {output.path.name: entry} if entry else {}
    size = write_result(
        output,
        {name: archive.blob(path).checked_chunks(threads) for name, path in paths.items()},
        size=sum(file.size for file in index.files),
        as_folder=entry is None,
        empty_folders=index.empty_folders,
    )
    archive.note_reading()
    return UnpackReport(
        source=label_of(src),
        output=output.location,
        lossy=index.lossy,
        files=archive.paths(),
        bases=bases,
        source_bytes=archive.file.size,
        output_bytes=size,
    )


def _default_name(index: Index) -> str:
    if not index.lossy:
        return index.name
    if index.entry is None:
        return f"{index.name}_lossy"
    if len(index.files) > 1:  # which name each other, and so need a folder of their own
        return f"{stem_of(index.name)}_lossy/{index.name}"
    return "_lossy".join(os.path.splitext(index.name))


def _destination(archive: LinkedArchive, dst: Location | None) -> Place:
    index = archive.index
    if dst is None:
        source = place_of(archive.location)
        return (source.parent if isinstance(source, Path) else Path()) / _default_name(index)
    if (path := destination_of(dst)) is STDOUT:
        return path
    # A model of several files, such as an index and its shards, takes a name with no suffix for a folder.
    is_plain = len(index.files) > 1 and not path.suffix
    if index.entry and (ends_in_slash(dst) or is_plain or is_folder(path)):
        return path / index.entry
    return path
