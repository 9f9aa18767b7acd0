"""NumPy's file for one array: a header that is a Python literal, and then the elements."""

import re

from weightsmith.core.blob import Blob
from weightsmith.core.dtypes import DTYPES, DType
from weightsmith.core.errors import UnfamiliarError
from weightsmith.core.limits import check_limit
from weightsmith.core.strided import contiguous_strides
from weightsmith.core.tensor import Tensor
from weightsmith.formats.model import FlatModel, Model
from weightsmith.formats.pytorch.arrays import NUMPY_TYPES
from weightsmith.formats.pytorch.builders import Rebuilder
from weightsmith.formats.pytorch.contents import describe
from weightsmith.formats.pytorch.names import LONE_NAME, NamedTensor, name_tensors
from weightsmith.formats.pytorch.nodes import Object, damaged, shape_of
from weightsmith.formats.pytorch.structure import Mark
from weightsmith.formats.pytorch.unpickler import Unpickler
from weightsmith.formats.pytorch.views import Buffer, BufferView, Rebuilt
from weightsmith.formats.table import NPY
from weightsmith.storage.tree import Tree

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 1 << 20
_ALIGNMENT = 64

# NumPy does not record which of ml_dtypes' types it saved. Only one of them takes two bytes.
_GUESSED_TYPES = {"V2": DTYPES["bfloat16"], "V1": DTYPES["uint8"], "f1": DTYPES["float8_e5m2"]}

# Matched rather than evaluated, which a hostile header could make slow or deep.
_TYPE = re.compile(rb"""['"]descr['"]\s*:\s*(?:['"]([<>|=]?)([A-Za-z][\w\[\]]*)['"]|\[)""")
_ORDER = re.compile(rb"""['"]fortran_order['"]\s*:\s*(True|False)""")
_SHAPE = re.compile(rb"""['"]shape['"]\s*:\s*\(([\d\s,L]{0,1000})\)""")


def recognises(head: bytes, blob: Blob) -> bool:
    return head.startswith(MAGIC)


def read(tree: Tree, path: str) -> Model:
    file = tree.blob(path)
    rebuilder = Rebuilder(file, lambda key: None)
    named = read_array(file, 0, None, rebuilder)
    if not named:
        raise UnfamiliarError(f"{file.label} holds no array of numbers, only text, records or other objects.")
    return FlatModel(format=NPY, tree=tree, path=path, **describe(file, path, named, rebuilder))


def read_array(
    blob: Blob, file_offset: int | None, name: str | None, rebuilder: Rebuilder
) -> list[NamedTensor]:
    """Return the array in an npy blob, which lies at `file_offset` in its file unless compressed.

    An array of objects is a pickle, and gives the arrays inside it. One of text or records gives a note.
    """
    start, header = _read_header(blob)
    kind, order, sizes = _TYPE.search(header), _ORDER.search(header), _SHAPE.search(header)
    if not (kind and order and sizes):
        raise damaged(blob.label, "the header of an array is malformed")
    code = (kind[2] or b"").decode()
    if code.startswith("O"):
        unpickler = Unpickler(blob, lambda identifier: Object(args=(identifier,)), start)
        return name_tensors(unpickler.load(), unpickler.instructions, rebuilder, name)
    name = LONE_NAME if name is None else name
    dtype = _element_type(code, name, rebuilder)
    if dtype is None:
        return []

    shape = shape_of([int(size) for size in re.findall(rb"\d+", sizes[1])], blob.label)
    strides = contiguous_strides(shape[::-1])[::-1] if order[1] == b"True" else contiguous_strides(shape)
    in_file = None if file_offset is None else file_offset + start
    buffer = Buffer(blob, start, blob.size - start, in_file, kind[1] == b">")
    view = BufferView(buffer, dtype, 0, shape, strides)
    return [NamedTensor(name, Rebuilt(view.tensor(), (view,)), Mark.NONE)]


def header_of(tensor: Tensor) -> bytes:
    """Return what goes before the elements of a tensor whose dtype is NumPy's own."""
    fields = {"descr": tensor.dtype.newbyteorder("<").str, "fortran_order": False, "shape": tensor.shape}
    text = repr(fields).encode()
    text += b" " * (-(len(MAGIC) + 4 + len(text) + 1) % _ALIGNMENT) + b"\n"
    return MAGIC + b"\1\0" + len(text).to_bytes(2, "little") + text


def _read_header(blob: Blob) -> tuple[int, bytes]:
    """Return where the elements start, and the header's text."""
    head = blob.read(0, len(MAGIC) + 6)
    version = head[len(MAGIC)]
    if not head.startswith(MAGIC) or version not in (1, 2, 3):
        raise damaged(blob.label, "an array does not start as npy versions 1 to 3 do")
    start = len(MAGIC) + (4 if version == 1 else 6)
    size = int.from_bytes(head[len(MAGIC) + 2 : start], "little")
    check_limit(size, MAX_HEADER_BYTES, "header size", blob.label)
    return start + size, blob.read(start, size)


def _element_type(code: str, name: str, rebuilder: Rebuilder) -> DType | None:
    if code in NUMPY_TYPES:
        return NUMPY_TYPES[code]
    dtype = _GUESSED_TYPES.get(code)
    if dtype is None:
        rebuilder.notes[f"{name!r} was passed over: its type, {code or 'a record'}, is no tensor's."] = None
    else:
        rebuilder.notes[f"Arrays saved as {code}, which names no type, are read as {dtype}."] = None
    return dtype
