"""Writing a flat dict of tensors, as `torch.load` takes it with `weights_only=True`."""

import pickle
from collections.abc import Iterable, Iterator, Sequence

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import name_of
from weightsmith.core.errors import InputError
from weightsmith.core.strided import contiguous_strides
from weightsmith.core.tensor import Tensor
from weightsmith.formats.pieces import Piece
from weightsmith.formats.pytorch.dtypes import TYPED_STORAGES, UNTYPED
from weightsmith.formats.zip.writer import write_zip

_STORAGE_CLASSES = {dtype: kind for kind, dtype in TYPED_STORAGES.items()}
_WRITABLE = frozenset((*_STORAGE_CLASSES, *UNTYPED.values()))


def write(checkpoint: Checkpoint) -> Iterator[Piece]:
    """Yield the file's pieces. Tied names share a storage, and the format has no place for metadata."""
    for name, tensor in checkpoint.items():
        if tensor.dtype not in _WRITABLE:
            raise InputError(
                f"A PyTorch file cannot hold {name!r}, which is {name_of(tensor.dtype)}. "
                "Choose another format or --dtype, or leave the tensor out."
            )
    distinct = checkpoint.distinct()
    keys = {name: str(index) for index, name in enumerate(distinct)}
    entries = (
        _text(name) + _tensor(tensor, keys[checkpoint.aliases.get(name, name)]) + pickle.SETITEM
        for name, tensor in checkpoint.items()
    )
    members: list[tuple[str, Sequence[Piece]]] = [
        ("data.pkl", [b"".join((pickle.PROTO, b"\2", pickle.EMPTY_DICT, *entries, pickle.STOP))]),
        ("byteorder", [b"little"]),
        *((f"data/{keys[name]}", [tensor]) for name, tensor in distinct.items()),
        ("version", [b"3\n"]),
    ]
    return write_zip((f"archive/{name}", pieces) for name, pieces in members)


def _tensor(tensor: Tensor, key: str) -> bytes:
    if kind := _STORAGE_CLASSES.get(tensor.dtype):
        function, storage_class, count, dtype = "_rebuild_tensor_v2", _global("torch", kind), tensor.size, b""
    else:
        function, storage_class = "_rebuild_tensor_v3", _global("torch.storage", "UntypedStorage")
        count, dtype = tensor.nbytes, _global("torch", name_of(tensor.dtype))
    storage = _tuple((_text("storage"), storage_class, _text(key), _text("cpu"), _integer(count)))
    args = (
        storage + pickle.BINPERSID,
        _integer(0),  # the offset
        _tuple(map(_integer, tensor.shape)),
        _tuple(map(_integer, contiguous_strides([size or 1 for size in tensor.shape]))),
        pickle.NEWFALSE,  # requires_grad
        _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE,  # the backward hooks
        dtype,
    )
    return _global("torch._utils", function) + _tuple(args) + pickle.REDUCE


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(items: Iterable[bytes]) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _text(text: str) -> bytes:
    data = text.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data


def _integer(number: int) -> bytes:
    if number < 1 << 31:
        return pickle.BININT + number.to_bytes(4, "little")
    return pickle.LONG1 + b"\x08" + number.to_bytes(8, "little")
