"""NumPy arrays in pickles, and NumPy's codes for element types."""

from bisect import bisect_right

import numpy as np

from weightsmith.core.blob import Blob, BytesBlob
from weightsmith.core.dtypes import DTYPES, DType, bits_of
from weightsmith.core.strided import transpose
from weightsmith.core.tensor import StoredTensor, Tensor
from weightsmith.formats.pytorch.nodes import Global, Node, Object, Payload, counts_of, damaged, shape_of

# By code, such as "f4". ml_dtypes' types have none.
NUMPY_TYPES = {dtype.str[1:]: dtype for dtype in DTYPES.values() if dtype.type.__module__ == "numpy"}

_TEXT_BLOCK_BYTES = 256 << 10


def is_array(node: Object) -> bool:
    match node.callee:
        case Global(module, "_reconstruct" | "_frombuffer" | "_mareconstruct"):
            return module.startswith("numpy.")
    return False


def parts_of_masked(node: Object) -> tuple[Object, Object] | None:
    """Return a masked array as two plain ones: its data and its mask."""
    match node.callee, node.state:
        case Global(module, "_mareconstruct"), (version, sizes, kind, fortran, data, mask, _):
            plain, flags = Global(module, "_reconstruct"), Object(args=("b1",), state=(3, "|"))
            if _element_type(kind):
                return (
                    Object(plain, state=(version, sizes, kind, fortran, data)),
                    Object(plain, state=(version, sizes, flags, fortran, mask)),
                )
    return None


def objects_in(node: Object) -> Node:
    """Return an object array's list, or its one object if it has no axes, or None for any other array."""
    match node.state:
        case (_, (), _, _, [only]) if isinstance(node.state[-1], list):
            return only
        case (_, _, _, _, list(items), *_):
            return items
    return None


def array_tensor(node: Object, label: str) -> Tensor | None:
    """Return a pickled array as a tensor, or None if its elements are not numbers."""
    match node.args, node.state:
        case (data, kind, sizes, "K", order), None:
            # The shape is given as stored, and `order` takes it back to the array's.
            stored = shape_of(sizes, label)
            axes = counts_of(order)
            if axes is None or sorted(axes) != list(range(len(stored))):
                raise damaged(label, "the axes of a NumPy array are malformed")
        case (data, kind, sizes, str(order), *_), None:
            stored, axes = _stored_order(shape_of(sizes, label), order == "F")
        case _, (_, sizes, kind, fortran, data, *_) | (sizes, kind, fortran, data):
            stored, axes = _stored_order(shape_of(sizes, label), bool(fortran))
        case _:
            raise damaged(label, "a NumPy array is malformed")
    if (element := _element_type(kind)) is None:
        return None
    blob, offset, size = _bytes_of(data, label)
    tensor = StoredTensor(blob, offset, element[0], stored, big_endian=element[1])
    if tensor.nbytes != size:
        raise damaged(label, "the data of a NumPy array does not fit its shape")
    return transpose(tensor, axes)


def scalar_value(node: Node, label: str) -> object:
    """Return the value of a NumPy scalar, or None for any other node."""
    match node:
        case Object(callee=Global(_, "scalar"), args=(kind, data)) if element := _element_type(kind):
            blob, offset, _ = _bytes_of(data, label)
            return StoredTensor(blob, offset, element[0], (), big_endian=element[1]).numpy().item()
    return None


def _stored_order(shape: tuple[int, ...], fortran: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    step = -1 if fortran else 1
    return shape[::step], tuple(range(len(shape)))[::step]


def _element_type(node: Node) -> tuple[DType, bool] | None:
    """Return the dtype, and whether it is big-endian."""
    match node:
        case Object(args=(str(code), *_), state=(_, str(order), *_)) if code in NUMPY_TYPES:
            return NUMPY_TYPES[code], order == ">"
        case Object(args=(Global("ml_dtypes", name), *_)) if name in DTYPES and bits_of(DTYPES[name]) >= 8:
            return DTYPES[name], False
    return None


def _bytes_of(node: Node, label: str) -> tuple[Blob, int, int]:
    """Return the data's blob, offset and size. Protocols before 3 spell bytes as Latin-1 text."""
    try:
        match node:
            case Payload(blob, offset, size):
                return blob, offset, size
            case Object(callee=Global("_codecs", "encode"), args=(Payload() as text, "latin1")):
                blob = _Latin1Blob(text)
                return blob, 0, blob.size
            case Object(callee=Global("_codecs", "encode"), args=(str(short), "latin1")):
                data = short.encode("latin-1")
            case Object(callee=Global(_, "bytes"), args=()):
                data = b""
            case str():
                data = node.encode("utf-8", "surrogateescape")  # Python 2's
            case bytes():
                data = node
            case _:
                raise ValueError
    except ValueError:
        raise damaged(label, "the data of a NumPy array is malformed") from None
    return BytesBlob(label, data), 0, len(data)


class _Latin1Blob(Blob):
    """The bytes that a long UTF-8 text spells, a character for each."""

    def __init__(self, text: Payload) -> None:
        self._source = text.blob
        self._offsets = [text.offset]  # where blocks start in the file,
        self._starts = [0]  # and in this blob
        stop = text.offset + text.size
        while (offset := self._offsets[-1]) < stop:
            block = text.blob.array(offset, min(_TEXT_BLOCK_BYTES, stop - offset))
            if block[-1] >= 0xC0 and offset + len(block) < stop:
                block = block[:-1]  # the first half of a character
            self._offsets.append(offset + len(block))
            self._starts.append(self._starts[-1] + int(np.count_nonzero(block & 0xC0 != 0x80)))
        super().__init__(text.blob.label, self._starts[-1])

    def fill(self, offset: int, out: memoryview) -> None:
        first = bisect_right(self._starts, offset) - 1
        last = bisect_right(self._starts, offset + len(out) - 1)
        text = self._source.read(self._offsets[first], self._offsets[last] - self._offsets[first])
        try:
            data = text.decode().encode("latin-1")
        except UnicodeError:
            raise damaged(self.label, "the data of a NumPy array is malformed") from None
        skip = offset - self._starts[first]
        out[:] = memoryview(data)[skip : skip + len(out)]
