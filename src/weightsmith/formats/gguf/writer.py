"""A GGUF file as a stream of bytes. The gguf package lays out the header, and the tensors follow it."""

import io
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from gguf import (
    GGML_QUANT_VERSION,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFWriter,
    LlamaFileType,
    WriterState,
    quant_shape_to_byte_shape,
)

from weightsmith.core import casts
from weightsmith.core.dtypes import DTYPES, Array, DType
from weightsmith.formats.gguf.conversion import Conversion, Converted
from weightsmith.formats.pieces import chunks_of

# For each float that llama.cpp runs: the type of a tensor, and of a file whose matrices have it.
FLOATS = {
    DTYPES["float32"]: (GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
    DTYPES["float16"]: (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    DTYPES["bfloat16"]: (GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
}


@dataclass(frozen=True)
class Stored:
    """A tensor as it will lie in the file."""

    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in weights, in NumPy's order
    chunks: Callable[[], Iterable[bytes | Array]]

    @property
    def nbytes(self) -> int:
        return math.prod(quant_shape_to_byte_shape(self.shape, self.type))


def as_floats(converted: Converted, dtype: DType) -> Stored:
    """Return a matrix in `dtype`, which is one of `FLOATS`, and anything else in float32."""
    dtype = dtype if converted.is_matrix else DTYPES["float32"]
    name = ", ".join(converted.sources[:1])
    tensor = casts.cast(name, converted.tensor, dtype, "Choose bfloat16 or float32.")
    return Stored(FLOATS[dtype][0], tensor.shape, lambda: chunks_of([tensor]))


def write_gguf(
    conversion: Conversion, stored: Mapping[str, Stored], file_type: LlamaFileType
) -> Iterator[bytes | Array]:
    """Yield the file's bytes, calling the `chunks` of each tensor once, in order."""
    yield _header(conversion, stored, file_type)
    for name in conversion.tensors:
        size = 0
        for chunk in stored[name].chunks():
            size += chunk.nbytes if isinstance(chunk, np.ndarray) else len(chunk)
            yield chunk
        if size != stored[name].nbytes:  # every later tensor would be read from the wrong place
            raise AssertionError(f"{name} has {size} bytes, and the header says {stored[name].nbytes}")
        yield _padding(size)


def header_bytes(conversion: Conversion) -> int:
    """Return the file's size without its tensors, or the padding of under 32 bytes after each."""
    stored = {name: as_floats(each, DTYPES["float32"]) for name, each in conversion.tensors.items()}
    return len(_header(conversion, stored, LlamaFileType.ALL_F32))


class _HeaderWriter(GGUFWriter):
    """Writes to memory, where the package would open a local file."""

    def open_output_file(self, path: Path | None = None) -> None:
        self.buffer = io.BytesIO()
        self.fout = [cast(Any, self.buffer)]
        self.state = WriterState.EMPTY


def _header(conversion: Conversion, stored: Mapping[str, Stored], file_type: LlamaFileType) -> bytes:
    writer = _HeaderWriter(None, conversion.architecture)
    writer.add_file_type(file_type)
    writer.add_quantization_version(GGML_QUANT_VERSION)
    writer.kv_data[0].update(conversion.metadata)
    for name in conversion.tensors:
        tensor = stored[name]
        writer.add_tensor_info(name, tensor.shape, DTYPES["float32"], tensor.nbytes, raw_dtype=tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer.buffer.getvalue() + _padding(writer.buffer.tell())


def _padding(size: int) -> bytes:
    return bytes(-size % GGUF_DEFAULT_ALIGNMENT)
