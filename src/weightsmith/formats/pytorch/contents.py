"""From the tensors found in a file to what a `Model` says of them: names, ties, storages, what can change."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TypedDict

from weightsmith.core.blob import Blob
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DTYPES
from weightsmith.core.limits import check_expansion
from weightsmith.core.tensor import Role, StoredTensor, Tensor
from weightsmith.core.units import plural, some_of
from weightsmith.formats.model import Encoding, Slice, Storage
from weightsmith.formats.pytorch.builders import Rebuilder
from weightsmith.formats.pytorch.names import NamedTensor
from weightsmith.formats.pytorch.structure import Mark
from weightsmith.formats.pytorch.views import Buffer, BufferView, Rebuilt
from weightsmith.formats.zip.members import MemberBlob

# Tensors that leave more of their buffer than this are packed with the rest of it, which is likely data too.
_LEAST_COVERED = 0.9


class ModelFields(TypedDict):
    """The arguments of `Model` that describe one file's tensors."""

    checkpoint: Checkpoint
    storages: dict[str, list[Storage]]
    places: dict[str, StoredTensor]
    fixed: dict[str, str]
    stored_axes: dict[str, tuple[int, ...]]
    notes: list[str]
    encodings: dict[str, Encoding]
    flaw: str | None
    part: str | None
    slices: dict[str, Slice]


def describe(file: Blob, path: str, named: Sequence[NamedTensor], rebuilder: Rebuilder) -> ModelFields:
    notes = list(rebuilder.notes)
    listed = unique(_listed(named, notes), notes)
    claimed = sum(entry.found.tensor.nbytes for entry in listed if not entry.found.is_meta)
    check_expansion(claimed, file.size, "size when expanded", file.label)

    owners: defaultdict[Buffer, dict[BufferView, str]] = defaultdict(dict)
    for name, found, _ in (*listed, *named):
        for view in found.views:
            if 0 not in view.shape:
                owners[view.buffer].setdefault(view, name)
    for buffer, views in owners.items():
        if isinstance(buffer.blob, MemberBlob):
            dense = (view for view in views if view.stored_axes() is not None)
            buffer.blob.expect((buffer.offset + view.start, buffer.offset + view.stop) for view in dense)
    overlapping = {view for views in owners.values() for view in _overlapping(views)}
    shared = overlapping | {view for _, found, _ in named if found.fixed for view in found.views}
    storages = [
        storage for buffer, views in owners.items() for storage in _storages(buffer, views, overlapping)
    ]

    contents = ModelFields(
        checkpoint=_checkpoint(listed),
        storages={path: sorted(storages, key=lambda storage: storage.offset)},
        places={},
        fixed={},
        stored_axes={},
        notes=notes,
        encodings={name: found.encoding for name, found, _ in listed if found.encoding},
        flaw=_meta_flaw(file, [name for name, found, _ in listed if found.is_meta]),
        part=rebuilder.part,
        slices={name: found.slice for name, found, _ in listed if found.slice},
    )
    for name, found, _ in listed:
        _place(contents, name, found, shared)
    return contents


def unique(named: Sequence[NamedTensor], notes: list[str]) -> list[NamedTensor]:
    """Make the names unique: of two tensors with one name, the later gets `#2`, `#3` and so on."""
    taken = {entry.name for entry in named}
    if len(taken) == len(named):
        return list(named)
    kept: dict[tuple[str, Hashable], NamedTensor] = {}
    numbers: dict[str, int] = {}
    for entry in named:
        name, key = entry.name, (entry.name, entry.found.identity)
        if key in kept:
            continue
        if entry.name in numbers:
            while name in taken:
                numbers[entry.name] += 1
                name = f"{entry.name}#{numbers[entry.name]}"
        numbers.setdefault(entry.name, 1)
        kept[key] = entry._replace(name=name)
    if renamed := [entry.name for entry in kept.values() if entry.name not in taken]:
        notes.append(f"Names that collide were numbered: {some_of(renamed, 3)}.")
    return list(kept.values())


def _meta_flaw(file: Blob, names: list[str]) -> str | None:
    if not names:
        return None
    others = f", as {'is' if len(names) == 2 else 'are'} {len(names) - 1:,} more" if names[1:] else ""
    return (
        f"{file.label}: {names[0]!r} is a meta tensor, which has a shape but no values{others}. The model "
        "was saved while empty or offloaded: load its weights onto a real device and save it again."
    )


def _listed(named: Sequence[NamedTensor], notes: list[str]) -> Sequence[NamedTensor]:
    """Drop the names that a `state_dict` would not have, with a note if that leaves a tensor out."""
    aside = Mark.INCIDENTAL | Mark.TRANSIENT
    if not any(entry.mark and entry.mark & aside for entry in named):
        return named
    known = {entry.found.identity for entry in named if not entry.mark & aside}
    listed = [
        entry
        for entry in named
        if not entry.mark & aside or not (entry.mark & Mark.TRANSIENT or entry.found.identity in known)
    ]
    known.update(entry.found.identity for entry in listed)
    if omitted := [entry.name for entry in named if entry.found.identity not in known]:
        notes.append(
            f"{plural(len(omitted), 'tensor')} that a module keeps outside its state_dict "
            f"{'is' if len(omitted) == 1 else 'are'} not listed: {some_of(omitted, 3)}."
        )
    return listed


def _checkpoint(listed: Sequence[NamedTensor]) -> Checkpoint:
    # A tensor that the model names too is the model's.
    weights = {found.identity for _, found, mark in listed if not (mark and mark & Mark.OPTIMIZER)}
    first_names: dict[Hashable, str] = {}
    tensors: dict[str, Tensor] = {}
    aliases = {}
    for name, found, _ in listed:
        first = first_names.setdefault(found.identity, name)
        if first != name:
            tensors[name], aliases[name] = tensors[first], first
        elif found.identity in weights:
            tensors[name] = found.tensor
        else:
            tensors[name] = found.tensor.with_usage(replace(found.tensor.usage, role=Role.OPTIMIZER))
    return Checkpoint(tensors, aliases=aliases)


def _place(contents: ModelFields, name: str, found: Rebuilt, shared: set[BufferView]) -> None:
    """Record where the tensor can be replaced, or why it cannot."""
    if found.fixed:
        contents["fixed"][name] = found.fixed
        return
    (view,) = found.views
    axes = view.stored_axes()
    if axes is None:
        contents["fixed"][name] = "a view that skips or repeats values"
    elif view in shared:
        contents["fixed"][name] = "overlaps another tensor"
    else:
        contents["places"][name] = view.run(tuple(view.shape[axis] for axis in axes))
        if axes != tuple(sorted(axes)):
            contents["stored_axes"][name] = axes


def _overlapping(views: dict[BufferView, str]) -> Iterator[BufferView]:
    """Yield the views of one buffer whose ranges meet another's."""
    if len(views) > 1:
        furthest, *others = sorted(views, key=lambda view: view.start)
        for view in others:
            if view.start < furthest.stop:
                yield from (furthest, view)
            if view.stop > furthest.stop:
                furthest = view


def _storages(buffer: Buffer, views: dict[BufferView, str], overlapping: set[BufferView]) -> list[Storage]:
    """Return a storage for each tensor if they tile the buffer, or else one for all of it."""
    if buffer.file_offset is None:
        return []
    dense = {
        view: Storage(name, buffer.file_offset + view.start, view.dtype, tuple(view.shape[a] for a in axes))
        for view, name in views.items()
        if not buffer.big_endian and (axes := view.stored_axes()) is not None
    }
    sizes = {view: view.stop - view.start for view in dense}
    tiled = len(dense) == len(views) and overlapping.isdisjoint(views)
    if tiled and sum(sizes.values()) >= _LEAST_COVERED * buffer.size:
        return list(dense.values())
    if whole := next((view for view, size in sizes.items() if size == buffer.size), None):
        return [dense[whole]]
    view, name = next(iter(views.items()))
    dtype = DTYPES["uint8"] if buffer.big_endian else view.dtype
    return [Storage(name, buffer.file_offset, dtype, (buffer.size // dtype.itemsize,))]
