"""What a batch does for archives alone, since one may be the only copy of a model."""

import itertools
import json
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache

from weightsmith.archive.identity import hash_of
from weightsmith.batch.receipts import input_stamps
from weightsmith.core.errors import OutputError, WeightsmithError
from weightsmith.core.progress import tell
from weightsmith.core.units import some_of
from weightsmith.formats.table import ARCHIVE_SUFFIX
from weightsmith.sources.chains import LinkedArchive, identify, open_archive
from weightsmith.sources.source import Source
from weightsmith.steps.dependants import replacing
from weightsmith.storage.locations import address_of, exists, label_of
from weightsmith.storage.outputs import output_at


def archive_at(location: str) -> LinkedArchive | None:
    """None if there is none whose index can be read."""
    with suppress(WeightsmithError):
        return open_archive(location) if location.lower().endswith(ARCHIVE_SUFFIX) else None
    return None


def chain_stamp(archive: LinkedArchive) -> str:
    """A hash that changes whenever the archive or any of its bases is written to."""
    stamps = [input_stamps(archive.location), *(input_stamps(location) for location, *_ in archive.links())]
    return hash_of([json.dumps(stamps).encode()])


def unpacks(archive: LinkedArchive, stamp: str | None) -> bool:
    """Whether its chain is whole. The links are read through unless they still have this `stamp`."""
    with suppress(WeightsmithError):
        if stamp != chain_stamp(archive):
            archive.chain()
            for tree in (archive, *(tree for _, tree, _ in archive.links())):
                if isinstance(tree, LinkedArchive):
                    _check_blocks(tree.location, address_of(tree.location), str(input_stamps(tree.location)))
        return True
    return False


def is_within_source(archive: LinkedArchive, source: Source) -> bool:
    """Whether the source has all of the archive's files, byte for byte."""
    return all(
        source.tree.has(file.path)
        and (blob := source.tree.blob(file.path)).size == file.size
        and identify(file.path, blob).hash == file.hash
        for file in archive.index.files
    )


def require_no_loss(archive: LinkedArchive, paths: Collection[str], source: str) -> None:
    """Raise if the archive holds files that are not among the `paths` of what is to replace it."""
    if lost := sorted(set(archive.paths()).difference(paths)):
        raise OutputError(
            f"{archive.label} holds {some_of(lost, 3)}, which {label_of(source)} no longer has, so it stays. "
            "To let that go, `remove` the archive first."
        )


def set_aside(archive: LinkedArchive, threads: int) -> None:
    """Keep a copy beside it under the next free number, unless one of those has its content."""
    stem = archive.location.removesuffix(ARCHIVE_SUFFIX)
    for location in (f"{stem}-{number}{ARCHIVE_SUFFIX}" for number in itertools.count(1)):
        if not exists(location):
            output = output_at(location, force=False, is_archive=True)
            output.expect(archive.file.size)
            with replacing(output, [], threads, archive.index):
                output.write_file(archive.file.chunks())
            tell(f"The run's earlier final model is now {output.location}.")
            return
        if (other := archive_at(location)) and other.index.content_hash == archive.index.content_hash:
            return


@lru_cache(maxsize=1024)
def _check_blocks(location: str, address: str, stamp: str) -> None:
    """Many archives share the links of a chain."""
    open_archive(location).check_blocks()
