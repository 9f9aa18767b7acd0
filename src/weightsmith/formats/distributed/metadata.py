"""The `.metadata` of a torch.distributed.checkpoint. It is a pickle, and is read into inert nodes."""

from dataclasses import dataclass

from weightsmith.core.blob import Blob
from weightsmith.core.dtypes import DType
from weightsmith.core.limits import MAX_TENSORS, check_limit
from weightsmith.formats.pytorch.dtypes import element_dtype
from weightsmith.formats.pytorch.nodes import (
    Global,
    Node,
    Object,
    counts_of,
    damaged,
    fields_of,
    is_count,
    pairs_of,
    shape_of,
)
from weightsmith.formats.pytorch.unpickler import Unpickler

MODULE = b"torch.distributed.checkpoint.metadata"


@dataclass(frozen=True, slots=True)
class ChunkRecord:
    """A range of a file that holds one torch.save, perhaps compressed."""

    file: str
    offset: int
    size: int
    transforms: tuple[str, ...]


@dataclass(frozen=True)
class TensorMetadata:
    dtype: DType
    shape: tuple[int, ...]
    chunks: list[tuple[tuple[int, ...], tuple[int, ...], ChunkRecord]]  # the offsets and shape of each


@dataclass(frozen=True)
class Metadata:
    tensors: dict[str, TensorMetadata]
    others: list[str]  # the names of what is no tensor, such as a learning rate
    records: list[ChunkRecord]  # of both


def read_metadata(blob: Blob) -> Metadata:
    label = blob.label
    fields = fields_of(Unpickler(blob, lambda key: None).load())
    items, stored = fields.get("state_dict_metadata"), fields.get("storage_data")
    if not isinstance(items, Object) or not isinstance(stored, Object):
        raise damaged(label, "it does not describe a checkpoint")
    check_limit(len(stored.entries) // 2, MAX_TENSORS, "number of chunks", label)
    records = dict(_record(index, info, label) for index, info in pairs_of(stored))
    metadata = Metadata({}, [], list(records.values()))
    for key, item in fields_of(items).items():
        name = key.encode(errors="backslashreplace").decode()
        match item, fields_of(item):
            case Object(callee=Global(_, "BytesStorageMetadata")), _:
                metadata.others.append(name)
            case _, {"properties": properties, "size": size, "chunks": list(chunks)}:
                boxes = [_box(chunk, label) for chunk in chunks]
                # One with no record leaves a gap, which is reported with the others.
                found = [(at, shape, records[key, at]) for at, shape in boxes if (key, at) in records]
                metadata.tensors[name] = TensorMetadata(
                    _dtype(properties, label), shape_of(size, label), found
                )
            case _:
                raise damaged(label, f"the description of {name!r} is malformed")
    return metadata


def _record(index: Node, info: Node, label: str) -> tuple[tuple[str, tuple[int, ...] | None], ChunkRecord]:
    index, info = fields_of(index), fields_of(info)
    transforms = info.get("transform_descriptors") or ()
    match index, info, transforms:
        case {"fqn": str(name)}, {"relative_path": str(file), "offset": offset, "length": size}, [*names] if (
            is_count(offset) and is_count(size) and all(isinstance(each, str) for each in names)
        ):
            return (name, counts_of(index.get("offset"))), ChunkRecord(file, offset, size, tuple(names))
    raise damaged(label, "the place of a chunk is malformed")


def _box(chunk: Node, label: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    fields = fields_of(chunk)
    if (offsets := counts_of(fields.get("offsets"))) is None:
        raise damaged(label, "the offsets of a chunk are malformed")
    return offsets, shape_of(fields.get("sizes"), label)


def _dtype(properties: Node, label: str) -> DType:
    match properties:
        case Object(state=(Global(_, name), *_)):
            return element_dtype(name, label)
    raise damaged(label, "the type of a tensor is malformed")
