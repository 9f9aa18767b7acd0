"""The start of a GGUF file: typed metadata, and a table of tensors."""

import math
import struct
from dataclasses import dataclass

import numpy as np

from weightsmith.core.blob import Blob, BytesBlob
from weightsmith.core.errors import InputError, UnfamiliarError
from weightsmith.core.limits import MAX_DIMENSIONS, MAX_HEADER_BYTES, MAX_NESTING, MAX_TENSORS, check_limit
from weightsmith.formats.header_reader import HeaderReader

_VERSIONS = (1, 2, 3)
_DEFAULT_ALIGNMENT = "32"
# ComfyUI-GGUF reshapes a tensor whose rows are not whole blocks, and keeps its true shape under this key.
SHAPE_KEY = "comfy.gguf.orig_shape."
_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]
    type_code: int
    offset: int  # from the start of the data


class Header:
    """The table of tensors, and the metadata as text. Arrays, such as the vocabulary, are passed over."""

    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        # Versions are small numbers, which is the only sign of the byte order.
        self.big_endian = blob.read(4, 4).startswith(b"\0\0")
        self._reader = reader = HeaderReader(blob, ">" if self.big_endian else "<")
        _, version = reader.unpack("4sI")
        if not 0 < version < 256:
            raise damaged(blob, f"it gives its version as {version}")
        if version not in _VERSIONS:
            raise UnfamiliarError(f"{blob.label} is GGUF version {version}. Upgrade Weightsmith.")
        self._size_code = "I" if version == 1 else "Q"
        tensor_count, key_count = reader.unpack(2 * self._size_code)
        check_limit(tensor_count, MAX_TENSORS, "tensor count", blob.label)
        check_limit(key_count, MAX_TENSORS, "number of metadata keys", blob.label)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.metadata: dict[str, str] = {}
        self._places: dict[str, tuple[int, int]] = {}
        for _ in range(key_count):
            start, key = reader.position, self._text()
            if (value := self._value(key)) is not None:
                self.metadata[key] = value
            self._places[key] = start, reader.position - start
        self.split = self._take_split()
        self.entries = [self._entry() for _ in range(tensor_count)]
        alignment = self.metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
        if not (alignment.isdecimal() and len(alignment) <= 10 and int(alignment)):
            raise damaged(blob, "its alignment is not a positive number")
        self.alignment = int(alignment)
        self.data_start = reader.position + -reader.position % self.alignment

    @property
    def is_current(self) -> bool:
        """Whether it is laid out as files are written today."""
        return not self.big_endian and self._size_code == "Q"

    def pairs(self) -> dict[str, bytes]:
        """Return the bytes of each key with its value, as they lie in the file."""
        return {key: self._blob.read(*place) for key, place in self._places.items()}

    def strings(self, key: str) -> list[str]:
        """Return an array of strings, such as the vocabulary, or none if the key holds something else."""
        reader = HeaderReader(BytesBlob(key, self.pairs().get(key, bytes(16))), "<")
        reader.skip(reader.integer("Q"))
        if reader.unpack("II") != (_ARRAY, _STRING):
            return []
        return [reader.take(reader.integer("Q")).decode(errors="replace") for _ in range(reader.integer("Q"))]

    def _take_split(self) -> tuple[int, int, int | None] | None:
        """Return this part's number from 1 and the counts of parts and tensors, or None if it is whole.

        They are taken out of the metadata, as they describe the files and not the model.
        """
        texts = (self.metadata.pop(f"split.{key}", "") for key in ("no", "count", "tensors.count"))
        index, parts, tensors = (int(text) if text.isdecimal() and len(text) < 10 else None for text in texts)
        return ((index or 0) + 1, parts, tensors) if parts and parts > 1 else None

    def _size(self) -> int:
        """Read a count of things that follow in the header, each of a byte or more."""
        size = self._reader.integer(self._size_code)
        self._blob.require(self._reader.position, size)
        check_limit(self._reader.position + size, MAX_HEADER_BYTES, "header size", self._blob.label)
        return size

    def _text(self) -> str:
        return self._reader.take(self._size()).decode(errors="backslashreplace")

    def _value(self, key: str) -> str | None:
        kind = self._reader.integer("I")
        if kind == _STRING:
            return self._text()
        if kind == _ARRAY:
            shape = self._array(depth=1)
            if shape is not None and key.startswith(SHAPE_KEY):
                self.shapes[key.removeprefix(SHAPE_KEY)] = shape
            return None
        (value,) = self._reader.unpack(self._scalar_code(kind))
        return str(np.float32(value) if _SCALARS[kind] == "f" else value).lower()

    def _array(self, depth: int) -> tuple[int, ...] | None:
        """Return an array's values if they could be a shape, and else pass over them."""
        check_limit(depth, MAX_NESTING, "nesting", self._blob.label)
        kind, count = self._reader.integer("I"), self._size()
        if kind == _STRING:
            if self._reader.skip_sized(count, self._size_code, MAX_HEADER_BYTES):
                self._size()  # which says what is wrong with the next
        elif kind == _ARRAY:
            for _ in range(count):
                self._array(depth + 1)
        elif self._scalar_code(kind) in "iIqQ" and count <= MAX_DIMENSIONS:
            return self._reader.unpack(f"{count}{_SCALARS[kind]}")
        else:
            self._reader.skip(count * struct.calcsize("<" + _SCALARS[kind]))
        return None

    def _scalar_code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise damaged(self._blob, f"its metadata has a value of the unknown type {kind}")
        return _SCALARS[kind]

    def _entry(self) -> Entry:
        name, ndim, label = self._text(), self._reader.integer("I"), self._blob.label
        check_limit(ndim, MAX_DIMENSIONS, f"number of dimensions in {name!r}", label)
        *dimensions, type_code, offset = self._reader.unpack(f"{ndim}{self._size_code}IQ")
        check_limit(math.prod(n or 1 for n in dimensions), 1 << 56, f"number of values in {name!r}", label)
        return Entry(name, tuple(reversed(dimensions)), type_code, offset)


def damaged(blob: Blob, cause: str) -> InputError:
    return InputError(f"{blob.label} is a damaged GGUF file: {cause}. Copy or download it again.")
