"""`pack` in a batch, where an archive may be the only copy of a model."""

import itertools
import json
import posixpath
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from weightsmith.archive.identity import hash_of
from weightsmith.archive.index import FileEntry
from weightsmith.batch.receipts import Receipt, input_stamps
from weightsmith.batch.verb import Executor, Options, Task, Verb
from weightsmith.batch.waves import in_waves, source_of
from weightsmith.core.blob import RangeBlob
from weightsmith.core.errors import OutputError, UsageError, WeightsmithError
from weightsmith.core.progress import tell
from weightsmith.core.units import some_of
from weightsmith.sources.chains import LinkedArchive, archive_at, open_archive
from weightsmith.sources.folders import is_step
from weightsmith.sources.items import Item
from weightsmith.sources.source import Source
from weightsmith.steps.dependants import replacing
from weightsmith.storage.locations import address_of, exists, is_within, label_of
from weightsmith.storage.outputs import output_at
from weightsmith.storage.rules import ARCHIVE_SUFFIX


class Pack(Verb):
    def reads_values(self, options: Options) -> bool:
        return not options.keys().isdisjoint(("bits", "scale", "budget", "optimizer_bits"))

    def select(self, items: Sequence[Item], options: Options, out_dir: str | None) -> dict[Item, Options]:
        """Take every model, and a run's logs if the packing is lossless and its archives lie elsewhere."""

        def is_wanted(item: Item) -> bool:
            return item.has_weights or not (
                self.reads_values(options) or is_within(str(out_dir), item.location)
            )

        return {
            item: {} if item.without is None else {"without": item.without}
            for item in items
            if is_wanted(item)
        }

    def schedule(
        self, execute: Executor, options: dict[str, Any], out_dir: str | None, force: bool
    ) -> Executor:
        """Pack in waves if bases are to be chosen or replaced. A receipt does not record the base."""
        auto_base = out_dir is not None and bool(options.pop("auto_base", False))
        if auto_base and options.get("base") is not None:
            raise UsageError("Give --base or --auto-base, not both.")
        if out_dir is None or not (auto_base or force):
            return execute
        return partial(in_waves, execute=execute, out_dir=out_dir, auto_base=auto_base)

    def is_done(self, task: Task, earlier: Receipt, claim: Receipt) -> bool:
        """Say whether the archive has all of its source and still unpacks, which --force reads it to tell."""
        archive = archive_at(str(task.output)) if earlier.covers(claim) else None
        return archive is not None and _unpacks(archive, None if task.force else earlier.chain)

    def may_replace(
        self, task: Task, earlier: Receipt | None, claim: Receipt, usual: Callable[[], bool]
    ) -> bool:
        """Let a run go on with no --force. Its earlier state is set aside, as is another source's archive."""
        if (old := archive_at(str(task.output))) is None:
            return usual()
        own = earlier if earlier and earlier.source == claim.source else None
        in_run = task.in_run or bool(own and own.in_run)
        if not (in_run and own and own.options == claim.options) and not usual():
            return False
        source = source_of(task)
        if not old.index.is_run_top and (lost := sorted(set(old.paths()).difference(source.paths()))):
            raise OutputError(
                f"{old.label} holds {some_of(lost, 3)}, which {label_of(task.source)} no longer has, so it "
                "stays. To let that go, `remove` the archive first."
            )
        if own and own.inputs == claim.inputs and own.content == old.index.content_hash:
            return True
        is_given_up = task.force and own and (not in_run or is_step(posixpath.basename(task.source)))
        is_precious = not is_given_up and (in_run or not old.index.lossy)
        if is_precious and not all(_has(source, file) for file in old.index.files):
            _set_aside(old, task.threads)
        return True

    def completed(self, receipt: Receipt, output: str) -> Receipt:
        archive = open_archive(output)
        return replace(receipt, content=archive.index.content_hash, chain=_chain_stamp(archive))


def _chain_stamp(archive: LinkedArchive) -> str:
    """Return a hash that changes whenever the archive or any of its bases is written to."""
    stamps = [input_stamps(archive.location), *(input_stamps(location) for location, *_ in archive.links())]
    return hash_of([json.dumps(stamps).encode()])


def _unpacks(archive: LinkedArchive, stamp: str | None) -> bool:
    """Say whether its chain is whole. The links are read through unless they still have this `stamp`."""
    with suppress(WeightsmithError):
        if stamp != _chain_stamp(archive):
            archive.chain()
            for tree in (archive, *(tree for _, tree, _ in archive.links())):
                if isinstance(tree, LinkedArchive):
                    _check_blocks(tree.location, address_of(tree.location), str(input_stamps(tree.location)))
        return True
    return False


@lru_cache(maxsize=1024)  # many archives share the links of a chain
def _check_blocks(location: str, address: str, stamp: str) -> None:
    open_archive(location).check_blocks()


def _has(source: Source, file: FileEntry) -> bool:
    """Say whether the source still has the file, or as with a log, one that starts with it."""
    if not source.tree.has(file.path) or (blob := source.tree.blob(file.path)).size < file.size:
        return False
    return hash_of(RangeBlob(blob, 0, file.size).chunks()) == file.hash


def _set_aside(archive: LinkedArchive, threads: int) -> None:
    """Keep a copy beside the archive under the next free number, unless one of those has its content."""
    stem = archive.location.removesuffix(ARCHIVE_SUFFIX)
    for location in (f"{stem}.earlier-{number}{ARCHIVE_SUFFIX}" for number in itertools.count(1)):
        if not exists(location):
            output = output_at(location, force=False, is_archive=True)
            output.expect(archive.file.size)
            with replacing(output, [], threads, archive.index):
                output.write_file(archive.file.chunks())
            tell(f"What {archive.label} held is kept as {output.location}.")
            return
        if (other := archive_at(location)) and other.index.content_hash == archive.index.content_hash:
            return
