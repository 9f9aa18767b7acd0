"""An archive's index: which blocks make up which files."""

import enum
import json
import math
import posixpath
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from weightsmith.archive.identity import hash_of
from weightsmith.codecs.blocks import block_layout, coded_as
from weightsmith.codecs.grid import GRID_TYPES
from weightsmith.codecs.records import Plane, Record, is_sound
from weightsmith.core.dtypes import DTYPES, DType, bits_of, name_of
from weightsmith.core.limits import MAX_DIMENSIONS
from weightsmith.storage.tree import is_safe_path

SKELETON_BLOCK_BYTES = 4 << 20
# Marks after a codec's name.
_CAST = "+cast"  # the tensor's base has another dtype
_IGNORED_MARK = "+ext"  # in stored archives, and no longer written


class MalformedError(Exception):
    """The index breaks the format."""


class NewerError(Exception):
    """The index names something that a later release added."""


class Codec(enum.StrEnum):
    LOSSLESS = "lossless"
    GRID = "grid"
    GUIDED = "guided"


@dataclass(frozen=True, slots=True)
class BaseRange:
    """The bytes of a base's file that predict a tensor. Blocks that reach past them are coded alone."""

    file: int
    offset: int
    size: int
    dtype: DType | None = None  # if it is not the tensor's


@dataclass(frozen=True, slots=True)
class Position:
    """Where a tensor starts in the archive's own files."""

    file: int
    offset: int


@dataclass(frozen=True, slots=True)
class CodedTensor:
    """A tensor in a file, as consecutive blocks. Tensors that repeat share theirs."""

    name: str
    offset: int
    dtype: DType  # never complex: see `coded_as`
    shape: tuple[int, ...]
    codec: Codec
    first_block: int
    base: BaseRange | None
    guide: Position | None = None
    record: Record | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def block_size(self) -> int:
        return block_layout(self.shape)[0] * self.dtype.itemsize

    @property
    def blocks(self) -> range:
        return range(self.first_block, self.first_block - (-self.size // self.block_size))


@dataclass(frozen=True)
class FileIdentity:
    path: str
    size: int
    hash: str  # XXH3-128 of the content, in hexadecimal


@dataclass(frozen=True)
class FileEntry(FileIdentity):
    tensors: list[CodedTensor]
    skeleton: list[int]  # the blocks that hold the bytes outside the tensors


@dataclass(frozen=True)
class BaseLink:
    location: str  # from the archive's folder, or a Hub address
    files: list[FileIdentity]


@dataclass(frozen=True)
class Index:
    name: str  # of the file or folder that was packed
    entry: str | None  # the file that was packed, or None for a folder
    lossy: bool
    base: BaseLink | None
    files: list[FileEntry]
    empty_folders: list[str]
    is_run_top: bool | None = None  # it holds what lies in a training run's folder beside the checkpoints

    @cached_property
    def content_hash(self) -> str:
        """One hash of all its files, which stays when it is coded against another base."""
        return hash_of([json.dumps([[file.path, file.hash] for file in self.files]).encode()])

    @cached_property
    def tensors(self) -> dict[Position, CodedTensor]:
        return {Position(n, each.offset): each for n, file in enumerate(self.files) for each in file.tensors}

    def to_json(self) -> bytes:
        return json.dumps(self, default=_plain, separators=(",", ":")).encode()


def _plain(value: Any) -> object:
    """Return a dtype or a dataclass as JSON holds it. An optional field is left out unless it is set."""
    if not hasattr(value, "__dataclass_fields__"):
        return name_of(value)
    fields = {
        name: getattr(value, name)
        for name, field in value.__dataclass_fields__.items()
        if field.default is not None or getattr(value, name) is not None
    }
    if isinstance(value, CodedTensor) and value.base and value.base.dtype is not None:
        fields["codec"] += _CAST
    return fields


def parse_index(text: bytes, block_count: int) -> Index:
    """Read an index, and check all that a reader relies on. Unknown fields are ignored."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        raise MalformedError("its index is not JSON") from None
    match fields:
        case {
            "name": str(name),
            "entry": str() | None as entry,
            "lossy": bool(lossy),
            "base": base_fields,
            "files": list(file_fields),
            "empty_folders": list(folders),
        }:
            base = _base(base_fields)
            files = [_file(file, base, block_count) for file in file_fields]
        case _:
            raise MalformedError("its index lacks a field")
    _check_paths(name, [file.path for file in files], folders)
    _require(entry is None or any(file.path == entry and "/" not in entry for file in files), "its main file")
    _require(
        lossy or all(t.codec is Codec.LOSSLESS for file in files for t in file.tensors), "its lossy flag"
    )
    index = Index(name, entry, lossy, base, files, folders, fields.get("is_run_top") is True or None)
    for tensor in (tensor for file in files for tensor in file.tensors):
        if tensor.guide:
            guide = index.tensors.get(tensor.guide)
            fits = guide and not guide.guide and (guide.dtype, guide.shape) == (tensor.dtype, tensor.shape)
            _require(bool(fits), f"the guide of {tensor.name!r}")
    return index


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise MalformedError(f"its index is wrong about {what}")


def _are_counts(*values: object) -> bool:
    return all(type(value) is int and 0 <= value < 1 << 60 for value in values)


def _check_paths(name: str, files: list[str], folders: list[Any]) -> None:
    for path in (name, *files, *folders):
        if not isinstance(path, str) or not is_safe_path(path) or "/" in name:
            raise MalformedError(f"the name {path!r} in it leads outside its folder")
    parents: set[str] = set(folders)
    for path in (*files, *folders):
        while (path := posixpath.dirname(path)) and path not in parents:
            parents.add(path)
    if both := parents.intersection(files):
        raise MalformedError(f"the name {min(both)!r} in it is both a file and a folder")
    _require(len(set(files)) == len(files), "a name that it uses twice")


def _identity(fields: Any) -> FileIdentity:
    match fields:
        case {"path": str(path), "size": size, "hash": str(hash)} if _are_counts(size):
            return FileIdentity(path, size, hash)
    raise MalformedError("its index is wrong about a file")


def _base(fields: Any) -> BaseLink | None:
    match fields:
        case None:
            return None
        case {"location": str(location), "files": list(files)} if files and "\0" not in location:
            return BaseLink(location, [_identity(file) for file in files])
    raise MalformedError("its index is wrong about its base")


def _file(fields: Any, base: BaseLink | None, block_count: int) -> FileEntry:
    identity = _identity(fields)
    match fields:
        case {"tensors": list(tensor_fields), "skeleton": list(skeleton)} if _are_counts(*skeleton):
            tensors = [_tensor(tensor, base, block_count) for tensor in tensor_fields]
        case _:
            raise MalformedError(f"its index is wrong about {identity.path!r}")
    end = 0
    for tensor in tensors:
        _require(end <= tensor.offset and (end := tensor.offset + tensor.size) <= identity.size, "an offset")
    skeleton_size = identity.size - sum(tensor.size for tensor in tensors)
    fits = (
        len(skeleton) == -(-skeleton_size // SKELETON_BLOCK_BYTES) and max(skeleton, default=-1) < block_count
    )
    _require(fits, f"the size of {identity.path!r}")
    return FileEntry(identity.path, identity.size, identity.hash, tensors, skeleton)


def _tensor(fields: Any, base: BaseLink | None, block_count: int) -> CodedTensor:
    match fields:
        case {
            "name": str(name),
            "offset": offset,
            "dtype": str(dtype_name),
            "shape": list(shape),
            "codec": str(codec),
            "first_block": first_block,
            "base": base_fields,
        } if len(shape) <= MAX_DIMENSIONS + 1 and _are_counts(offset, first_block, *shape) and all(shape):
            pass
        case _:
            raise MalformedError("its index is wrong about a tensor")
    plain = codec.removesuffix(_IGNORED_MARK)
    is_cast, kind = plain.endswith(_CAST), plain.removesuffix(_CAST)
    if kind not in list(Codec) or dtype_name not in DTYPES:
        raise NewerError(f"{name!r} is {dtype_name} in the codec {codec!r}")
    dtype = DTYPES[dtype_name]
    _require(bits_of(dtype) >= 8 and coded_as(dtype, ())[0] == dtype, f"the dtype of {name!r}")
    span = _range(base_fields, base)
    if is_cast:
        other = DTYPES.get(str(base_fields.get("dtype"))) if span else None
        if span is None or other not in GRID_TYPES or dtype not in GRID_TYPES:
            raise MalformedError(f"its index is wrong about the base of {name!r}")
        span = replace(span, dtype=other)
    guide = _position(fields.get("guide")) if kind == Codec.GUIDED else None
    record = _record(fields["record"]) if "record" in fields else None
    entry = CodedTensor(name, offset, dtype, tuple(shape), Codec(kind), first_block, span, guide, record)
    _require(entry.blocks.stop <= block_count, f"the size of {name!r}")
    return entry


def _range(fields: Any, base: BaseLink | None) -> BaseRange | None:
    match fields:
        case None:
            return None
        case {"file": file, "offset": offset, "size": size} if base and _are_counts(file, offset, size):
            if file < len(base.files) and offset + size <= base.files[file].size:
                return BaseRange(file, offset, size)
    raise MalformedError("its index is wrong about a tensor's base")


def _record(fields: Any) -> Record:
    with suppress(TypeError):
        record = tuple(tuple(Plane(*plane) for plane in field) for field in fields)
        if all(_are_counts(*plane) for field in record for plane in field) and is_sound(record):
            return record
    raise MalformedError("its index is wrong about a tensor's records")


def _position(fields: Any) -> Position:
    match fields:
        case {"file": file, "offset": offset} if _are_counts(file, offset):
            return Position(file, offset)
    raise MalformedError("its index is wrong about a tensor's guide")
