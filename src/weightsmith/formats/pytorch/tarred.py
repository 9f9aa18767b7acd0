"""torch's first layout, in which early torchvision models are still found: a tar file of three tables."""

import struct
import tarfile

from weightsmith.core.blob import Blob
from weightsmith.core.limits import MAX_DIMENSIONS
from weightsmith.formats.model import FlatModel, Model
from weightsmith.formats.pytorch.builders import Rebuilder
from weightsmith.formats.pytorch.contents import describe
from weightsmith.formats.pytorch.legacy import next_buffer
from weightsmith.formats.pytorch.names import name_tensors
from weightsmith.formats.pytorch.nodes import Global, Node, Object, StorageId, damaged, is_count
from weightsmith.formats.pytorch.unpickler import Unpickler
from weightsmith.formats.pytorch.views import Buffer
from weightsmith.formats.table import PYTORCH
from weightsmith.storage.tree import Tree

HEADER_BYTES = tarfile.BLOCKSIZE
_TABLES = ("storages", "tensors", "pickle")
_MOST_HEADERS = 16  # four members, each of which may have an extended header


def recognises(head: bytes, blob: Blob) -> bool:
    return is_tar(head) and "sys_info" in member_offsets(blob)


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def read(tree: Tree, path: str) -> Model:
    file = tree.blob(path)
    offsets = member_offsets(file)
    if not all(table in offsets for table in _TABLES):
        raise damaged(file.label, "one of its tables is missing")
    nodes: dict[str, Node] = {}

    def resolve(identifier: Node) -> Node:
        """Resolve a persistent id, which is a key of `nodes`, or a class with its source code."""
        return identifier[0] if isinstance(identifier, tuple) else nodes[_key(identifier)]

    storages, tensors, pickle = (Unpickler(file, resolve, offsets[table]) for table in _TABLES)
    try:
        buffers = _read_storages(file, storages, nodes)
        _read_tensors(tensors, nodes)
    except (LookupError, ValueError, TypeError, AttributeError, struct.error):
        raise damaged(file.label, "one of its tables is malformed") from None
    rebuilder = Rebuilder(file, buffers.get)
    named = name_tensors(pickle.load(), pickle.instructions, rebuilder)
    return FlatModel(format=PYTORCH, tree=tree, path=path, **describe(file, path, named, rebuilder))


def member_offsets(file: Blob) -> dict[str, int]:
    """Return where the first few members' data start. `tarfile.open` would refuse a truncated file."""
    offsets = {}
    offset = 0
    for _ in range(_MOST_HEADERS):
        if not 0 <= offset <= file.size - HEADER_BYTES:
            break
        try:
            member = tarfile.TarInfo.frombuf(file.read(offset, HEADER_BYTES), "utf-8", "replace")
        except tarfile.HeaderError:
            break
        offsets[member.name] = offset = offset + HEADER_BYTES
        offset += member.size + -member.size % HEADER_BYTES
    return offsets


def _read_storages(file: Blob, table: Unpickler, nodes: dict[str, Node]) -> dict[str, Buffer]:
    buffers = {}
    for _ in range(table.load()):
        key, _location, kind = table.load()
        buffer = buffers[_key(key)] = next_buffer(file, table.stream, kind.name)
        count = int.from_bytes(file.read(buffer.offset - 8, 8), "little")
        nodes[_key(key)] = StorageId(_key(key), kind.name, count)
    for key, base, offset, count in table.load():
        if not (is_count(offset) and is_count(count)):
            raise ValueError
        nodes[_key(key)] = StorageId(_key(base), nodes[_key(base)].kind, count, offset)
    return buffers


def _read_tensors(table: Unpickler, nodes: dict[str, Node]) -> None:
    """Add each tensor to `nodes`, as the call that later versions of torch pickle."""
    for _ in range(table.load()):
        key, storage, _kind = table.load()
        (axes,) = struct.unpack("<I4x", table.stream.read(8))
        if axes > MAX_DIMENSIONS:
            raise ValueError
        *numbers, offset = struct.unpack(f"<{2 * axes + 1}q", table.stream.read(8 * (2 * axes + 1)))
        args = (nodes[_key(storage)], offset, numbers[:axes], numbers[axes:])
        nodes[_key(key)] = Object(Global("torch._utils", "_rebuild_tensor"), args)


def _key(node: Node) -> str:
    if not isinstance(node, int | str):
        raise TypeError
    return str(node)
