"""The layout before torch 1.6: five pickles, and then the storages, always little-endian."""

from typing import BinaryIO

from weightsmith.core.blob import Blob
from weightsmith.formats.model import FlatModel, Model
from weightsmith.formats.pytorch.builders import Rebuilder
from weightsmith.formats.pytorch.contents import describe
from weightsmith.formats.pytorch.dtypes import storage_dtype
from weightsmith.formats.pytorch.names import name_tensors
from weightsmith.formats.pytorch.nodes import Global, Node, Object, StorageId, damaged, is_count
from weightsmith.formats.pytorch.unpickler import Unpickler
from weightsmith.formats.pytorch.views import Buffer
from weightsmith.formats.table import PYTORCH
from weightsmith.storage.tree import Tree

_MAGIC = 0x1950A86A20F9469CFC6C
_COUNT_BYTES = 8


def recognises(head: bytes) -> bool:
    """Look for the magic number, which is decimal before protocol 2, and in a frame from protocol 4 on."""
    binary = head.startswith(b"\x80") and _MAGIC.to_bytes(10, "little") in head[:32]
    return binary or head.startswith(b"L%d" % _MAGIC)


def read(tree: Tree, path: str) -> Model:
    file = tree.blob(path)
    kinds: dict[str, str] = {}

    def resolve(identifier: Node) -> Node:
        node = storage_id(identifier, file.label)
        if isinstance(node, StorageId):
            kinds.setdefault(node.key, node.kind)
        return node

    unpickler = Unpickler(file, resolve)
    _magic, _version, _system, root, keys = (unpickler.load() for _ in range(5))
    if not isinstance(keys, list) or not all(isinstance(key, str) and key in kinds for key in keys):
        raise damaged(file.label, "its list of storages is malformed")
    buffers = {key: next_buffer(file, unpickler.stream, kinds[key]) for key in keys}
    rebuilder = Rebuilder(file, buffers.get)
    named = name_tensors(root, unpickler.instructions, rebuilder)
    return FlatModel(format=PYTORCH, tree=tree, path=path, **describe(file, path, named, rebuilder))


def storage_id(identifier: Node, label: str) -> Node:
    """Return the node for a persistent id. The zip layout has these ids too, without their sixth field."""
    match identifier:
        case ("storage", Global(_, kind), str(key), _, count, *view):
            match view:
                case [] | [None] if is_count(count):
                    return StorageId(key, kind, count)
                case [(_, offset, count)] if is_count(offset) and is_count(count):
                    return StorageId(key, kind, count, offset)
        case ("storage", *_):
            pass
        case ("module", kind, *_):  # a class, with its source code
            return kind
        case _:
            return Object(args=(identifier,))
    raise damaged(label, "the description of a storage is malformed")


def next_buffer(file: Blob, stream: BinaryIO, kind: str) -> Buffer:
    """Return the storage at the stream's position, after its count of elements, and seek past it."""
    offset = stream.tell() + _COUNT_BYTES
    size = int.from_bytes(stream.read(_COUNT_BYTES), "little") * storage_dtype(kind, file.label).itemsize
    file.require(offset, size)
    stream.seek(offset + size)
    return Buffer(file, offset, size, offset)
