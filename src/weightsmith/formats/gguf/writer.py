"""A GGUF file as a stream of bytes."""

import struct
from collections.abc import Iterator, Mapping

import numpy as np
from gguf import GGML_QUANT_VERSION, GGUF_MAGIC, GGUF_VERSION, GGMLQuantizationType, LlamaFileType

from weightsmith.core import casts
from weightsmith.core.dtypes import DTYPES, Array, DType
from weightsmith.formats.gguf.conversion import Conversion, MetadataWriter
from weightsmith.formats.gguf.parts import Converted, Stored
from weightsmith.formats.pieces import chunks_of

# These describe a source's own files and types, and not the model.
_NOT_CARRIED = ("split.", "quantize.", "general.file_type", "general.quantization_version")
# For each float that llama.cpp runs: the type of a tensor, and of a file whose matrices have it.
FLOATS = {
    DTYPES["float32"]: (GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
    DTYPES["float16"]: (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    DTYPES["bfloat16"]: (GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
}


def as_floats(converted: Converted, dtype: DType) -> Stored:
    """Return a matrix in `dtype`, which is one of `FLOATS`, and anything else in float32."""
    dtype = dtype if converted.is_matrix else DTYPES["float32"]
    name = ", ".join(converted.sources[:1])
    tensor = casts.cast(name, converted.tensor, dtype, "Choose bfloat16 or float32.")
    return Stored(FLOATS[dtype][0], tensor.shape, lambda: chunks_of([tensor]))


def unrounded(converted: Converted) -> Stored:
    """Return a tensor with its own values."""
    dtype = converted.tensor.dtype
    return converted.stored or as_floats(converted, dtype if dtype in FLOATS else DTYPES["float32"])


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
        yield bytes(-size % conversion.header.alignment)


def write_unrounded(conversion: Conversion) -> Iterator[bytes | Array]:
    stored = {name: unrounded(each) for name, each in conversion.tensors.items()}
    return write_gguf(conversion, stored, LlamaFileType.ALL_F32)


def header_bytes(conversion: Conversion) -> int:
    """Return the file's size without its tensors, or the padding of under 32 bytes after each."""
    return len(next(write_unrounded(conversion)))


def _header(conversion: Conversion, stored: Mapping[str, Stored], file_type: LlamaFileType) -> bytes:
    writer, alignment = MetadataWriter(""), conversion.header.alignment
    writer.add_file_type(file_type)
    writer.add_quantization_version(GGML_QUANT_VERSION)
    carried = {
        key: pair for key, pair in conversion.header.pairs().items() if not key.startswith(_NOT_CARRIED)
    }
    pairs, table, offset = writer.header().pairs() | carried, [], 0
    for name in conversion.tensors:
        key, tensor = name.encode(), stored[name]
        layout = f"<Q{len(key)}sI{len(tensor.shape)}QIQ"
        table.append(
            struct.pack(layout, len(key), key, len(tensor.shape), *tensor.shape[::-1], tensor.type, offset)
        )
        offset += tensor.nbytes + -tensor.nbytes % alignment
    counts = struct.pack("<IIQQ", GGUF_MAGIC, GGUF_VERSION, len(table), len(pairs))
    header = b"".join([counts, *pairs.values(), *table])
    return header + bytes(-len(header) % alignment)
