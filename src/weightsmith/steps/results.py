"""Writing a verb's result: where it may go, and its files."""

import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack

from weightsmith.archive.writer import ArchiveContents, Packed, write_archive
from weightsmith.core.errors import UsageError
from weightsmith.core.notes import note
from weightsmith.core.parallel import prefetched
from weightsmith.core.progress import counted, progress, tell
from weightsmith.core.tensor import Tensor
from weightsmith.core.units import some_of
from weightsmith.formats.model import Files, Model
from weightsmith.formats.model_card import CARD
from weightsmith.formats.part_names import split_name
from weightsmith.formats.pieces import chunks_of, whole
from weightsmith.formats.table import WEIGHT_SUFFIXES
from weightsmith.sources.companions import companions_in_kind, is_licence
from weightsmith.sources.derived import is_merged, paths_with
from weightsmith.sources.source import Source
from weightsmith.steps.dependants import replacing
from weightsmith.steps.loader_names import require_no_adapter, stale_files
from weightsmith.steps.names import beside
from weightsmith.storage.locations import STDOUT, Location, destination_of, place_of
from weightsmith.storage.outputs import Output, names_in
from weightsmith.storage.rules import ARCHIVE_SUFFIX, Chunks


def output_for(source: Source, dst: Location, force: bool, read: Iterable[Location | None] = ()) -> Output:
    """Return an output that replaces neither the source nor what else the job will `read`."""
    return Output(destination_of(dst), force, (*source.inputs(), *map(place_of, filter(None, read))), dst=dst)


def output_in_kind(
    source: Source,
    model: Model,
    dst: Location | None,
    force: bool,
    *,
    tag: str,
    alone: bool = False,
    read: Iterable[Location | None] = (),
) -> Output:
    """Return the output for the whole source in its own format again, or for that model `alone`.

    Refuses a name that promises another format. The source's own suffix is always allowed.
    """
    source.check()  # before any work, as a folder's other checkpoints go into the result
    suffix = model.format.suffix if alone and source.entry is None else None
    output = output_for(source, beside(source, tag, suffix) if dst is None else dst, force, read)
    own = (*model.format.suffixes, posixpath.splitext(model.path)[1].lower())
    if (source.entry or alone) and output.path.suffix.lower() in {
        *WEIGHT_SUFFIXES,
        ARCHIVE_SUFFIX,
    }.difference(own):
        raise UsageError(
            f"The result keeps the source's format, {model.format}, so it cannot be {output.path}. "
            "Use convert for another format, or pack for an archive."
        )
    return output


def write_result(
    output: Output,
    files: Mapping[str, Chunks],
    *,
    size: int,
    as_folder: bool,
    empty_folders: Sequence[str] = (),
    also_stale: Sequence[str] = (),
    threads: int | None = 1,
) -> int:
    """Write files of about `size` bytes into the output, or else beside it. Returns their true size.

    The files of an earlier model that a loader would take in their place count as replaced.
    """
    output.expect(size)
    folder = output.path if as_folder else output.path.parent
    stale = [*stale_files(folder, files, is_whole_folder=as_folder), *also_stale]
    with ExitStack() as stack:
        places = [output.path, *(folder / name for name in (*files, *stale))]
        stack.enter_context(replacing(output, dict.fromkeys(places), threads))
        advance = stack.enter_context(progress("Writing", size))
        contents = {name: counted(prefetched(chunks, threads), advance) for name, chunks in files.items()}
        if as_folder:
            size = output.write_folder(contents, empty_folders, stale)
        else:
            size = output.write_beside(contents, stale, empty_folders)
    if stale:
        tell(f"Removed from {folder}, as files of the model that was replaced: {some_of(stale, 5)}.")
    others = (name for name in names_in(folder) if name not in files) if as_folder and output.force else ()
    if terms := [name for name in others if is_licence(name) or name == CARD]:
        note(f"These were in {folder} already, and may give another model's licence: {some_of(terms)}.")
    return size


def earlier_parts(output: Output) -> list[str]:
    """Return the files that hold a GGUF output already, whole or split. Raises if they must stay."""
    if (path := output.path) is STDOUT:
        return []
    stem = posixpath.splitext(path.name)[0]
    names = [
        x for x in names_in(path.parent) if x == path.name or ((own := split_name(x)) and own.stem == stem)
    ]
    for name in names:
        Output(path.parent / name, output.force, output.inputs)
    return names


def write_gguf_files(output: Output, files: Mapping[str, Chunks], size: int, threads: int | None = 1) -> int:
    """Write a GGUF file or its parts, which take the place of any earlier form of it."""
    stale = [name for name in earlier_parts(output) if name not in files] if len(files) > 1 else []
    return write_result(output, files, size=size, as_folder=False, also_stale=stale, threads=threads)


def write_packed(
    output: Output,
    contents: ArchiveContents,
    size: int,
    threads: int | None,
    check: Callable[[Packed], None] = lambda packed: None,
    *,
    on_trial: bool = False,
) -> Packed:
    """Write an archive of `size` bytes of content. It gets its name unless `check` raises."""
    output.expect(size)
    with ExitStack() as until_named, output.file(on_trial=on_trial) as stream:
        with progress("Packing", size) as advance:
            packed = write_archive(contents, stream.write, threads, advance)
        check(packed)
        until_named.enter_context(replacing(output, [output.path], threads, packed.index))
    return packed


def write_changed(source: Source, model: Model, changes: Mapping[str, Tensor], output: Output) -> int:
    """Write the source with tensors of one model replaced, and return the bytes written.

    `changes` are as for `Model.rewrite`, but in the checkpoint's own axis order. A folder gives a folder with
    its companions, and so does a shard index.
    """
    stored = {name: model.as_stored(name, tensor) for name, tensor in changes.items()}
    as_folder = source.entry is None or model.keeps_names
    if is_merged(model):
        require_no_adapter(output.path, is_folder=as_folder)
    files = model.rewrite(stored, posixpath.basename(model.path) if as_folder else output.path.name)
    size = model.file_bytes
    if source.entry is None:
        companions = companions_in_kind(
            model.tree, paths_with(source, model), [model], source.models, has_card=not is_merged(model)
        )
        companions.note_left()
        others: Files = {path: [whole(model.tree.blob(path))] for path in companions.kept}
        size += sum(model.tree.blob(path).size for path in others)
        folder = posixpath.dirname(model.path)
        files = others | {posixpath.join(folder, name): pieces for name, pieces in files.items()}
    contents = {name: chunks_of(pieces) for name, pieces in files.items()}
    return write_result(output, contents, size=size, as_folder=as_folder)
