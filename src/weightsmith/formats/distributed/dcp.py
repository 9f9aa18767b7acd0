"""A torch.distributed.checkpoint folder: `.metadata` says which ranges of the `.distcp` files hold what."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from weightsmith.core.blob import Blob
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.errors import InputError, UnfamiliarError
from weightsmith.core.joined import Chunk
from weightsmith.core.limits import check_expansion
from weightsmith.core.tensor import Tensor
from weightsmith.core.units import plural, some_of
from weightsmith.formats.distributed.chunks import joined, share_of
from weightsmith.formats.distributed.metadata import MODULE, ChunkRecord, TensorMetadata, read_metadata
from weightsmith.formats.distributed.records import ZSTD, ChunkTensor, Inflater
from weightsmith.formats.model import Files, Model, Storage
from weightsmith.formats.pieces import Piece, Span
from weightsmith.formats.pytorch.nodes import damaged
from weightsmith.formats.table import DISTRIBUTED
from weightsmith.formats.zip.records import LOCAL_MAGIC
from weightsmith.storage.tree import Tree

_METADATA = ".metadata"
_OF_ONE_RANK = re.compile(r"__\d+\.metadata")  # as ranks write it when they do not coordinate


class _Storages(Mapping[str, Sequence[Storage]]):
    """Each file's storages, found on demand, as that opens every record and only packing needs them."""

    def __init__(self, records: Mapping[str, list[ChunkTensor]]) -> None:
        self._records = records

    def __getitem__(self, path: str) -> list[Storage]:
        found = (storage for record in self._records[path] for storage in record.storages())
        return sorted(found, key=lambda storage: storage.offset)

    def __contains__(self, path: object) -> bool:
        return path in self._records

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)


@dataclass(kw_only=True)
class DcpModel(Model):
    records: Mapping[str, list[ChunkTensor]]  # for each file, in its order
    offsets: Mapping[ChunkTensor, tuple[int, ...]]
    keeps_names: bool = True

    def rewrite(self, changes: Mapping[str, Tensor], name: str, *, exposed: bool = False) -> Files:
        folder = posixpath.join(posixpath.dirname(self.path), "")
        return {path.removeprefix(folder): self._rewritten(path, changes) for path in self.records}

    def _rewritten(self, path: str, changes: Mapping[str, Tensor]) -> Iterator[Piece]:
        file, done = self.tree.blob(path), 0
        for each in self.records[path]:
            if each.name in changes and each.size:
                yield Span(file, done, each.record.offset - done)
                yield from each.rewritten(share_of(changes[each.name], Chunk(self.offsets[each], each)))
                done = each.record.offset + each.record.size
        yield Span(file, done, file.size - done)


def recognises(head: bytes, blob: Blob) -> bool:
    """Recognise a .distcp file by its name, as one with a single record would pass for a torch.save."""
    return blob.label.endswith(DISTRIBUTED.suffix) or (head.startswith(b"\x80") and MODULE in head[:64])


def read(tree: Tree, path: str) -> Model:
    """Read the whole checkpoint, given any of its files."""
    folder, label = posixpath.dirname(path), tree.blob(path).label
    beside = [each for each in tree.paths() if posixpath.dirname(each) == folder]
    descriptions = _descriptions(beside, path, label)
    records: dict[str, list[ChunkTensor]] = {each: [] for each in descriptions}
    entries: dict[str, TensorMetadata] = {}
    chunks: defaultdict[str, list[Chunk]] = defaultdict(list)
    others: dict[str, None] = {}
    offsets, inflater = {}, Inflater()
    for description in descriptions:
        metadata = read_metadata(tree.blob(description))
        paths = {name: tree.sibling(description, name) for name in {each.file for each in metadata.records}}
        for record in metadata.records:
            records.setdefault(paths[record.file], [])
            _check(record, tree.blob(paths[record.file]))
        for name, entry in metadata.tensors.items():
            entries.setdefault(name, entry)
            for at, shape, record in entry.chunks:
                file = paths[record.file]
                tensor = ChunkTensor(name, entry.dtype, shape, record, tree.blob(file), inflater)
                records[file].append(tensor)
                chunks[name].append(Chunk(at, tensor))
                offsets[tensor] = at
        others |= dict.fromkeys(metadata.others)
    for file, own in records.items():
        own.sort(key=lambda each: each.record.offset)
        _check_records(own, tree.blob(file))

    notes, flaws = [], list[str]()
    if others:
        notes.append(f"Not listed, as they are no tensors: {some_of(list(others), 3)}.")
    if stale := [each for each in beside if each.endswith(DISTRIBUTED.suffix) and each not in records]:
        notes.append(
            f"{_METADATA} does not use {plural(len(stale), 'file')}, such as {stale[0]}, of another save."
        )
        records |= {each: [] for each in stale}
    described = tree.blob(descriptions[0]).label
    tensors = {
        name: joined(described, name, entry.dtype, entry.shape, chunks[name], flaws)
        for name, entry in entries.items()
    }
    return DcpModel(
        format=DISTRIBUTED,
        tree=tree,
        path=path,
        checkpoint=Checkpoint(tensors),
        storages=_Storages(records),
        fixed={each.name: "compressed" for each in offsets if each.record.transforms},
        notes=notes,
        flaw=next(iter(flaws), None),
        records=records,
        offsets=offsets,
    )


def _descriptions(beside: list[str], path: str, label: str) -> list[str]:
    whole = posixpath.join(posixpath.dirname(path), _METADATA)
    found = (
        [whole] if whole in beside else [e for e in beside if _OF_ONE_RANK.fullmatch(posixpath.basename(e))]
    )
    if not found or not (path in found or path.endswith(DISTRIBUTED.suffix)):
        raise UnfamiliarError(
            f"{label} is part of a torch.distributed.checkpoint, and needs the file {_METADATA!r} of that "
            "save beside it. That name is hidden, so `cp *` leaves it behind."
        )
    return sorted(found, key=lambda each: (len(each), each))


def _check(record: ChunkRecord, file: Blob) -> None:
    file.require(record.offset, record.size)
    if record.transforms not in ((), ZSTD):
        raise UnfamiliarError(
            f"{file.label} was saved through {', '.join(record.transforms)}, and Weightsmith knows only "
            f"{ZSTD[0]}. Load it with what wrote it, and save it plain."
        )


def _check_records(tensors: list[ChunkTensor], file: Blob) -> None:
    """Raise if one file's records, given in order, overlap, expand too far or are no torch.save."""
    records = [each.record for each in tensors]
    check_expansion(sum(each.nbytes for each in tensors), file.size, "size when expanded", file.label)
    if records and not records[0].transforms and file.read(records[0].offset, 4) != LOCAL_MAGIC:
        if file.read(records[0].offset + 8, 1) == b"{":
            raise UnfamiliarError(f"{file.label} is serialised as safetensors. Save it with torch's default.")
        raise InputError(f"{file.label} is damaged, or is not from the same save as its {_METADATA}.")
    if any(a.offset + a.size > b.offset for a, b in pairwise(records)):
        raise damaged(file.label, f"its {_METADATA} puts two chunks in one place")
