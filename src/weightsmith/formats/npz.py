"""NumPy's file for several arrays: a zip file of npy members."""

from collections.abc import Iterator

from weightsmith.core.blob import Blob
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import name_of
from weightsmith.core.errors import InputError
from weightsmith.formats import npy
from weightsmith.formats.model import Model
from weightsmith.formats.pieces import Piece
from weightsmith.formats.pytorch import zipped
from weightsmith.formats.pytorch.arrays import NUMPY_TYPES
from weightsmith.formats.pytorch.builders import Rebuilder
from weightsmith.formats.pytorch.contents import describe
from weightsmith.formats.pytorch.names import NamedTensor
from weightsmith.formats.table import NPZ
from weightsmith.formats.zip.directory import member_names, read_directory
from weightsmith.formats.zip.members import MemberBlob
from weightsmith.formats.zip.records import END_MAGIC
from weightsmith.formats.zip.rewriter import ZipModel
from weightsmith.formats.zip.writer import write_zip
from weightsmith.storage.tree import Tree

_SUFFIX = ".npy"
_LONGEST_NAME = 0xFFFF - len(_SUFFIX)
_WRITABLE = frozenset(NUMPY_TYPES.values())


def recognises(head: bytes, blob: Blob) -> bool:
    """Return whether it is a zip file of arrays, or an empty one, as `numpy.savez` makes of no arrays."""
    names = member_names(head, blob)
    return head.startswith(END_MAGIC) or (any(map(_is_array, names)) and zipped.root_of(names) is None)


def read(tree: Tree, path: str) -> Model:
    file = tree.blob(path)
    directory = read_directory(file)
    rebuilder = Rebuilder(file, lambda key: None)
    # Of members with one name, NumPy reads the last. So that one comes first, and keeps the name.
    latest = {member.name: member for member in directory.members}
    replaced = [member for member in directory.members if latest[member.name] is not member]
    named: list[NamedTensor] = []
    for member in (*latest.values(), *replaced):
        if _is_array(member.name):
            blob = MemberBlob(directory, member)
            name = member.name.removesuffix(_SUFFIX)
            found = npy.read_array(blob, blob.start if blob.is_plain else None, name, rebuilder)
            if any(entry.found.fixed for entry in found):  # in a pickle, which no tensor reads all of
                blob.verify()
            named += found
        elif not member.name.endswith("/"):
            rebuilder.notes[f"The member {member.name!r} was passed over: it is not an array."] = None
    contents = describe(file, path, named, rebuilder)
    return ZipModel(format=NPZ, tree=tree, path=path, directory=directory, **contents)


def write(checkpoint: Checkpoint) -> Iterator[Piece]:
    """Return the file. Each name of a tie gets its own copy, and metadata has no place."""
    for name, tensor in checkpoint.items():
        if tensor.dtype not in _WRITABLE:
            raise InputError(
                f"npz cannot hold {name!r}, which is {name_of(tensor.dtype)}: NumPy would lose its type. "
                "Cast it with --dtype float32, or choose another format."
            )
        encoded = name.encode(errors="replace")
        if "\0" in name or len(encoded) > _LONGEST_NAME or encoded.decode() != name:
            raise InputError(f"npz cannot hold the name {name[:200]!r}. Rename that tensor.")
    return write_zip((name + _SUFFIX, [npy.header_of(tensor), tensor]) for name, tensor in checkpoint.items())


def _is_array(name: str) -> bool:
    """Return whether a member is an array, and not a file of attributes that macOS's archiver added."""
    return name.endswith(_SUFFIX) and not name.startswith("__MACOSX/")
