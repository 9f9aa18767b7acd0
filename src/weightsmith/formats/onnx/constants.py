"""The constant tensors of a model: their values, and the fields or data files that hold them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

import numpy as np

from weightsmith.core.blob import BytesBlob
from weightsmith.core.dtypes import DTYPES, Array, DType, bits_of
from weightsmith.core.errors import InputError
from weightsmith.core.limits import MAX_DIMENSIONS, MAX_TENSORS, check_expansion, check_limit
from weightsmith.core.tensor import StoredTensor, Tensor
from weightsmith.formats.onnx import schema
from weightsmith.formats.onnx.schema import AttributeField, SparseField, TensorField
from weightsmith.formats.onnx.varints import VarintTensor
from weightsmith.formats.onnx.wire import Field, Wire
from weightsmith.formats.pieces import Span
from weightsmith.storage.tree import Tree


@dataclass(frozen=True)
class External:
    """A tensor's reference to a data file, and the entries that spell it out."""

    path: str  # in the tree
    location: Field
    checksum: Field | None


@dataclass(eq=False)
class Constant:
    """A stored tensor. `tensor` is None unless it is numeric, and `path` is the file of its raw bytes."""

    name: str
    tensor: Tensor | None
    path: str | None = None
    data: list[Field] = field(default_factory=list)  # every field with values; the last is the one in use
    external: External | None = None
    fixed: str | None = None  # why its values cannot be replaced


class ConstantReader:
    """Reads the tensors of one model, and keeps every reference to a data file that it meets."""

    def __init__(self, wire: Wire, tree: Tree, path: str) -> None:
        self.externals: list[External] = []
        self._wire, self._tree, self._path = wire, tree, path
        self._label = wire.blob.label
        self._data_files: dict[str, str] = {}
        self._count = self._sparse_bytes = self._sparse_dense_bytes = 0

    def dense(self, message: Field) -> Constant:
        self._count += 1
        check_limit(self._count, MAX_TENSORS, "tensor count", self._label)
        name, type_code, is_external = "", 0, False
        dims: list[int] = []
        data: list[Field] = []
        entries: list[Field] = []
        for item in self._wire.fields(message):
            match item.number:
                case TensorField.DIMS:
                    self._extend(dims, item)
                case TensorField.DATA_TYPE:
                    type_code = item.value
                case TensorField.NAME:
                    name = self._wire.text(item)
                case TensorField.EXTERNAL_DATA:
                    entries.append(item)
                case TensorField.DATA_LOCATION:
                    is_external = item.value == 1
                case number if number in schema.DATA_FIELDS:
                    data.append(item)
                    check_limit(len(data), MAX_TENSORS, "number of unpacked values in a tensor", self._label)
        shape, dtype = self._shape(dims, name), schema.ELEMENT_TYPES.get(type_code)
        if is_external:
            return self._external(name, dtype, shape, data, entries)
        return Constant(name, None) if dtype is None else self._inline(name, dtype, shape, data)

    def sparse(self, message: Field) -> Constant:
        parts: dict[int, Constant] = {}
        dims: list[int] = []
        for item in self._wire.fields(message):
            if item.number in (SparseField.VALUES, SparseField.INDICES):
                parts[item.number] = self.dense(item)
            elif item.number == SparseField.DIMS:
                self._extend(dims, item)
        if SparseField.VALUES not in parts:
            raise self._wire.damaged("a sparse tensor has no values")
        name, values = parts[SparseField.VALUES].name, parts[SparseField.VALUES].tensor
        if values is None:
            return Constant(name, None)
        indices = parts[SparseField.INDICES].tensor if SparseField.INDICES in parts else None
        tensor = _SparseTensor(values, indices, self._shape(dims, name), self._describe(name))
        self._sparse_bytes += values.nbytes
        self._sparse_dense_bytes += tensor.nbytes
        held = max(self._wire.blob.size, self._sparse_bytes)
        check_expansion(self._sparse_dense_bytes, held, "size of sparse tensors as dense ones", self._label)
        return Constant(name, tensor, fixed="stored sparse")

    def literal(self, items: list[Field]) -> Constant:
        """Read the number or the list of numbers that a Constant node has in place of a tensor."""
        span, number = self._joined(items), items[0].number
        values = span.blob.array(span.offset, span.size)
        is_scalar = number in (AttributeField.FLOAT, AttributeField.INT)
        tensor: Tensor
        if number in (AttributeField.FLOAT, AttributeField.FLOATS):
            tensor = self._plain(span, "", DTYPES["float32"], () if is_scalar else (span.size // 4,))
        else:
            shape = () if is_scalar else (int(np.count_nonzero(values < 0x80)),)
            tensor = VarintTensor(span, DTYPES["int64"], shape, self._label)
        return Constant("", tensor, fixed="written out in a node")

    def _inline(self, name: str, dtype: DType, shape: tuple[int, ...], data: list[Field]) -> Constant:
        typed = schema.TYPED_FIELDS.get(dtype, TensorField.INT32_DATA)
        used = [item for item in data if item.number == TensorField.RAW_DATA and item.size][-1:]
        used = used or [item for item in data if item.number == typed]
        span = self._joined(used)
        data = sorted(data, key=set(used).__contains__)
        if used and used[0].number in schema.VARINT_FIELDS:
            return Constant(name, VarintTensor(span, dtype, shape, self._describe(name)), data=data)
        path = self._path if span.blob is self._wire.blob else None
        return Constant(name, self._plain(span, name, dtype, shape), path, data)

    def _external(
        self, name: str, dtype: DType | None, shape: tuple[int, ...], data: list[Field], entries: list[Field]
    ) -> Constant:
        fields, values = {}, {}
        for entry in entries:
            key, values[key] = self._wire.pair(entry)
            fields[key] = entry
        numbers = values.get("offset") or "0", values.get("length") or "0"
        if not values.get("location") or not all(text.isdecimal() and len(text) < 20 for text in numbers):
            raise self._wire.damaged(f"tensor {name!r} does not say where its external data is")
        external = External(self._data_file(values["location"]), fields["location"], fields.get("checksum"))
        self.externals.append(external)
        if dtype is None:
            return Constant(name, None)
        offset, length = map(int, numbers)
        span = Span(self._tree.blob(external.path), offset, length or bytes_for(dtype, shape))
        return Constant(name, self._plain(span, name, dtype, shape), external.path, data, external)

    def _data_file(self, location: str) -> str:
        if location not in self._data_files:
            self._data_files[location] = self._tree.sibling(self._path, location)
            if self._data_files[location] == self._path:
                raise self._wire.damaged("it names itself as its external data")
        return self._data_files[location]

    def _plain(self, span: Span, name: str, dtype: DType, shape: tuple[int, ...]) -> StoredTensor:
        if span.size != bytes_for(dtype, shape):
            raise self._wire.damaged(f"the shape of {name!r} does not fit its {span.size:,} bytes")
        return StoredTensor(span.blob, span.offset, dtype, shape)

    def _joined(self, items: list[Field]) -> Span:
        """Return a repeated field's values as if packed. Writers pack them, but protobuf allows any split."""
        if len(items) == 1:
            return Span(self._wire.blob, items[0].start, items[0].size)
        data = b"".join(map(self._wire.payload, items))
        return Span(BytesBlob(self._label, data), 0, len(data))

    def _extend(self, dims: list[int], item: Field) -> None:
        dims += islice(self._wire.integers(item), MAX_DIMENSIONS + 1)
        check_limit(len(dims), MAX_DIMENSIONS, "number of dimensions in a tensor", self._label)

    def _shape(self, dims: list[int], name: str) -> tuple[int, ...]:
        if min(dims, default=0) < 0:
            raise self._wire.damaged(f"tensor {name!r} has a negative dimension")
        check_limit(math.prod(n or 1 for n in dims), 1 << 56, f"number of values in {name!r}", self._label)
        return tuple(dims)

    def _describe(self, name: str) -> str:
        return f"{self._label}: tensor {name!r}"


def bytes_for(dtype: DType, shape: Iterable[int]) -> int:
    return -(-math.prod(shape) * bits_of(dtype) // 8)


class _SparseTensor(Tensor):
    """Values with their indices, which are flat or a row of coordinates each, read as dense."""

    def __init__(self, values: Tensor, indices: Tensor | None, shape: tuple[int, ...], label: str) -> None:
        super().__init__(values.dtype, shape)
        self._values, self._indices, self._label = values, indices, label
        fitting = (values.size,), (values.size, self.ndim)
        if values.size and (indices is None or indices.dtype.kind != "i" or indices.shape not in fitting):
            raise self._misfit()

    def read(self, start: int, stop: int) -> Array:
        out = np.zeros(stop - start, self.dtype)
        first, last = map(int, np.searchsorted(self._positions, (start, stop)))
        out[self._positions[first:last] - start] = self._values.read(first, last)
        return out

    @cached_property
    def _positions(self) -> Array:
        if self._indices is None or not self._values.size:
            return np.empty(0, np.int64)
        indices = self._indices.numpy().astype(np.int64, copy=False)
        try:
            positions = np.ravel_multi_index(tuple(indices.T), self.shape) if indices.ndim == 2 else indices
        except ValueError:
            raise self._misfit() from None
        if positions.min() < 0 or positions.max() >= self.size or (np.diff(positions) <= 0).any():
            raise self._misfit()
        return np.asarray(positions)

    def _misfit(self) -> InputError:
        return InputError(
            f"{self._label} is damaged: its sparse indices do not ascend within its shape, one for each "
            "value. Export or download it again."
        )
