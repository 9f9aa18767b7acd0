"""Coding archives against other bases. They unpack to the same bytes as before."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path

from weightsmith.archive.recode import contents_of
from weightsmith.archive.writer import write_archive
from weightsmith.core.errors import InputError, OutputError
from weightsmith.core.progress import progress
from weightsmith.sources.chains import LinkedArchive
from weightsmith.sources.kinship import LEAST_GAIN
from weightsmith.sources.records import recording
from weightsmith.sources.sketch import Sketch
from weightsmith.sources.source import Source, source_of
from weightsmith.sources.store import Summary
from weightsmith.steps.lineage import Lineage
from weightsmith.storage.local import FileBlob
from weightsmith.storage.locations import address_of, label_of, place_of
from weightsmith.storage.locks import held
from weightsmith.storage.outputs import Output


@dataclass(frozen=True, kw_only=True)
class Recoded:
    path: str
    base: str | None  # its new one
    source_bytes: int
    output_bytes: int


def rebase(
    archives: Sequence[LinkedArchive], is_leaving: Callable[[str], bool], threads: int | None
) -> list[Recoded]:
    """Recode the dependants of one base, so that they need neither it nor any archive that `is_leaving`.

    All are written and verified before any is replaced.
    """
    sources = {each.location: source_of(each.location, each, each.index.entry) for each in archives}
    by_location, bases = {each.location: each for each in archives}, _new_bases(archives, sources, is_leaving)
    with ExitStack() as stack:
        staged = []
        for location, base in bases.items():
            output = Output(place_of(location), force=True, is_archive=True)
            scratch = stack.enter_context(output.staging()) / "recoded"
            staged.append((output, _staged(by_location[location], base, scratch, threads)))
        for output, new in staged:
            _replace(by_location[new.location], new, output)
    return [
        Recoded(
            path=label_of(new.location),
            base=base.label if (base := bases[new.location]) and new.index.base else None,
            source_bytes=by_location[new.location].file.size,
            output_bytes=new.file.size,
        )
        for _, new in staged
    ]


def _new_bases(
    archives: Sequence[LinkedArchive], sources: Mapping[str, Source], is_leaving: Callable[[str], bool]
) -> dict[str, Source | None]:
    """Choose new bases. The archive most like the old base takes its place, so no chain grows."""
    location, tree, entry = archives[0].base
    old, sketches = Sketch.of(source_of(location, tree, entry)), {k: Sketch.of(v) for k, v in sources.items()}
    staying = [each for each in sources if not is_leaving(each)]
    heirs = sorted(staying, key=lambda each: (-sketches[each].width, -old.gain_from(sketches[each])))[:1]
    group = set(map(address_of, sources))
    above = _first_staying(archives[0], lambda link: is_leaving(link) or address_of(link) in group)
    choices = [(above, Sketch.of(above))] if above else []

    def best(sketch: Sketch) -> Source | None:
        gains = [sketch.gain_from(each) for _, each in choices]
        return choices[gains.index(max(gains))][0] if max(gains, default=0) >= LEAST_GAIN else None

    bases = {heir: best(sketches[heir]) for heir in heirs}
    choices += [(sources[heir], sketches[heir]) for heir in heirs]
    return bases | {each: best(sketches[each]) for each in sources if each not in bases}


def _first_staying(archive: LinkedArchive, is_leaving: Callable[[str], bool]) -> Source | None:
    """Return the nearest link behind its base that stays, as does all behind it."""
    links = list(archive.links())[1:]
    last = max((n for n, (location, *_) in enumerate(links) if is_leaving(location)), default=-1)
    return source_of(*links[last + 1]) if last + 1 < len(links) else None


def _staged(archive: LinkedArchive, base: Source | None, scratch: Path, threads: int | None) -> LinkedArchive:
    """Recode the archive to `scratch`, verify it, and open it as if it were in its own place."""
    contents = contents_of(archive, Lineage(base, []).base_for(archive.location) if base else None)
    size = sum(file.size for file in archive.index.files)
    with Output(scratch).file() as stream, progress("Recoding", size) as advance:
        write_archive(contents, stream.write, threads, advance)
    staged = LinkedArchive(archive.location, FileBlob(scratch, archive.label))
    if staged.index.base and base:
        staged.base = base.label, base.tree, base.entry
    if staged.index.content_hash != archive.index.content_hash:
        raise InputError(f"{archive.label} does not match its recorded hashes. Copy or download it again.")
    with progress("Verifying", size) as advance:
        for path in staged.paths():
            for chunk in staged.blob(path).checked_chunks(threads):
                advance(len(chunk))
    return staged


def _replace(old: LinkedArchive, new: LinkedArchive, output: Output) -> None:
    """Put the new archive in place, with its base locked. That may itself have just been recoded."""
    summary = Summary.of(new.location, new.index)
    base = Lineage.behind(summary.link) if summary.link else None
    with held(output.path, old.file, alone=True), base.held() if base else nullcontext():
        tree = base and base.source.tree
        if isinstance(tree, LinkedArchive) and not Summary.of(tree.location, tree.index).serves(summary):
            raise OutputError(f"Another run has just changed {tree.label}. Try again.")
        output.expect(new.file.size)
        with recording(new.location, summary):
            output.write_file(new.file.chunks())
