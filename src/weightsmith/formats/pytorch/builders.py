"""From the calls by which torch would rebuild a tensor, to lazy tensors."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from weightsmith.core.blob import Blob
from weightsmith.core.dtypes import DTYPES, Array, DType, bits_of, name_of
from weightsmith.core.errors import InputError, UnfamiliarError
from weightsmith.core.limits import check_expansion
from weightsmith.core.strided import StridedTensor, extent
from weightsmith.core.tensor import ArrayTensor, Tensor, map_values
from weightsmith.formats.model import Encoding, Slice, UnreadableTensor
from weightsmith.formats.pytorch import arrays, dtensors, dtypes, quantized, ranks
from weightsmith.formats.pytorch.nodes import (
    Global,
    Node,
    Object,
    StorageId,
    counts_of,
    damaged,
    is_count,
    shape_of,
)
from weightsmith.formats.pytorch.sparse import densify
from weightsmith.formats.pytorch.views import Buffer, BufferView, Rebuilt

_DENSE = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")


class Rebuilder:
    """Makes the tensors of one file. `buffer_of` gives the bytes of a storage by its key."""

    def __init__(self, file: Blob, buffer_of: Callable[[str], Buffer | None]) -> None:
        self.label = file.label
        self.notes: dict[str, None] = {}
        self.part: str | None = None  # as in `Model`
        self._file_bytes = file.size
        self._buffer_of = buffer_of
        self._expanded_bytes = 0
        self._slices: dict[int, Slice] = {}  # by the node of a DTensor's local tensor, which comes after it

    def rebuild(self, node: Object | StorageId) -> Rebuilt | None:
        """Return the node as a tensor, or None if it is not one."""
        found = self._rebuild(node)
        if found is None:
            self.part = self.part or ranks.sliced_tensor(node)
            if sliced := dtensors.slice_of(node):
                self._slices[id(sliced[0])] = sliced[1]
            return None
        if not found.is_meta:
            self._count_bytes(found.tensor)
        return replace(found, slice=self._slices[id(node)]) if id(node) in self._slices else found

    def _rebuild(self, node: Object | StorageId) -> Rebuilt | None:
        match node:
            case StorageId(count=count):
                view = self._view(node, 0, (count,), (1,))
                return Rebuilt(view.tensor(), (view,))
            case Object(callee=Global("torch._utils", name), args=args):
                if name in _DENSE:
                    return self._dense(name, args)
                if name == "_rebuild_qtensor":
                    return self._quantized(args)
                if name in ("_rebuild_sparse_tensor", "_rebuild_sparse_csr_tensor"):
                    return self._sparse(args)
                if name == "_rebuild_meta_tensor_no_storage":
                    return self._meta(args)
            case Object() if (
                arrays.is_array(node) and arrays.objects_in(node) is None and not arrays.parts_of_masked(node)
            ):
                if tensor := arrays.array_tensor(node, self.label):
                    return Rebuilt(tensor, fixed="a NumPy array inside a pickle")
                self.notes["NumPy arrays that do not hold plain numbers were passed over."] = None
        return None

    def _dense(self, function: str, args: tuple[Node, ...]) -> Rebuilt:
        match function, args:
            case "_rebuild_tensor_v3", (storage, offset, shape, strides, _, _, Global(_, name), *rest):
                view = self._view(storage, offset, shape, strides, dtypes.element_dtype(name, self.label))
            case "_rebuild_tensor" | "_rebuild_tensor_v2", (storage, offset, shape, strides, *_):
                name, rest = "", list(args[6:])
                view = self._view(storage, offset, shape, strides)
            case _:
                raise self._malformed()
        tensor, fixed = view.tensor(), None
        if name == "complex32":
            tensor, fixed = map_values(tensor, _widen_complex, DTYPES["complex64"]), "stored as complex32"
        elif name in dtypes.RAW:
            self.notes[f"Tensors of type {name} are read as their bits, in {tensor.dtype}."] = None
        entries = rest[0].entries[:8] if rest and isinstance(rest[0], Object) else []
        flags = [key for key, value in zip(entries[::2], entries[1::2], strict=True) if value]
        if "conj" in flags and tensor.dtype.kind == "c":
            tensor, fixed = map_values(tensor, np.conjugate), "a conjugated view"
        if "neg" in flags and tensor.dtype.kind != "b":
            tensor, fixed = map_values(tensor, np.negative), "a negated view"
        return Rebuilt(tensor, (view,), fixed)

    def _quantized(self, args: tuple[Node, ...]) -> Rebuilt:
        match args:
            case (StorageId() as storage, offset, shape, strides, (_, *parameters), *_):
                codes = self._codes(storage, offset, shape, strides)
                kind = storage.kind.removesuffix("Storage").lower()
                encoding = Encoding("quantised", kind, codes.tensor.nbytes)
            case _:
                raise self._malformed()
        match parameters:
            case (float(scale), int(zero_point)) if abs(zero_point) <= 1 << 32:
                tensor = quantized.per_tensor(codes.tensor, scale, zero_point)
                return Rebuilt(tensor, codes.views, "quantised", encoding)
            case (scales, zero_points, int(axis)) if 0 <= axis < codes.tensor.ndim:
                parts = [self._part(scales), self._part(zero_points)]
                wanted = codes.tensor.shape[axis : axis + 1]
                if all(part.tensor.shape == wanted and part.tensor.dtype.kind in "if" for part in parts):
                    tensor = quantized.per_channel(codes.tensor, parts[0].tensor, parts[1].tensor, axis)
                    views = codes.views + parts[0].views + parts[1].views
                    return Rebuilt(tensor, views, "quantised", encoding)
        raise self._malformed()

    def _codes(self, storage: StorageId, offset: Node, shape: Node, strides: Node) -> Rebuilt:
        """Return the integers of a quantised tensor."""
        dtype = dtypes.PACKED_STORAGES.get(storage.kind)
        if dtype is None:
            view = self._view(storage, offset, shape, strides)
            if view.dtype.kind not in "iu":
                raise self._malformed()
            return Rebuilt(view.tensor(), (view,))
        view = self._view(storage, 0, (storage.count,), (1,))
        codes = view._replace(dtype=dtype).run((storage.count * 8 // bits_of(dtype),))
        shape, strides = self._geometry(offset, shape, strides)
        if offset + extent(shape, strides) > codes.size:
            raise self._malformed()
        return Rebuilt(StridedTensor(codes, offset, shape, strides), (view,))

    def _sparse(self, args: tuple[Node, ...]) -> Rebuilt:
        match args:
            case (Object(args=(str(layout),)) | Global(_, layout), tuple(data)):
                layout = layout.rpartition("_")[2]
                count = 2 if layout == "coo" else 3
                if len(data) > count:
                    parts = [self._part(node) for node in data[:count]]
                    shape = shape_of(data[count], self.label)
                    tensor = densify(layout, [part.tensor for part in parts], shape, self.label)
                    views = tuple(view for part in parts for view in part.views)
                    size = sum(part.tensor.nbytes for part in parts)
                    return Rebuilt(tensor, views, "sparse", Encoding("sparse", name_of(tensor.dtype), size))
        raise self._malformed()

    def _meta(self, args: tuple[Node, ...]) -> Rebuilt:
        match args:
            case (Global(_, name), sizes, *_):
                dtype, why = dtypes.element_dtype(name, self.label), f"{self.label} has a meta tensor."
                tensor = UnreadableTensor(dtype, shape_of(sizes, self.label), why)
                return Rebuilt(tensor, fixed="no values", encoding=Encoding("meta", name, 0))
        raise self._malformed()

    def _part(self, node: Node) -> Rebuilt:
        """Return a dense part of another tensor. Early versions gave quantisation parameters as lists."""
        match node:
            case Object(callee=Global("torch._utils", name), args=args) if name in _DENSE:
                found = self._dense(name, args)
            case list() if all(type(number) is float or is_count(number) for number in node):
                found = Rebuilt(ArrayTensor(np.array(node, np.float64)))
            case list() if all(type(number) is int and is_count(abs(number)) for number in node):
                found = Rebuilt(ArrayTensor(np.array(node, np.int64)))
            case _:
                raise self._malformed()
        self._count_bytes(found.tensor)
        return found

    def _view(
        self, storage: Node, offset: Node, shape: Node, strides: Node, dtype: DType | None = None
    ) -> BufferView:
        if isinstance(storage, Object) and storage.callee == Global("torch.storage", "_load_from_bytes"):
            raise UnfamiliarError(
                f"{self.label} holds torch tensors that were pickled without torch.save. Save them with it."
            )
        if not isinstance(storage, StorageId):
            raise self._malformed()
        buffer = self._buffer_of(storage.key)
        if buffer is None:
            raise damaged(self.label, f"its storage {storage.key!r} is missing")
        counted = dtypes.storage_dtype(storage.kind, self.label)
        dtype = counted if dtype is None else dtype
        shape, strides = self._geometry(offset, shape, strides)
        start = 0 if 0 in shape else storage.offset * counted.itemsize + offset * dtype.itemsize
        view = BufferView(buffer, dtype, start, shape, strides)
        if view.stop > buffer.size:
            raise damaged(self.label, f"a tensor runs past the end of its storage {storage.key!r}")
        return view

    def _geometry(self, offset: Node, sizes: Node, steps: Node) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the shape and the strides, with 0 for the meaningless stride of an axis of one element."""
        shape, strides = shape_of(sizes, self.label), counts_of(steps)
        if not is_count(offset) or strides is None or len(strides) != len(shape):
            raise self._malformed()
        return shape, tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))

    def _count_bytes(self, tensor: Tensor) -> None:
        self._expanded_bytes += tensor.size * tensor.dtype.itemsize
        check_expansion(self._expanded_bytes, self._file_bytes, "size when expanded", self.label)

    def _malformed(self) -> InputError:
        return damaged(self.label, "the description of a tensor is malformed")


def _widen_complex(bits: Array) -> Array:
    return np.ascontiguousarray(bits).view(np.float16).astype(np.float32).view(np.complex64)
