"""One chunk of a torch.distributed.checkpoint. There may be a million, so each is opened when used."""

import threading
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np
import zstandard

from weightsmith.core.blob import CHUNK_BYTES, Blob, RangeBlob
from weightsmith.core.dtypes import Array, DType
from weightsmith.core.errors import InputError
from weightsmith.core.tensor import Tensor
from weightsmith.formats.distributed.metadata import ChunkRecord
from weightsmith.formats.model import Model, Storage
from weightsmith.formats.pieces import Piece, Span
from weightsmith.formats.pytorch import zipped
from weightsmith.formats.pytorch.names import LONE_NAME
from weightsmith.formats.pytorch.nodes import damaged
from weightsmith.storage.spill import Spill
from weightsmith.storage.tree import OverlayTree

ZSTD = ("stream.zstd/1",)
_MOST_OVERHEAD = 1 << 20  # bytes, of a torch.save besides its values


class Inflater:
    """Decompresses records into one temporary file, since a zip file must be read from its end."""

    def __init__(self) -> None:
        self._spill, self._lock = Spill(), threading.Lock()

    def inflated(self, blob: Blob, most: int) -> Blob:
        with self._lock, zstandard.ZstdDecompressor().stream_reader(blob.stream()) as reader:
            start = self._spill.size
            try:
                while self._spill.size - start <= most and (data := reader.read(CHUNK_BYTES)):
                    self._spill.keep(np.frombuffer(data, np.uint8))
            except zstandard.ZstdError:
                raise damaged(blob.label, "a compressed chunk is malformed") from None
            whole = RangeBlob(self._spill, start, self._spill.size - start)
        whole.label = blob.label
        return whole


class ChunkTensor(Tensor):
    def __init__(
        self,
        name: str,
        dtype: DType,
        shape: tuple[int, ...],
        record: ChunkRecord,
        file: Blob,
        inflater: Inflater,
    ) -> None:
        super().__init__(dtype, shape)
        self.name, self.record, self._file, self._inflater = name, record, file, inflater

    @cached_property
    def _model(self) -> Model:
        blob: Blob = RangeBlob(self._file, self.record.offset, self.record.size)
        if self.record.transforms:
            blob = self._inflater.inflated(blob, self.nbytes + _MOST_OVERHEAD)
        model = zipped.read(OverlayTree(blob.label, {"": blob}), "")
        tensor = model.checkpoint.get(LONE_NAME)
        if model.flaw or tensor is None or (tensor.dtype, tensor.shape) != (self.dtype, self.shape):
            raise InputError(
                f"{blob.label} does not hold the chunk of {self.name!r} that .metadata describes. "
                "The two are not from one save."
            )
        return model

    def read(self, start: int, stop: int) -> Array:
        return (
            self._model.checkpoint[LONE_NAME].read(start, stop) if start < stop else np.empty(0, self.dtype)
        )

    def storages(self) -> list[Storage]:
        """Return the chunk's storages, with their offsets in the whole file."""
        found = () if self.record.transforms or not self.size else self._model.storages[""]
        return [replace(each, name=self.name, offset=each.offset + self.record.offset) for each in found]

    def rewritten(self, values: Tensor) -> Iterable[Piece]:
        """Yield the record with other values. It keeps its size, since torch.save compresses nothing."""
        model = self._model
        if why := model.fixed.get(LONE_NAME) or (not self.storages() and "compressed"):
            raise InputError(f"A chunk of {self.name!r} in {model.label} is {why}, and cannot be replaced.")
        for piece in model.rewrite({LONE_NAME: model.as_stored(LONE_NAME, values)}, "")[""]:
            if isinstance(piece, Span):
                piece = Span(self._file, self.record.offset + piece.offset, piece.size)
            yield piece
