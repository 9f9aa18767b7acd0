"""GGUF: typed metadata, a table of tensors, then their aligned data, plain or in quantised blocks."""

import math
import posixpath
from bisect import bisect_right
from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from weightsmith.core.blob import Blob
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.dtypes import DTYPES, Array
from weightsmith.core.errors import InputError
from weightsmith.core.tensor import Role, StoredTensor, Tensor, Usage
from weightsmith.core.units import some_of
from weightsmith.formats.gguf.header import SHAPE_KEY, Entry, Header, damaged
from weightsmith.formats.gguf.records import RECORDS
from weightsmith.formats.model import Encoding, FlatModel, Model, Storage, UnreadableTensor
from weightsmith.formats.part_names import split_name
from weightsmith.formats.shards import join_shards
from weightsmith.formats.table import GGUF
from weightsmith.storage.tree import Tree

_MAGIC = b"GGUF"
_PLAIN_TYPES = {
    0: "float32",
    1: "float16",
    24: "int8",
    25: "int16",
    26: "int32",
    27: "int64",
    28: "float64",
    30: "bfloat16",
}
# Where a block's float16 scales lie. They are all that differs in a big-endian file's blocks.
_SCALE_OFFSETS = {
    "Q4_0": (0,),
    "Q4_1": (0, 2),
    "Q8_0": (0,),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "MXFP4": (),
    "NVFP4": (),
}


def recognises(head: bytes, blob: Blob) -> bool:
    return head.startswith(_MAGIC)


def read(tree: Tree, path: str) -> Model:
    """Read a model. A part of a split one stands for all the parts that lie beside it."""
    header, name = Header(tree.blob(path)), split_name(path)
    if name is None or header.split is None or path not in name.paths():
        model = _read_file(tree, path, header, header.shapes)
        if header.split:
            model.part = (
                f"is part {header.split[0]} of {header.split[1]} of a split model, and its name does not "
                "lead to the others. For the whole, name them all as NAME-00001-of-0000N.gguf and so on."
            )
        return model
    paths = name.paths()
    headers = {
        each: header if each == path else Header(tree.blob(tree.sibling(path, posixpath.basename(each))))
        for each in filter(tree.has, paths)
    }
    shapes = next(iter(headers.values())).shapes  # the first part has the metadata of all
    model = join_shards(tree, path, [_read_file(tree, each, own, shapes) for each, own in headers.items()])
    missing = [posixpath.basename(each) for each in paths if each not in headers]
    in_order = all(
        own.split == (paths.index(each) + 1, len(paths), header.split[2]) for each, own in headers.items()
    )
    if missing:
        model.part = f"is only part of a split model. Missing beside it: {some_of(missing, 3)}."
    elif not in_order or header.split[2] not in (None, len(model.checkpoint)):
        model.flaw = f"The parts of {model.label} are not from one split. Copy or download them all again."
    return model


def _read_file(tree: Tree, path: str, header: Header, shapes: Mapping[str, tuple[int, ...]]) -> Model:
    blob = tree.blob(path)
    tensors: dict[str, Tensor] = {}
    places: dict[str, StoredTensor] = {}
    encodings: dict[str, Encoding] = {}
    storages, notes = [], []
    bounds = sorted({blob.size, *(header.data_start + entry.offset for entry in header.entries)})
    for entry in header.entries:
        name, offset = entry.name, header.data_start + entry.offset
        if name in tensors:
            raise damaged(blob, f"the name {name!r} occurs twice")
        shape = shapes.get(name, entry.shape)
        if shape != entry.shape and (min(shape, default=1) < 1 or math.prod(shape) != math.prod(entry.shape)):
            notes.append(f"{name!r} keeps its stored shape, as {SHAPE_KEY}{name} does not fit its values.")
            shape = entry.shape
        if entry.type_code in _PLAIN_TYPES:
            dtype = DTYPES[_PLAIN_TYPES[entry.type_code]]
            plain = StoredTensor(blob, offset, dtype, shape, big_endian=header.big_endian)
            tensors[name] = places[name] = plain
            storages.append(Storage.of(name, plain))
        elif _is_block_type(entry.type_code):
            tensors[name] = blocks = _BlockTensor(blob, offset, entry, shape, header.big_endian)
            encodings[name] = Encoding("quantised", blocks.type.name, math.prod(blocks.storage.shape))
            storages.append(blocks.storage)
        else:  # its size is unknown too, so it is taken to reach the next tensor
            blob.require(offset, 1)
            why = (
                f"{blob.label}: tensor {name!r} has the unknown type {entry.type_code}, from a fork of "
                "llama.cpp or a newer one. To read it, try: pip install --upgrade gguf"
            )
            tensors[name] = UnreadableTensor(DTYPES["float32"], shape, why)
            size = bounds[bisect_right(bounds, offset)] - offset
            encodings[name] = Encoding("unknown", f"type {entry.type_code}", size)
    return FlatModel(
        format=GGUF,
        tree=tree,
        path=path,
        checkpoint=Checkpoint(tensors, header.metadata),
        storages={path: _in_file_order(storages, blob)},
        fixed={name: f"stored as {encoding.dtype} blocks" for name, encoding in encodings.items()},
        notes=notes,
        encodings=encodings,
        flaw=next((each.why for each in tensors.values() if isinstance(each, UnreadableTensor)), None),
        places=places,
    )


def _is_block_type(code: int) -> bool:
    import gguf  # slow to import, and plain tensors do without it

    return code in gguf.GGML_QUANT_SIZES


class _BlockTensor(Tensor):
    """Quantised blocks, read as float32."""

    usage = Usage(Role.QUANTIZED)

    def __init__(
        self, blob: Blob, offset: int, entry: Entry, shape: tuple[int, ...], big_endian: bool
    ) -> None:
        import gguf

        super().__init__(DTYPES["float32"], shape)
        self._blob, self._big_endian = blob, big_endian
        self.type = gguf.GGMLQuantizationType(entry.type_code)
        self._block_size, self._block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        if not entry.shape or entry.shape[-1] % self._block_size:
            raise damaged(blob, f"the rows of {entry.name!r} are not whole {self.type.name} blocks")
        rows, row_bytes = math.prod(entry.shape[:-1]), entry.shape[-1] // self._block_size * self._block_bytes
        blob.require(offset, rows * row_bytes)
        self.storage = Storage(
            entry.name, offset, DTYPES["uint8"], (rows, row_bytes), RECORDS.get(self.type.name)
        )

    def read(self, start: int, stop: int) -> Array:
        if start == stop:
            return np.empty(0, self.dtype)
        first, skipped = divmod(start, self._block_size)
        count = -(-stop // self._block_size) - first
        data = self._blob.array(self.storage.offset + first * self._block_bytes, count * self._block_bytes)
        return self._dequantize(data.reshape(count, -1)).reshape(-1)[skipped : skipped + stop - start]

    def _dequantize(self, blocks: Array) -> Array:
        import gguf

        if self._big_endian:
            if self.type.name not in _SCALE_OFFSETS:
                raise self._undecodable(f"big-endian {self.type.name}")
            for at in _SCALE_OFFSETS[self.type.name]:
                blocks[:, [at, at + 1]] = blocks[:, [at + 1, at]]
        try:
            with np.errstate(all="ignore"):  # a scale may be infinite
                return gguf.dequantize(blocks, self.type)
        except NotImplementedError:
            raise self._undecodable(self.type.name) from None

    def _undecodable(self, kind: str) -> InputError:
        return InputError(
            f"{self._blob.label}: tensor {self.storage.name!r} is {kind}, which the gguf library cannot "
            "decode. The file can still be packed losslessly."
        )


def _in_file_order(storages: list[Storage], blob: Blob) -> list[Storage]:
    ordered = sorted((storage for storage in storages if 0 not in storage.shape), key=lambda s: s.offset)
    for first, second in pairwise(ordered):
        if first.offset + math.prod(first.shape) * first.dtype.itemsize > second.offset:
            raise damaged(blob, f"tensors {first.name!r} and {second.name!r} overlap")
    return ordered
