"""CPM, the flat file that libcpm loads: a count, then each tensor after a small header of its own."""

import math
import struct

from weightsmith.core.blob import Blob
from weightsmith.core.casts import cast
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DTYPES, is_float, name_of
from weightsmith.core.errors import InputError
from weightsmith.core.limits import MAX_DIMENSIONS, MAX_TENSORS, check_limit
from weightsmith.core.tensor import StoredTensor, Tensor
from weightsmith.formats.header_reader import HeaderReader
from weightsmith.formats.model import FlatModel, Model, Storage, trailing_bytes
from weightsmith.formats.pieces import Piece
from weightsmith.formats.table import CPM
from weightsmith.storage.tree import Tree

_INT8, _FLOAT16 = _DTYPES = DTYPES["int8"], DTYPES["float16"]  # by their codes
_MAX_NAME_BYTES = 4096
_MAX_U32 = (1 << 32) - 1


def recognises(head: bytes, blob: Blob) -> bool:
    """Return whether the start of the first tensor's header makes sense, as there is no magic number."""
    if len(head) <= 8:
        return False
    count, name_size = struct.unpack_from("<II", head)
    if not (0 < count <= MAX_TENSORS and 0 < name_size <= _MAX_NAME_BYTES):
        return False
    header = blob.read(8, min(blob.size - 8, name_size + 1 + 4 * MAX_DIMENSIONS + 5))
    name, rest = header[:name_size], header[name_size:]
    if min(name) < ord(" ") or (rest and rest[0] > MAX_DIMENSIONS):
        return False
    if not rest or len(rest) < 1 + 4 * rest[0] + 5:
        return name.isascii()
    *shape, size, code = struct.unpack_from(f"<{rest[0]}IIB", rest, 1)
    return bool(code < len(_DTYPES) and size == math.prod(shape) * _DTYPES[code].itemsize)


def read(tree: Tree, path: str) -> Model:
    blob = tree.blob(path)
    reader = HeaderReader(blob)
    count = reader.integer("I")
    check_limit(count, MAX_TENSORS, "tensor count", blob.label)
    tensors: dict[str, StoredTensor] = {}
    for _ in range(count):
        name = _read_name(reader)
        if name in tensors:
            raise _damaged(blob, f"the name {name!r} occurs twice")
        tensors[name] = _read_tensor(reader, name)
    return FlatModel(
        format=CPM,
        tree=tree,
        path=path,
        checkpoint=Checkpoint(tensors),
        storages={path: [Storage.of(name, tensor) for name, tensor in tensors.items()]},
        places=tensors,
        flaw=trailing_bytes(blob, reader.position),
    )


def write(checkpoint: Checkpoint) -> list[Piece]:
    """Return the file, in the order that the engine relies on. Each name of a tie gets its own copy.

    Floats become float16. A value that overflows is refused when its piece is read.
    """
    if not checkpoint:
        raise InputError("A CPM file needs at least one tensor, and there are none to write.")
    pieces: list[Piece] = [struct.pack("<I", len(checkpoint))]
    for name, tensor in checkpoint.items():
        stored = _as_stored(name, tensor)
        pieces += [_header(name, stored), stored]
    return pieces


def _read_name(reader: HeaderReader) -> str:
    size = reader.integer("I")
    check_limit(size, _MAX_NAME_BYTES, "length of a tensor's name", reader.blob.label)
    try:
        return reader.take(size).decode()
    except UnicodeDecodeError:
        raise _damaged(reader.blob, "a tensor's name is not UTF-8") from None


def _read_tensor(reader: HeaderReader, name: str) -> StoredTensor:
    blob = reader.blob
    ndim = reader.integer("B")
    check_limit(ndim, MAX_DIMENSIONS, f"number of dimensions in {name!r}", blob.label)
    *shape, size, code = reader.unpack(f"{ndim}IIB")
    if code >= len(_DTYPES):
        raise _damaged(blob, f"tensor {name!r} has the dtype code {code}, not 0 (int8) or 1 (float16)")
    check_limit(math.prod(n or 1 for n in shape), 1 << 56, f"number of values in {name!r}", blob.label)
    if math.prod(shape) * _DTYPES[code].itemsize != size:
        raise _damaged(blob, f"the shape of {name!r} does not fit its {size:,} bytes")
    tensor = StoredTensor(blob, reader.position, _DTYPES[code], shape)
    reader.skip(size)
    return tensor


def _as_stored(name: str, tensor: Tensor) -> Tensor:
    if tensor.dtype in _DTYPES:
        return tensor
    if is_float(tensor.dtype):
        return cast(name, tensor, _FLOAT16, "CPM has no wider float, so rescale it or choose another format.")
    raise InputError(
        f"CPM cannot hold {name!r}, which is {name_of(tensor.dtype)}: it has only float16 and int8. "
        "Choose another format, or leave the tensor out."
    )


def _header(name: str, tensor: Tensor) -> bytes:
    if max((tensor.nbytes, *tensor.shape)) > _MAX_U32 or tensor.ndim > MAX_DIMENSIONS:
        raise InputError(
            f"CPM cannot hold {name!r}, which is {list(tensor.shape)} and {tensor.nbytes:,} bytes: a tensor "
            f"must be under 4 GiB, in at most {MAX_DIMENSIONS} dimensions. Split it or choose another format."
        )
    text = name.encode(errors="ignore")
    if not 0 < len(text) <= _MAX_NAME_BYTES or min(text) < ord(" ") or text.decode() != name:
        raise InputError(
            f"CPM cannot hold the name {name!r}: it must be 1 to {_MAX_NAME_BYTES:,} bytes of plain text. "
            "Rename that tensor."
        )
    fields = len(text), text, tensor.ndim, *tensor.shape, tensor.nbytes, _DTYPES.index(tensor.dtype)
    return struct.pack(f"<I{len(text)}sB{tensor.ndim}IIB", *fields)


def _damaged(blob: Blob, cause: str) -> InputError:
    return InputError(f"{blob.label} is a damaged CPM file: {cause}. Copy or download it again.")
