"""The layout since torch 1.6, and TorchScript's: a zip file with a pickle and a member for each storage."""

import posixpath
from collections.abc import Iterable
from functools import cache, partial

from weightsmith.core.blob import Blob
from weightsmith.formats.model import Model
from weightsmith.formats.pytorch.builders import Rebuilder
from weightsmith.formats.pytorch.contents import describe
from weightsmith.formats.pytorch.legacy import storage_id
from weightsmith.formats.pytorch.names import NamedTensor, name_tensors
from weightsmith.formats.pytorch.nodes import Object, damaged
from weightsmith.formats.pytorch.unpickler import Unpickler
from weightsmith.formats.pytorch.views import Buffer
from weightsmith.formats.table import PYTORCH
from weightsmith.formats.zip.directory import Directory, ZipMember, member_names, read_directory
from weightsmith.formats.zip.members import MemberBlob
from weightsmith.formats.zip.rewriter import ZipModel
from weightsmith.storage.tree import Tree

_PICKLE = "data.pkl"


def recognises(head: bytes, blob: Blob) -> bool:
    return root_of(member_names(head, blob)) is not None


def root_of(names: Iterable[str]) -> str | None:
    """Return the folder of the checkpoint among a zip file's members, with its slash, if there is one."""
    paths = (name.replace("\\", "/") for name in names if name.endswith(_PICKLE))
    roots = (path.removesuffix(_PICKLE) for path in paths if posixpath.basename(path) == _PICKLE)
    return min(roots, key=len, default=None)


def read(tree: Tree, path: str) -> Model:
    file = tree.blob(path)
    directory = read_directory(file)
    root = root_of(member.name for member in directory.members)
    if root is None:
        raise damaged(file.label, f"it has no {_PICKLE}")
    paths = {member.name.replace("\\", "/"): member for member in directory.members}
    members = {name.removeprefix(root): member for name, member in paths.items() if name.startswith(root)}
    named, rebuilder = _read_pickle(directory, members, "data")
    if "constants.pkl" in members:  # where tracing and freezing put tensors
        constants, more = _read_pickle(directory, members, "constants")
        named += constants
        rebuilder.notes |= more.notes
    contents = describe(file, path, named, rebuilder)
    return ZipModel(format=PYTORCH, tree=tree, path=path, directory=directory, **contents)


def _read_pickle(
    directory: Directory, members: dict[str, ZipMember], stem: str
) -> tuple[list[NamedTensor], Rebuilder]:
    """Return the tensors in `stem`.pkl, whose storages are in the folder `stem`, and their rebuilder."""
    file = directory.blob
    big_endian = _is_big_endian(directory, members)

    @cache
    def buffer_of(key: str) -> Buffer | None:
        if (member := members.get(f"{stem}/{key}")) is None:
            return None
        blob = MemberBlob(directory, member)
        return Buffer(blob, 0, blob.size, blob.start if blob.is_plain else None, big_endian)

    pickle = MemberBlob(directory, members[f"{stem}.pkl"])
    unpickler = Unpickler(pickle, partial(storage_id, label=file.label))
    root = unpickler.load()
    pickle.verify()
    prefix = None
    if stem == "constants" and isinstance(root, tuple):  # named as the archive's code names them
        prefix = "CONSTANTS"
        root = Object(entries=[part for index, node in enumerate(root) for part in (f"c{index}", node)])
    rebuilder = Rebuilder(file, buffer_of)
    return name_tensors(root, unpickler.instructions, rebuilder, prefix), rebuilder


def _is_big_endian(directory: Directory, members: dict[str, ZipMember]) -> bool:
    if "byteorder" not in members:
        return False
    blob = MemberBlob(directory, members["byteorder"])
    order = blob.head(16).strip()
    if order not in (b"little", b"big"):
        raise damaged(blob.label, f"its byte order is {order!r}")
    return order == b"big"
